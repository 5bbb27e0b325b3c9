"""Runs a `transformers` model on prompts. Evaluation and training both use this code."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fairgrid.evaluation.policies.base import NoReplyError, Reply, apply_temperature
from fairgrid.evaluation.policies.local_chat import ChatEncoder, Inputs
from fairgrid.evaluation.policies.local_forward import ForwardPasses
from fairgrid.evaluation.policies.local_identity import get_stop_token_ids
from fairgrid.evaluation.policies.local_names import Tokens
from fairgrid.play.dialogue.prompt import Prompt

_INVALID_REPLY_TOKENS = 8  # generated for the log when `choose` finds no name


class Completion(NamedTuple):
    """A reply with its generated tokens, including the stop token. A choice has no tokens."""

    reply: Reply | NoReplyError
    tokens: Tokens = ()


def merge_prompts(prompts: Sequence[Prompt]) -> tuple[list[Prompt], list[int]]:
    """Return the distinct prompts in order of first occurrence, and each prompt's index among them."""
    indexes: dict[Prompt, int] = {}
    rows = [indexes.setdefault(prompt, len(indexes)) for prompt in prompts]
    return list(indexes), rows


class ModelRunner:
    """Each method processes its prompts as one batch, split only where batching would change a result."""

    def __init__(self, name: str, network: Any, processor: Any, options: Mapping[str, Any]) -> None:
        self.network, self.chat = network, ChatEncoder(name, processor, options)
        self.stop_token_ids = get_stop_token_ids(network, self.chat)
        self._passes = ForwardPasses(network)

    def clear_prefix_cache(self) -> None:
        """Discard the cached keys and values, which a change of the weights makes stale."""
        if self._passes.prefix_cache:
            self._passes.prefix_cache.clear()

    def score_names(
        self, prompts: Sequence[Prompt], with_aliases: bool = True
    ) -> tuple[torch.Tensor, list[int]]:
        """Return the differentiable log-probabilities [prompts, names], and each prompt's token count."""
        groups = _group_by_kind(prompts)
        if len(groups) == 1:
            inputs, names = self.chat.encode_for_scoring(prompts)
            groups = self._passes.partition_rows(inputs, 0)
            if len(set(names)) > 1:  # a template that ends in the prompt's text may tokenize them differently
                groups = [[index] for index in range(len(prompts))]
            if len(groups) == 1:
                spellings = names[0] if with_aliases else names[0]._replace(aliases=())
                return self._passes.score_names(inputs, spellings), inputs["attention_mask"].sum(1).tolist()

        def score_group(group: list[int]) -> Any:
            return zip(*self.score_names([prompts[index] for index in group], with_aliases), strict=True)

        rows = _map_groups(groups, score_group)
        return torch.stack([scores for scores, _ in rows]), [token_count for _, token_count in rows]

    def choose(self, prompts: Sequence[Prompt], temperature: float) -> list[Completion]:
        """Return each prompt's distribution over `Prompt.actions`."""
        scores, token_counts = self.score_names(prompts)
        replies = [
            NoReplyError(f"{self.chat.model_name} gave log-probabilities that are NaN")
            if math.isnan(sum(row))
            else Reply(prompt_tokens=token_count, probabilities=apply_temperature(row, temperature))
            for row, token_count in zip(scores.tolist(), token_counts, strict=True)
        ]
        invalid = {
            index: reply
            for index, reply in enumerate(replies)
            if isinstance(reply, Reply) and reply.probabilities and reply.probabilities[-1]
        }
        if invalid:
            seeds = [0] * len(invalid)
            samples = self.generate([prompts[index] for index in invalid], seeds, _INVALID_REPLY_TOKENS, 0)
            for reply, (sample, tokens) in zip(invalid.values(), samples, strict=True):
                assert isinstance(sample, Reply)
                reply.text, reply.completion_tokens = sample.text, len(tokens)
        return list(map(Completion, replies))

    def generate(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], max_tokens: int, temperature: float
    ) -> list[Completion]:
        """Return a free-text reply to each prompt, sampled with the seed of the same index."""

        def generate_batch(indexes: list[int], inputs: Inputs, rows: list[int]) -> list[Completion]:
            sequences = self._passes.generate(
                inputs,
                rows,
                max_tokens,
                temperature,
                [seeds[index] for index in indexes],
                eos_token_id=self.stop_token_ids,
                pad_token_id=self.chat.tokenizer.pad_token_id,
            )
            return list(map(self._decode, sequences, inputs["attention_mask"].sum(1)[rows].tolist()))

        return self._map_batches(prompts, list(range(len(prompts))), max_tokens, generate_batch)

    def score_replies(self, prompts: Sequence[Prompt], replies: Sequence[Tokens]) -> list[torch.Tensor]:
        """Return, for each prompt, the differentiable logits [tokens, vocabulary] of its reply."""

        def score_batch(indexes: list[int], inputs: Inputs, rows: list[int]) -> list[torch.Tensor]:
            return self._passes.score_replies(inputs, rows, [replies[index] for index in indexes])

        return self._map_batches(prompts, list(range(len(prompts))), max(map(len, replies)), score_batch)

    def embed_prompts(self, prompts: Sequence[Prompt]) -> list[torch.Tensor]:
        """Return the final hidden state at the last token of each prompt."""

        def embed_batch(indexes: list[int], inputs: Inputs, rows: list[int]) -> list[torch.Tensor]:
            return list(self._passes.embed_prompts(inputs)[rows])

        return self._map_batches(prompts, list(range(len(prompts))), 1, embed_batch)

    def _map_batches[T](
        self,
        prompts: Sequence[Prompt],
        indexes: list[int],
        reply_tokens: int,
        process_batch: Callable[[list[int], Inputs, list[int]], list[T]],
    ) -> list[T]:
        """Call `process_batch(indexes, inputs, rows)`, with equal prompts merged if the model allows it."""
        selected = [prompts[index] for index in indexes]
        groups = _group_by_kind(selected)
        if len(groups) == 1:
            distinct, rows = merge_prompts(selected)
            inputs = self.chat.encode_for_generation(distinct)
            if len(distinct) < len(selected) and not self._passes.can_repeat_rows(inputs):
                inputs, rows = self.chat.encode_for_generation(selected), list(range(len(selected)))
            partition = self._passes.partition_rows(inputs, reply_tokens)
            if len(partition) == 1:
                return process_batch(indexes, inputs, rows)
            groups = [[index for index, row in enumerate(rows) if row in part] for part in partition]
        return _map_groups(
            groups,
            lambda group: self._map_batches(
                prompts, [indexes[i] for i in group], reply_tokens, process_batch
            ),
        )

    def _decode(self, tokens: list[int], prompt_token_count: int) -> Completion:
        end = next((index for index, token in enumerate(tokens) if token in self.stop_token_ids), None)
        text, generated = self.chat.decode_reply(tokens[:end]), tokens if end is None else tokens[: end + 1]
        reply = Reply(
            text, cut_off=end is None, prompt_tokens=prompt_token_count, completion_tokens=len(generated)
        )
        if self.chat.is_unfinished_thought(text):
            reply.text, reply.reasoning = "", text
        return Completion(reply, tuple(generated))


def _group_by_kind(prompts: Sequence[Prompt]) -> list[list[int]]:
    """Group the indexes of the prompts that a processor can encode together and that share a prefix."""
    groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        groups[bool(prompt.pictures), prompt.system, prompt.actions].append(index)
    return list(groups.values())


def _map_groups(groups: list[list[int]], process_group: Callable[[list[int]], Any]) -> list[Any]:
    """Return the results of `process_group` for each group of row indexes, in the order of the rows."""
    results = {index: row for group in groups for index, row in zip(group, process_group(group), strict=True)}
    return [results[index] for index in range(len(results))]
