"""The clipped policy-gradient loss of a minibatch, computed once for each distinct model input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fairgrid.evaluation.policies.local_names import Tokens
from fairgrid.evaluation.policies.local_runner import ModelRunner
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.training.actor import Actor
from fairgrid.training.config import TrainingConfig
from fairgrid.training.learner import Losses


class TurnSample(NamedTuple):
    """A turn in the loss. `weight` multiplies the loss of each of its tokens."""

    prompt: Prompt
    tokens: Tokens
    advantage: float
    weight: float
    old_log_probs: list[float] | None = None  # None while the weights are those that sampled it


MergedSamples = list[TurnSample]
"""Samples with the same model input: the same prompt and, in free text, the same reply."""


def compute_token_weights(
    episode_indexes: np.ndarray, token_counts: np.ndarray, reduction: str, episode_count: float
) -> np.ndarray:
    """Return the weight of each turn's tokens in the loss of a minibatch.

    Args:
        episode_indexes: For each turn of the minibatch, the index of its episode.
        token_counts: For each turn, the length of its reply.
        reduction: A choice of `TrainingConfig.loss_reduction`.
        episode_count: The batch's episode count, divided by its number of minibatches.

    Returns:
        One weight for each turn.
    """
    if reduction == "episode-sum":
        return np.full(len(token_counts), 1 / episode_count)
    if reduction == "token-mean":
        return np.full(len(token_counts), 1 / max(1, token_counts.sum()))
    episode_token_counts = np.bincount(episode_indexes, token_counts)[episode_indexes]
    return 1 / (episode_token_counts.clip(min=1) * len(np.unique(episode_indexes)))


class PolicyLoss:
    """PPO's clipped surrogate, plus exact per-token KL to the reference model, minus an entropy bonus."""

    def __init__(self, actor: Actor, config: TrainingConfig, reference: ModelRunner | None) -> None:
        self._actor, self._config, self._reference = actor, config, reference

    def merge_samples(self, samples: Sequence[TurnSample]) -> list[MergedSamples]:
        """Group the samples by model input, and omit those that have no gradient."""
        is_regularized = self._config.kl_coef or self._config.entropy_coef
        merged: dict[Prompt, dict[Tokens, MergedSamples]] = {}
        for sample in samples:
            if sample.tokens and (sample.advantage or is_regularized):
                reply = () if self._actor.scores_choices else sample.tokens
                merged.setdefault(sample.prompt, {}).setdefault(reply, []).append(sample)
        return [group for replies in merged.values() for group in replies.values()]

    def compute_token_log_probs(self, groups: Sequence[MergedSamples]) -> list[list[list[float]]]:
        """Return the log-probability of each token of each sample of each group."""
        return [
            [log_probs[range(len(sample.tokens)), sample.tokens].tolist() for sample in group]
            for group, log_probs in zip(groups, self._compute_distributions(groups), strict=True)
        ]

    def compute_losses(self, groups: Sequence[MergedSamples]) -> Losses:
        """Return this micro-batch's share of the loss and of its metrics."""
        config, distributions = self._config, torch.cat(self._compute_distributions(groups))
        rows, offset = [], 0  # one for each token of each sample
        for group in groups:
            for _, tokens, advantage, weight, old_log_probs in group:
                rows += [
                    (
                        offset + index,
                        token,
                        advantage,
                        weight,
                        old_log_probs[index] if old_log_probs else np.nan,
                    )
                    for index, token in enumerate(tokens)
                ]
            offset += len(group[0].tokens)
        columns = torch.tensor(rows, dtype=torch.float64, device=distributions.device).T
        positions, token_ids = columns[:2].long()
        advantages, weights, sampled_log_probs = columns[2:]

        log_probs = distributions[positions, token_ids]
        ratios = (
            log_probs - torch.where(sampled_log_probs.isnan(), log_probs.detach(), sampled_log_probs)
        ).exp()
        objective = torch.minimum(
            ratios * advantages, ratios.clamp(1 - config.clip, 1 + config.clip) * advantages
        )
        if config.dual_clip:
            objective = torch.where(
                advantages < 0, torch.maximum(objective, config.dual_clip * advantages), objective
            )
        losses = {
            "loss": -(weights * objective).sum(),
            "clipped_tokens": (objective != ratios * advantages).sum(),
        }
        if config.entropy_coef:
            entropies = -(distributions.exp() * distributions).sum(1)
            losses["entropy"] = (weights * entropies[positions]).sum()
            losses["loss"] = losses["loss"] - config.entropy_coef * losses["entropy"]
        if self._reference:
            with torch.no_grad():
                reference_distributions = torch.cat(self._compute_distributions(groups, self._reference))
            divergences = (distributions.exp() * (distributions - reference_distributions)).sum(1)
            losses["kl"] = (weights * divergences[positions]).sum()
            losses["loss"] = losses["loss"] + config.kl_coef * losses["kl"]
        return losses

    def _compute_distributions(
        self, groups: Sequence[MergedSamples], runner: ModelRunner | None = None
    ) -> list[torch.Tensor]:
        prompts, replies = [group[0].prompt for group in groups], [group[0].tokens for group in groups]
        return self._actor.compute_log_probs(prompts, replies, runner)
