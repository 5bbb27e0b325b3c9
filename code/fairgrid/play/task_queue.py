"""Assignment of tasks to the slots of a vector env."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.utils.seeding import np_random

from fairgrid.play.object_array import make_object_array
from fairgrid.play.task_sampler import TaskSampler
from fairgrid.suite.snapshot import EPISODES, HAS_TASK, SLOT, Snapshot
from fairgrid.worlds.compiled import compile_inline, compile_kernel

_SINGLE_PASS = -1


@compile_inline
def _compute_splitmix64(key: int, draw: int) -> np.uint64:
    """Return output number `draw` of the SplitMix64 stream `key`, in constant time."""
    bits = np.uint64(key) + np.uint64(draw + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@compile_kernel
def _assign_tasks(
    due: np.ndarray, episode_counts: np.ndarray, group_size: int, key: int, count: int, assigned: np.ndarray
) -> int:
    """Write the `due` slots to `assigned[0]` and their next tasks to `assigned[1]`; return the count."""
    groups, assigned_count = len(due) // group_size, 0
    for slot in range(len(due)):
        if due[slot]:
            draw = episode_counts[slot] * groups + slot // group_size
            if key != _SINGLE_PASS or draw < count:
                episode_counts[slot] += 1
                assigned[0, assigned_count] = slot
                if key != _SINGLE_PASS:
                    draw = np.int64(_compute_splitmix64(key, draw) % np.uint64(count))
                assigned[1, assigned_count] = draw
                assigned_count += 1
    return assigned_count


def _copy_with[A: np.ndarray](array: A, index: np.ndarray, values: Any) -> A:
    """Return a read-only copy of `array` with `values` at `index`."""
    updated = array.copy()
    updated[index] = values
    updated.setflags(write=False)
    return updated


class _SeededTaskSampler:
    """The task sequence that a single env samples after `reset(seed=seed)`."""

    def __init__(self, seed: int | None, sampler: TaskSampler) -> None:
        self._generator, self._seed = np_random(seed)
        self._sampler, self._next_episode = sampler, 0

    def get_task(self, episode: int) -> int:
        if episode != self._next_episode:
            self._generator = np_random(self._seed)[0]
            self._generator.integers(self._sampler.draw_count, size=episode)
        self._next_episode = episode + 1
        return self._sampler.sample_index(self._generator)


class TaskQueue:
    """Assigns the same task to the n-th episode of every member of a group, without synchronization.

    `task_ids` and `has_task` are returned in each step's `info`, so they are replaced and never mutated.
    """

    def __init__(self, task_ids: Sequence[str], sampler: TaskSampler, size: int, group_size: int) -> None:
        self._sampler = sampler
        self._all_task_ids, self._count, self._group_size = (
            np.array(task_ids, object),
            len(task_ids),
            group_size,
        )
        self._episode_counts = np.zeros(size, np.int64)
        self._buffer = np.empty((2, size), np.int64)
        self._key = _SINGLE_PASS
        self._slot_samplers: dict[int, _SeededTaskSampler] = {}  # for slots with their own seed
        self.task_ids, self.has_task = make_object_array(size), np.zeros(size, bool)

    def restart(self, key: int | None) -> None:
        """Restart with random tasks from the stream `key`, or with a single pass if `key` is None."""
        self._key = _SINGLE_PASS if key is None else key
        self._episode_counts[:], self._slot_samplers = 0, {}
        if key is not None:
            self.has_task = _copy_with(self.has_task, np.arange(len(self.has_task)), True)

    def set_slot_seeds(self, seeds: dict[int, int]) -> None:
        """Make each slot in `seeds` sample the tasks that a single env with that seed would."""
        self._slot_samplers |= {slot: _SeededTaskSampler(seed, self._sampler) for slot, seed in seeds.items()}
        self._episode_counts[list(seeds)] = 0

    def synchronize_groups(self, mask: np.ndarray) -> None:
        """Advance each group that `mask` fully covers to its highest episode count, so it shares a task."""
        groups = self._episode_counts.reshape(-1, self._group_size)
        is_fully_masked = mask.reshape(groups.shape).all(1)
        groups[is_fully_masked] = groups[is_fully_masked].max(1, keepdims=True)

    def assign_tasks(self, due: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots in the uint8 mask `due` that get a next task, and those tasks. The others idle."""
        draw_count = self._count if self._key == _SINGLE_PASS else self._sampler.draw_count
        count = _assign_tasks(
            due, self._episode_counts, self._group_size, self._key, draw_count, self._buffer
        )
        slots, tasks = self._buffer[0, :count], self._buffer[1, :count]
        if draw_count != self._count:
            self._sampler.convert_draws(tasks)
        for position, slot in enumerate(slots.tolist() if self._slot_samplers else ()):
            if sampler := self._slot_samplers.get(slot):
                tasks[position] = sampler.get_task(self._episode_counts.item(slot) - 1)
        if self._key == _SINGLE_PASS:
            self.set_task_ids(due != 0, None)
            self.has_task = _copy_with(self.has_task, slots, True)
        self.task_ids = _copy_with(self.task_ids, slots, self._all_task_ids.take(tasks))
        return slots, tasks

    def set_task_ids(self, slots: np.ndarray, task_ids: Sequence[str] | None) -> None:
        """Set the task ids of `slots`, or mark them idle if `task_ids` is None."""
        self.task_ids = _copy_with(self.task_ids, slots, task_ids)
        self.has_task = _copy_with(self.has_task, slots, task_ids is not None)

    def save(self, slots: np.ndarray, slot_metadata: np.ndarray) -> np.ndarray:
        """Fill the queue's columns of a snapshot's `slot_metadata`, and return the task ids of `slots`."""
        slot_metadata[:, HAS_TASK], slot_metadata[:, SLOT] = self.has_task.take(slots), slots
        slot_metadata[:, EPISODES] = self._episode_counts.take(slots)
        return self.task_ids.take(slots)

    def restore(self, slots: np.ndarray, snapshot: Snapshot) -> None:
        """Restore task ids. An episode restored to its original slot also resumes its task sequence."""
        self.task_ids = _copy_with(self.task_ids, slots, snapshot.task_ids)
        self.has_task = _copy_with(self.has_task, slots, snapshot.slot_metadata[:, HAS_TASK])
        is_original_slot = snapshot.slot_metadata[:, SLOT] == slots
        self._episode_counts[slots[is_original_slot]] = snapshot.slot_metadata[is_original_slot, EPISODES]

    @property
    def is_exhausted(self) -> bool:
        size = len(self._episode_counts)
        draws = self._episode_counts * (size // self._group_size) + np.arange(size) // self._group_size
        return self._key == _SINGLE_PASS and bool((draws >= self._count).all())
