"""Uniform or weighted sampling of task indexes, in constant time per sample."""

import numpy as np

from fairgrid.suite.mixture import MixedSplit
from fairgrid.suite.split import Split
from fairgrid.worlds.compiled import compile_kernel

_THRESHOLD_SCALE = 2**31 - 1  # thresholds are int32, as the table envs require


def _build_alias_table(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the thresholds and aliases of Vose's alias method."""
    masses = (probabilities * len(probabilities)).tolist()
    aliases = np.arange(len(masses), dtype=np.int32)
    small = [index for index, mass in enumerate(masses) if mass < 1]
    large = [index for index, mass in enumerate(masses) if mass >= 1]
    while small and large:
        index = small.pop()
        aliases[index] = alias = large[-1]
        masses[alias] -= 1 - masses[index]
        if masses[alias] < 1:
            small.append(large.pop())
    return (np.clip(masses, 0, 1) * _THRESHOLD_SCALE).astype(np.int32), aliases


@compile_kernel
def _apply_alias_table(draws: np.ndarray, thresholds: np.ndarray, aliases: np.ndarray) -> None:
    for position in range(len(draws)):
        level, index = divmod(draws[position], len(aliases))
        draws[position] = index if level < thresholds[index] else aliases[index]


class TaskSampler:
    """Maps uniform integers in `range(draw_count)` to indexes of the first `task_count` tasks of a split.

    Attributes:
        alias_table: The thresholds and aliases for a mixture's weights, or None if tasks are equally likely.
    """

    def __init__(self, tasks: Split, task_count: int) -> None:
        self.alias_table: tuple[np.ndarray, np.ndarray] | None = None
        self.draw_count = task_count
        if isinstance(tasks, MixedSplit):
            self.alias_table = _build_alias_table(tasks.compute_probabilities(task_count))
            self.draw_count *= _THRESHOLD_SCALE

    def convert_draws(self, draws: np.ndarray) -> None:
        """Replace each of the int64 `draws` with its task index, in place."""
        if self.alias_table:
            _apply_alias_table(draws, *self.alias_table)

    def sample_index(self, rng: np.random.Generator) -> int:
        """Sample one task index, with one draw from `rng`."""
        draw = rng.integers(self.draw_count)
        if not self.alias_table:
            return int(draw)
        self.convert_draws(draws := np.array([draw]))
        return draws.item()
