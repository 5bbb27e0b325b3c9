"""Curricula: the probabilities with which RL samples a suite's training tasks."""

from collections.abc import Sequence

import numpy as np
import torch

from fairgrid.suite.tasks import get_solution_length
from fairgrid.training.config import TrainingConfig
from fairgrid.training.tasks import TaskMixture, TaskSource

_PRIOR_GROUPS = 2  # the weight of a prior, in observed groups


class Curriculum:
    """Weights tasks by the length of their shortest solution, or by how often their returns varied."""

    def __init__(self, tasks: TaskMixture, config: TrainingConfig) -> None:
        self._config, self._sources = config, tasks.sources
        self._lengths = {
            source: np.array(
                [get_solution_length(source.suite.task(each).metadata) or 0 for each in source.task_ids]
            )
            for source in tasks.sources
        }
        # Row 0 counts each task's groups, and row 1 those with reward variance.
        self._counts = {source: np.zeros((2, len(source.task_ids))) for source in tasks.sources}

    def compute_weights(self, update: int) -> dict[TaskSource, np.ndarray]:
        """Return a weight for each task of each suite, for the batch of `update`."""
        if self._config.curriculum == "length":
            fraction = min(1, update / self._config.curriculum_updates)
            return {
                source: lengths <= np.quantile(lengths, fraction) for source, lengths in self._lengths.items()
            }
        return {source: self._estimate_signal_rates(source) for source in self._sources}

    def record(self, tasks: Sequence[tuple[TaskSource, str]], has_variance: Sequence[bool]) -> None:
        """Count whether the group of each of `tasks` gave a learning signal."""
        for (source, task_id), has_signal in zip(tasks, has_variance, strict=True):
            self._counts[source][:, source.task_ids.index(task_id)] += 1, has_signal

    def state_dict(self) -> list[torch.Tensor]:
        """Return the counts of each suite."""
        return list(map(torch.from_numpy, self._counts.values()))

    def load_state_dict(self, state: list[torch.Tensor]) -> None:
        """Restore the result of `state_dict`."""
        self._counts = {source: counts.numpy() for source, counts in zip(self._sources, state, strict=True)}

    def _estimate_signal_rates(self, source: TaskSource) -> np.ndarray:
        """Most tasks are seldom sampled, so each one's prior is the rate of all tasks of its length."""
        lengths, (groups, signals) = self._lengths[source], self._counts[source]
        priors = (np.bincount(lengths, signals) + _PRIOR_GROUPS / 2) / (
            np.bincount(lengths, groups) + _PRIOR_GROUPS
        )
        return (signals + _PRIOR_GROUPS * priors[lengths]) / (groups + _PRIOR_GROUPS)
