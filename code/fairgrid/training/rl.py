"""On-policy reinforcement learning: sample groups, assign credit, and take policy-gradient steps."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from fairgrid.errors import LimitError
from fairgrid.progress import print_notice
from fairgrid.training.actor import Actor
from fairgrid.training.advantages import AdvantageEstimator, CreditMethod
from fairgrid.training.config import TrainingConfig
from fairgrid.training.curriculum import Curriculum
from fairgrid.training.exact import compute_exact_gradient
from fairgrid.training.learner import Learner
from fairgrid.training.policy_loss import PolicyLoss, TurnSample, compute_token_weights
from fairgrid.training.rollout import Episode, Group, sample_episodes, sample_trees
from fairgrid.training.tasks import TaskMixture

_RNG_STREAM = 2
_MIN_RETURN_RANGE = 1e-6  # a group whose returns differ by less has zero variance
_NO_SIGNAL_UPDATES = 5  # consecutive updates without reward variance, after which the user is told


class PolicyGradientTrainer:
    """Runs the updates of one RL method."""

    def __init__(
        self,
        actor: Actor,
        learner: Learner,
        tasks: TaskMixture,
        config: TrainingConfig,
        method: CreditMethod,
        exact_error: str | None,
    ) -> None:
        self._actor, self._learner, self._tasks, self._config = actor, learner, tasks, config
        self._sample = sample_trees if method.name == "tree-grpo" else sample_episodes
        self._measures_cosines = config.exact_tasks > 0 and not exact_error
        self._estimator = AdvantageEstimator(method, actor, config, exact_error)
        self._curriculum = Curriculum(tasks, config) if config.curriculum else None
        self.checkpointed_parts = {"critic": self._estimator, "curriculum": self._curriculum}
        self._loss = PolicyLoss(actor, config, actor.copy_frozen_runner() if config.kl_coef else None)
        self._updates_without_signal = 0

    def run_update(self, update: int) -> dict[str, float]:
        """Sample and train on the batch of `update`, which counts from 1, and return its metrics."""
        config = self._config
        rng = np.random.default_rng([config.seed, _RNG_STREAM, update])
        task_weights = self._curriculum.compute_weights(update) if self._curriculum else None
        tasks = self._tasks.sample(config.tasks_per_update, rng, task_weights)
        episodes = self._sample([Group.create(*task) for task in tasks], config.group_size, self._actor, rng)

        invalid_counts = np.array([episode.dialogue.invalid for episode in episodes])
        returns = np.array([episode.dialogue.reward for episode in episodes])
        scores = config.reward_scale * returns - config.invalid_penalty * invalid_counts
        has_variance = np.ptp(scores.reshape(len(tasks), -1), axis=1) > _MIN_RETURN_RANGE
        turn_count = sum(len(episode.turns) for episode in episodes)
        metrics = {
            "success_rate": float(np.mean([episode.dialogue.success for episode in episodes])),
            "mean_reward": float(returns.mean()),
            "invalid_rate": int(invalid_counts.sum()) / turn_count,
            "zero_variance_fraction": 1 - float(has_variance.mean()),
            "turns": turn_count,
        }
        self._track_signal(bool(has_variance.any()) or config.group_size == 1, metrics["success_rate"])
        if self._curriculum:
            self._curriculum.record(tasks, has_variance.tolist())
        if config.drop_zero_variance:
            episodes = list(itertools.compress(episodes, has_variance.repeat(config.group_size)))
        if not episodes:
            return metrics

        advantages = self._estimator.estimate(episodes, rng)
        minibatches = self._split_minibatches(episodes, advantages, rng)
        exact_gradient = None
        if self._measures_cosines and (update % config.eval_every == 0 or update == config.updates):
            with suppress(LimitError):
                exact_gradient = compute_exact_gradient(self._actor, self._learner, tasks)
        return metrics | self._optimize(minibatches, exact_gradient)

    def _split_minibatches(
        self, episodes: Sequence[Episode], advantages: np.ndarray, rng: np.random.Generator
    ) -> list[list[TurnSample]]:
        config, turns = self._config, [turn for episode in episodes for turn in episode.turns]
        episode_indexes = np.arange(len(episodes)).repeat([len(episode.turns) for episode in episodes])
        token_counts = np.array([len(turn.tokens) for turn in turns])
        is_by_turn = config.minibatch_unit == "turns"
        units = rng.permutation(len(turns)) if is_by_turn else episode_indexes // config.group_size
        minibatch_indexes = units // (config.minibatch_size or len(turns))
        minibatch_count, minibatches = minibatch_indexes.max() + 1, []
        for minibatch_index in range(minibatch_count):
            rows = np.flatnonzero(minibatch_indexes == minibatch_index)
            weights = compute_token_weights(
                episode_indexes[rows],
                token_counts[rows],
                config.loss_reduction,
                len(episodes) / minibatch_count,
            )
            columns = zip(rows.tolist(), advantages[rows].tolist(), weights.tolist(), strict=True)
            minibatches.append(
                [TurnSample(turns[row].prompt, turns[row].tokens, *rest) for row, *rest in columns]
            )
        return minibatches

    def _optimize(
        self, minibatches: list[list[TurnSample]], exact_gradient: torch.Tensor | None
    ) -> dict[str, float]:
        learner, merged = self._learner, list(map(self._loss.merge_samples, minibatches))
        self._record_old_log_probs([group for groups in merged[1:] for group in groups])
        metrics = defaultdict[str, float](float, model_inputs=sum(map(len, merged)), clipped_tokens=0.0)
        metrics["optimizer_steps"] = len(merged)
        if exact_gradient is not None:
            old_parameters, ascent_direction = learner.flatten_parameters(), torch.zeros_like(exact_gradient)
        for groups in merged:
            losses = learner.compute_gradient(groups, self._loss.compute_losses)
            if exact_gradient is not None:
                ascent_direction -= learner.flatten_gradient()
            step_metrics = losses | {"grad_norm": learner.step()}
            for name, value in step_metrics.items():
                metrics[name] += value / len(merged)
        if exact_gradient is not None:
            change = learner.flatten_parameters() - old_parameters
            for name, vector in ("gradient_cosine", ascent_direction), ("update_cosine", change):
                if vector.any() and exact_gradient.any():
                    metrics[name] = torch.cosine_similarity(
                        vector.double(), exact_gradient.double(), 0, 1e-300
                    ).item()
        return dict(metrics)

    def _record_old_log_probs(self, groups: list[list[TurnSample]]) -> None:
        """Store the sampling policy's log-probabilities in the samples that follow the first step."""
        size = self._config.micro_batch_size

        def score_shard(shard: Sequence[list[TurnSample]]) -> list[list[list[float]]]:
            batches = itertools.batched(shard, size)
            return [each for batch in batches for each in self._loss.compute_token_log_probs(batch)]

        for group, log_probs in zip(groups, self._actor.map_shards(score_shard, groups), strict=True):
            group[:] = [
                sample._replace(old_log_probs=old) for sample, old in zip(group, log_probs, strict=True)
            ]

    def _track_signal(self, has_variance: bool, success_rate: float) -> None:
        self._updates_without_signal = 0 if has_variance else self._updates_without_signal + 1
        if self._updates_without_signal == _NO_SIGNAL_UPDATES and self._actor.accelerator.is_main_process:
            advice = "Train with --method sft first, and start from that model"
            print_notice(
                f"No group has had any reward variance for {_NO_SIGNAL_UPDATES} updates, so there is no "
                f"learning signal. {'The model wins every episode' if success_rate == 1 else advice}."
            )
