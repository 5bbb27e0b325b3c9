"""Forward passes of a `transformers` model over a batch, with the tokens that its prompts share run once."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache

from fairgrid.errors import LimitError
from fairgrid.evaluation.policies.base import MIN_NAME_PROBABILITY
from fairgrid.evaluation.policies.local_architecture import (
    computes_own_positions,
    supports_batching,
    supports_padding,
    supports_prefix_cache,
)
from fairgrid.evaluation.policies.local_chat import Inputs, is_per_token
from fairgrid.evaluation.policies.local_names import NameTokens, Tokens, is_proper_prefix
from fairgrid.evaluation.policies.local_prefix import PrefixCache

# An alias below this fraction of the canonical spellings' probability counts as 0, which saves its pass.
_MIN_ALIAS_FRACTION = 1e-3
_MIN_PROBABILITY = 1e-300  # keeps logarithms and their gradients finite


class ForwardPasses:
    """Scores and generates replies, for left-padded batches that `partition_rows` does not split.

    Scores are differentiable. Where a method takes `rows`, result `i` belongs to row `rows[i]` of `inputs`;
    an index may repeat only if `can_repeat_rows`, and the prompt is then computed once.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._context_length = (
            getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        )
        self._supports_padding = supports_padding(model)
        self.prefix_cache = PrefixCache(model) if supports_prefix_cache(model) else None

    def partition_rows(self, inputs: Inputs, reply_tokens: int) -> list[list[int]]:
        """Group the row indexes so that no row's answer depends on the others of its group."""
        if not supports_batching(self._model):
            return [[index] for index in range(len(inputs["input_ids"]))]
        groups = defaultdict(list)
        for index, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
            can_pad = self._supports_padding and length + reply_tokens <= self._context_length
            groups[None if can_pad else length].append(index)
        return list(groups.values())

    def can_repeat_rows(self, inputs: Inputs) -> bool:
        """Return whether the prompts can be cached, with their images, up to their last token."""
        image_token_id = getattr(self._model.config, "image_token_id", None)
        return self.prefix_cache is not None and image_token_id not in inputs["input_ids"][:, -1].tolist()

    def score_names(self, inputs: Inputs, names: NameTokens) -> torch.Tensor:
        """Return float64 [prompts, names]: the log-probability that the reply starts with each name."""
        inputs, cache = self._prepare(inputs, max(map(len, names.canonical)))
        prompt_length, name_indexes = inputs["input_ids"].shape[1], dict(names.aliases)
        name_indexes |= {tokens: index for index, tokens in enumerate(names.canonical)}
        scores: dict[Tokens, torch.Tensor] = {}  # the log-probability of each prefix of a spelling

        def score_spelling(tokens: Tokens) -> None:
            """One pass scores every branch from the path `tokens[:-1]` too."""
            if scores and cache is not None:
                cache.crop(prompt_length - 1 - cache.get_seq_length())
            path = torch.tensor(tokens[:-1], dtype=torch.long).expand(len(inputs["input_ids"]), -1)
            logits = self._forward(_append_tokens(inputs, path), cache, len(tokens), with_images=not scores)
            for depth, row in enumerate(logits.float().log_softmax(-1).unbind(1)):
                stem = tokens[:depth]
                branches = {other[: depth + 1] for other in name_indexes if is_proper_prefix(stem, other)}
                for branch in branches - scores.keys():
                    scores[branch] = row[:, branch[-1]].cpu().double() + scores.get(stem, 0.0)

        for tokens in sorted(names.canonical, key=len, reverse=True):
            if tokens not in scores:
                score_spelling(tokens)
        starts = {tokens: scores[tokens] for tokens in names.canonical}
        total = torch.stack(list(starts.values())).logsumexp(0).clamp(min=math.log(MIN_NAME_PROBABILITY))
        cutoff = total + math.log(_MIN_ALIAS_FRACTION)
        for tokens, _ in names.aliases:
            bound = next(scores[tokens[:end]] for end in range(len(tokens), 0, -1) if tokens[:end] in scores)
            if (bound >= cutoff).any() and prompt_length + len(tokens) <= self._context_length:
                if tokens not in scores:
                    score_spelling(tokens)
                starts[tokens] = scores[tokens].masked_fill(scores[tokens] < cutoff, -math.inf)
        # A reply counts only for its longest spelling: "forward" is also how "forward_left" starts.
        exclusive: dict[Tokens, torch.Tensor] = {}
        totals = torch.zeros(len(total), len(names.canonical), dtype=torch.float64)
        for tokens in sorted(starts, key=len, reverse=True):
            longer = sum(exclusive[other] for other in exclusive if is_proper_prefix(tokens, other))
            exclusive[tokens] = (starts[tokens].exp() - longer).clamp(min=0)
            totals[:, name_indexes[tokens]] += exclusive[tokens]
        return totals.clamp(min=_MIN_PROBABILITY).log()

    def score_replies(self, inputs: Inputs, rows: list[int], replies: Sequence[Tokens]) -> list[torch.Tensor]:
        """Return, for each reply, the logits [tokens, vocabulary] that predict each of its tokens."""
        width = max(map(len, replies))
        inputs, cache = self._repeat_rows(*self._prepare(inputs, width), rows)
        # Attention is causal, so the right padding cannot change the logits that are returned.
        padded = torch.tensor([(*reply, *reply[-1:] * (width - len(reply))) for reply in replies])
        logits = self._forward(_append_tokens(inputs, padded[:, :-1]), cache, width)
        return [row[: len(reply)] for row, reply in zip(logits.float(), replies, strict=True)]

    @torch.no_grad()
    def embed_prompts(self, inputs: Inputs) -> torch.Tensor:
        """Return the final hidden state [prompts, hidden size] at the last token of each prompt."""
        hidden_states = []
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, arguments: hidden_states.append(arguments[0][:, -1])):
            self._forward(*self._prepare(inputs, 1), 1)
        return hidden_states[-1].float().cpu()

    @torch.no_grad()
    def generate(
        self,
        inputs: Inputs,
        rows: list[int],
        max_tokens: int,
        temperature: float,
        seeds: Sequence[int],
        **special_token_ids: Any,
    ) -> list[list[int]]:
        """Return the padded tokens of each reply. A reply depends on its own prompt and seed only."""
        inputs, cache = self._repeat_rows(*self._prepare(inputs, 1), rows)
        width = inputs["input_ids"].shape[1]
        samplers = [_GumbelSampler(temperature, seeds, self._model.device)] if temperature else []
        config = transformers.GenerationConfig(
            max_new_tokens=max(1, min(max_tokens, self._context_length - width)),
            do_sample=False,
            use_cache=True,
            **special_token_ids,
        )
        # `generate` takes every setting that `config` leaves unset from the model's own configuration.
        saved_config, self._model.generation_config = self._model.generation_config, config
        try:
            sequences = self._model.generate(
                **inputs,
                **({} if cache is None else {"cache": cache}),
                generation_config=config,
                logits_processor=transformers.LogitsProcessorList(samplers),
            )
        finally:
            self._model.generation_config = saved_config
        return sequences[:, width:].tolist()

    def _prepare(self, inputs: Inputs, reply_tokens: int) -> tuple[Inputs, DynamicCache | None]:
        """Return the batch on the device, padded after the shared prefix, and a cache of that prefix."""
        if (width := inputs["input_ids"].shape[1]) + reply_tokens > self._context_length:
            raise LimitError(
                f"a prompt of {width:,} tokens leaves no room for a reply in the model's context "
                f"of {self._context_length:,}; shorten the prompt (in `eval`, lower --history or --shots)"
            )
        inputs, cache = self.prefix_cache.prefill(inputs) if self.prefix_cache else (inputs, None)
        return dict(transformers.BatchFeature(inputs).to(self._model.device, dtype=self._model.dtype)), cache

    def _repeat_rows(
        self, inputs: Inputs, cache: DynamicCache | None, rows: list[int]
    ) -> tuple[Inputs, DynamicCache | None]:
        """Cache each prompt up to its last token, and then select `rows` of the batch and of the cache."""
        row_count, width = inputs["input_ids"].shape
        if cache is None or len(rows) == row_count:
            return inputs, cache
        token_inputs = {name: value for name, value in inputs.items() if is_per_token(value, inputs)}
        if cache.get_seq_length() < width - 1:
            self._forward(inputs | {name: value[:, :-1] for name, value in token_inputs.items()}, cache, 1)
        cache.batch_select_indices(torch.tensor(rows, device=self._model.device))
        return {name: value[rows] for name, value in token_inputs.items()}, cache

    def _forward(
        self, inputs: Inputs, cache: DynamicCache | None, keep: int, with_images: bool = True
    ) -> torch.Tensor:
        """Return the logits of the last `keep` tokens. Omit the images once `cache` includes them."""
        mask = inputs["attention_mask"]
        position_ids = (mask.cumsum(1) - 1).clamp(min=0)
        if cache is None:
            if not (mask.all() or computes_own_positions(self._model)):
                inputs = inputs | {"position_ids": position_ids}
            return self._model(**inputs, use_cache=False, logits_to_keep=keep).logits[:, -keep:]
        cached_length = cache.get_seq_length()
        uncached = {
            name: value[:, cached_length:] if is_per_token(value, inputs) else value
            for name, value in inputs.items()
            if with_images or is_per_token(value, inputs)
        }
        uncached |= {"attention_mask": mask, "position_ids": position_ids[:, cached_length:]}
        return self._model(**uncached, cache=cache, use_cache=True, logits_to_keep=keep).logits[:, -keep:]


class _GumbelSampler(transformers.LogitsProcessor):
    """Adds Gumbel noise, after which the argmax is a sample from the softmax at `temperature`."""

    def __init__(self, temperature: float, seeds: Sequence[int], device: torch.device) -> None:
        self._temperature = temperature
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        noise = torch.empty_like(scores)
        for row, generator in zip(noise, self._generators, strict=True):
            row.exponential_(generator=generator)
        return scores / self._temperature - noise.log()


@contextmanager
def use_eval_mode(model: Any) -> Iterator[None]:
    """Disable dropout, and afterwards restore each module's own mode."""
    training_modules = [module for module in model.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


def _append_tokens(inputs: Inputs, tokens: torch.Tensor) -> Inputs:
    """Append `tokens` [rows, count], with the attention mask and token type of each prompt's last token."""
    input_ids = inputs["input_ids"]
    extended = {
        name: torch.cat([value, *[value[:, -1:]] * tokens.shape[1]], 1)
        for name, value in inputs.items()
        if is_per_token(value, inputs)
    }
    return inputs | extended | {"input_ids": torch.cat([input_ids, tokens.to(input_ids.device)], 1)}
