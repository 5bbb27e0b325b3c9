"""Supervised fine-tuning: imitation of the oracle, on the states that noisy optimal play visits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from fairgrid.errors import LimitError
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.training.actor import Actor
from fairgrid.training.config import TrainingConfig
from fairgrid.training.demonstrations.teacher import iter_demonstration_turns
from fairgrid.training.learner import Learner, Losses
from fairgrid.training.tasks import TaskMixture, TaskSource

_UPDATES_PER_SHUFFLE = 64  # turns of one episode are correlated, so this many batches are shuffled together
_WARMUP_FRACTION = 0.1
_MAX_EMPTY_EPISODES = 100  # consecutive ones
_RNG_STREAM = 1


class Example(NamedTuple):
    """A prompt with its target: a mask of the optimal actions when choosing, and otherwise a reply."""

    prompt: Prompt
    target: tuple[bool, ...] | str


class SupervisedTrainer:
    """Maximises the log-probability of the oracle's reply, or of any optimal action when choosing."""

    def __init__(self, actor: Actor, learner: Learner, tasks: TaskMixture, config: TrainingConfig) -> None:
        self._actor, self._learner, self._tasks, self._config = actor, learner, tasks, config
        self._buffer_index, self._buffer = -1, list[Example]()

    def run_update(self, update: int) -> dict[str, float]:
        """Train on the batch of `update`, which counts from 1, and return its metrics."""
        counts = Counter(self._get_batch(update))
        metrics = self._learner.compute_gradient(list(counts.items()), self._compute_losses)
        # The learning rate rises linearly during the warm-up, and then decays linearly.
        warmup_updates, updates = _WARMUP_FRACTION * self._config.updates, self._config.updates
        factor = min(1, update / warmup_updates, (updates - update + 1) / (updates - warmup_updates))
        return metrics | {"grad_norm": self._learner.step(factor)}

    def _compute_losses(self, items: Sequence[tuple[Example, int]]) -> Losses:
        runner, prompts = self._actor.runner, [example.prompt for example, _ in items]
        targets = [example.target for example, _ in items]
        if self._actor.scores_choices:
            # Without renormalisation, the model also learns to reply with a name as the prompt spells it.
            log_probs = runner.score_names(prompts, with_aliases=False)[0]
            target_log_probs = log_probs.masked_fill(~torch.tensor(targets), -torch.inf).logsumexp(1)
        else:
            replies = [runner.chat.encode_reply(str(target), runner.stop_token_ids) for target in targets]
            pairs = zip(runner.score_replies(prompts, replies), replies, strict=True)
            target_log_probs = torch.stack(
                [logits.log_softmax(1)[range(len(reply)), reply].sum() for logits, reply in pairs]
            )
        weights = target_log_probs.new_tensor([count for _, count in items]) / self._config.batch_size
        return {"loss": -(weights * target_log_probs).sum()}

    def _get_batch(self, update: int) -> list[Example]:
        """Return examples that depend only on the seed and on `update`, so that a resumed run is equal."""
        buffer_index, position = divmod(update - 1, _UPDATES_PER_SHUFFLE)
        batch_size = self._config.batch_size
        if buffer_index != self._buffer_index:
            batch_count = min(
                _UPDATES_PER_SHUFFLE, self._config.updates - buffer_index * _UPDATES_PER_SHUFFLE
            )
            rng = np.random.default_rng([self._config.seed, _RNG_STREAM, buffer_index])
            examples = self._sample_examples(batch_count * batch_size, rng)
            self._buffer_index = buffer_index
            self._buffer = [examples[index] for index in rng.permutation(len(examples))]
        return self._buffer[position * batch_size : (position + 1) * batch_size]

    def _sample_examples(self, count: int, rng: np.random.Generator) -> list[Example]:
        examples, empty_episodes = list[Example](), 0
        while len(examples) < count:
            [(source, task_id)], previous_count = self._tasks.sample(1, rng), len(examples)
            with suppress(LimitError):  # as in demonstrations, a task without proved values is skipped
                examples += list(self._iter_episode_examples(source, task_id, rng))
            empty_episodes = 0 if len(examples) > previous_count else empty_episodes + 1
            if empty_episodes == _MAX_EMPTY_EPISODES:
                raise LimitError(f"{source.suite.name}: the oracle solved none of {empty_episodes} tasks")
        return examples

    def _iter_episode_examples(
        self, source: TaskSource, task_id: str, rng: np.random.Generator
    ) -> Iterator[Example]:
        dialogue = source.dialogue
        dialogue.reset(task_id=task_id)
        guide = source.oracle.follow(dialogue.get_shared_state()) if self._actor.scores_choices else None
        for turn in iter_demonstration_turns(dialogue, source.oracle, self._config.noise, rng, guide):
            if guide:
                optimal_actions = guide.optimal_actions()
                yield Example(turn.prompt, tuple(name in optimal_actions for name in dialogue.world.actions))
            else:
                yield Example(turn.prompt, dialogue.prompter.format_reply(*turn.target_actions))
