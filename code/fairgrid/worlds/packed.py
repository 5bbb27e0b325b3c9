"""The base simulator for worlds whose states pack into fixed-size arrays."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fairgrid.worlds.base import Simulator, SimulatorSnapshot, State
from fairgrid.worlds.compiled import compile_kernel
from fairgrid.worlds.raw_bytes import copy_bytes

_MAX_EAGER_TASKS = 2**15


@compile_kernel
def _start_tasks(
    slots: np.ndarray,
    tasks: np.ndarray,
    task_heads: np.ndarray,
    task_boards: np.ndarray,
    packed: np.ndarray,
    heads: np.ndarray,
    boards: np.ndarray,
    origins: np.ndarray,
) -> bool:
    """Copy `tasks` into `slots`. Return False and change nothing if one of them is not packed yet."""
    for task in tasks:
        if not packed[task]:
            return False
    for index in range(len(slots)):
        slot, task = slots[index], tasks[index]
        copy_bytes(heads[slot], 0, task_heads[task], 0, 4 * heads.shape[1])
        if boards.shape[1]:
            copy_bytes(boards[slot], 0, task_boards[task], 0, boards.shape[1])
        origins[slot] = task
    return True


@compile_kernel
def _copy_rows(target: np.ndarray, slots: np.ndarray, rows: np.ndarray) -> None:
    """Assign `target[slots] = rows`, several times faster than NumPy does."""
    row_bytes = rows.shape[1] * rows.itemsize
    for index in range(len(slots)):
        copy_bytes(target, slots[index] * row_bytes, rows, index * row_bytes, row_bytes)


def encode_node_key(head: np.ndarray, board: np.ndarray, step_count_index: int) -> bytes:
    """Return the bytes of `head` and `board`, with `head[step_count_index]` set to 0."""
    before, after = head[:step_count_index], head[step_count_index + 1 :]
    return b"".join((before.data, b"\0\0\0\0", after.data, board.data))


def make_idle_step_arguments(size: int) -> tuple[np.ndarray, ...]:
    """Return the arguments of a `Simulator.step` in which none of `size` slots is active."""
    return np.zeros(size, np.int64), np.zeros(size, bool), np.empty(size), np.empty(size, np.uint8)


class PackedSimulator(Simulator):
    """A simulator that stores each slot as a row of `_heads` (int32) and of `_boards` (uint8, maybe empty).

    A batch packs its tasks eagerly, so that step latency is uniform. A single env packs them on first use.
    """

    step_count_index: ClassVar[int]  # the index of the step count in a head

    def __init__(self, tasks: Sequence[State], size: int, head_size: int, board_size: int) -> None:
        self._tasks = tasks
        self._heads = np.zeros((size, head_size), np.int32)
        self._boards = np.zeros((size, board_size), np.uint8)
        # One template per task, then one per slot for the states of `set_state` and `load_snapshot`.
        self._templates = np.full(len(tasks) + size, None, object)
        self._template_indexes = np.zeros(size, np.int64)  # each slot's index into `_templates`

        self._task_heads = np.zeros((len(tasks), head_size), np.int32)
        self._task_boards = np.zeros((len(tasks), board_size), np.uint8)
        self._packed = np.zeros(len(tasks), bool)
        if size > 1:
            self._pack_tasks(np.arange(min(len(tasks), _MAX_EAGER_TASKS)))

    @abstractmethod
    def _pack(self, state: State) -> tuple[Any, Any, State]:
        """Return the head, the board and a template of the other fields. Raise InputError if invalid."""

    @abstractmethod
    def _unpack(self, head: np.ndarray, board: np.ndarray, template: State) -> State: ...

    def _pack_tasks(self, tasks: np.ndarray) -> None:
        for task in tasks.tolist():
            if not self._packed[task]:
                packed = self._pack(self._tasks[task])
                self._task_heads[task], self._task_boards[task], self._templates[task] = packed
                self._packed[task] = True

    def start(self, slots: np.ndarray, tasks: np.ndarray) -> None:
        task_arrays = self._task_heads, self._task_boards, self._packed
        while not _start_tasks(slots, tasks, *task_arrays, self._heads, self._boards, self._template_indexes):
            self._pack_tasks(tasks)

    def set_state(self, slot: int, state: State) -> None:
        origin = len(self._tasks) + slot
        self._heads[slot], self._boards[slot], self._templates[origin] = self._pack(state)
        self._template_indexes[slot] = origin

    def get_state(self, slot: int, copy: bool = True) -> State:
        return self._unpack(
            self._heads[slot], self._boards[slot], self._templates[self._template_indexes.item(slot)]
        )

    def save_snapshot(self, slots: np.ndarray) -> SimulatorSnapshot:
        """Return a snapshot whose columns are the heads, the boards and the templates."""
        templates = self._templates.take(self._template_indexes.take(slots))
        columns = self._heads.take(slots, 0), self._boards.take(slots, 0), templates
        return SimulatorSnapshot(self.world.identity, columns)

    def load_snapshot(self, slots: np.ndarray, snapshot: SimulatorSnapshot) -> None:
        heads, boards, templates = snapshot.columns
        # These two assignments raise on a slot out of range or a wrong row count; `_copy_rows` does not.
        self._template_indexes[slots] = origins = len(self._tasks) + slots
        self._templates[origins] = templates.reshape(len(slots))
        _copy_rows(self._heads, slots, np.ascontiguousarray(heads, np.int32))
        _copy_rows(self._boards, slots, np.ascontiguousarray(boards, np.uint8))

    def get_node_key(self, slot: int) -> bytes:
        return encode_node_key(self._heads[slot], self._boards[slot], self.step_count_index)

    def get_node_keys(
        self, snapshot: SimulatorSnapshot, unpadded: bool = False
    ) -> tuple[list[bytes], np.ndarray]:
        heads, boards, _ = snapshot.columns
        rows = np.concatenate([heads.view(np.uint8), boards], axis=1)
        rows[:, 4 * self.step_count_index : 4 * self.step_count_index + 4] = 0
        return rows.view(f"V{rows.shape[1]}").ravel().tolist(), heads[:, self.step_count_index]

    def observe(self) -> Any:
        return self.step(*make_idle_step_arguments(len(self._heads)))
