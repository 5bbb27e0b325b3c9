"""A key-value cache of the tokens that start every prompt of a batch."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from fairgrid.evaluation.policies.local_chat import Inputs, is_per_token


class PrefixCache:
    """Computes a batch's common prefix once, and keeps it for the next batch.

    The model must pass `local_architecture.supports_prefix_cache`. Call `clear` when its weights change.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        """Discard the stored prefix."""
        self._prefix: list[int] = []
        self._cache = DynamicCache(config=self._model.config)

    def prefill(self, inputs: Inputs) -> tuple[Inputs, DynamicCache]:
        """Compute the common prefix of a left-padded batch, up to its first image.

        Returns:
            The batch with its padding moved after the prefix, and a new cache of the prefix for every row.
        """
        mask = inputs["attention_mask"].bool()
        lengths = mask.sum(1).tolist()
        rows = [row[-length:-1] for row, length in zip(inputs["input_ids"].tolist(), lengths, strict=True)]
        prefix = _find_common_prefix([min(rows), max(rows)])  # the two rows that differ first
        image_token_id = getattr(self._model.config, "image_token_id", None)
        if image_token_id in prefix:  # equal tokens stand for different images
            prefix = prefix[: prefix.index(image_token_id)]
        if torch.is_grad_enabled():  # a stored prefix cannot be part of a new autograd graph
            prefix_cache = self._extend_cache(DynamicCache(config=self._model.config), prefix)
        else:
            prefix_cache = self._store_prefix(prefix)
        cache = DynamicCache(config=self._model.config)
        layers: Sequence[Any] = prefix_cache.layers if prefix else ()
        shape = len(rows), -1, -1, -1
        for index, layer in enumerate(layers):
            cache.update(layer.keys.expand(shape), layer.values.expand(shape), index)
        order = torch.argsort(~(mask & (mask.cumsum(1) <= len(prefix))), dim=1, stable=True)
        reordered = {
            name: value.gather(1, order) if is_per_token(value, inputs) else value
            for name, value in inputs.items()
        }
        return reordered, cache

    def _extend_cache(self, cache: DynamicCache, tokens: list[int]) -> DynamicCache:
        if tokens:
            input_ids = torch.tensor([tokens], device=self._model.device)
            self._model(input_ids=input_ids, cache=cache, use_cache=True, logits_to_keep=1)
        return cache

    def _store_prefix(self, prefix: list[int]) -> DynamicCache:
        reused_count = len(_find_common_prefix([prefix, self._prefix]))
        cache, stored_count = self._cache, len(self._prefix)
        self.clear()  # so that an interruption leaves the prefix and the cache consistent
        if reused_count < stored_count:
            cache.crop(reused_count - stored_count)
        self._cache, self._prefix = self._extend_cache(cache, prefix[reused_count:]), prefix
        return self._cache


def _find_common_prefix(rows: list[list[int]]) -> list[int]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return [column[0] for column in columns]
