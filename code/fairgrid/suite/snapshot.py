"""Snapshots of the episodes of a vector env."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fairgrid.errors import InputError
from fairgrid.worlds.base import SimulatorSnapshot

# The columns of `Snapshot.slot_metadata`.
OUTCOME, HAS_TASK, SLOT, EPISODES = range(4)


@dataclass(frozen=True)
class Snapshot:
    """Episodes saved by `envs.snapshot()`. Index it like an array to select, reorder or repeat them.

    It is immutable and picklable, and can be restored in any vector env with the same rules. It is valid for
    only one version of fairgrid: for long-term storage, use `get_state()`.
    """

    simulator_snapshot: SimulatorSnapshot
    task_ids: np.ndarray
    slot_metadata: np.ndarray  # int64 [episodes, 4]: the outcome, and the env's position in the task queue

    def __len__(self) -> int:
        return len(self.task_ids)

    def __getitem__(self, indexes: Any) -> "Snapshot":
        rows = resolve_indexes(indexes, len(self))
        return Snapshot(
            self.simulator_snapshot[rows], self.task_ids.take(rows), self.slot_metadata.take(rows, 0)
        )

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))


def resolve_indexes(indexes: Any, count: int) -> np.ndarray:
    """Convert an integer, slice, mask or list of integers to non-negative int64 indexes below `count`."""
    try:
        return np.arange(count)[indexes if isinstance(indexes, slice) else np.ravel(indexes)]
    except IndexError as error:
        raise InputError(
            f"indexes must select from {count:,} episodes, got {indexes!r:.80}: {error}"
        ) from error
