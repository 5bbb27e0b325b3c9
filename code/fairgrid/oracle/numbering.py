"""Assigns consecutive indices to distinct states, in order of first occurrence."""

import numpy as np

from fairgrid.oracle.stepper import Stepper
from fairgrid.worlds.base import SimulatorSnapshot
from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.raw_bytes import copy_bytes, load_word

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
# A longer row, such as a board, is first compared with the previous row, which is much faster than hashing.
_MAX_HASH_FIRST_BYTES = 64


@compile_inline
def _are_equal(left: np.ndarray, left_start: int, right: np.ndarray, right_start: int, size: int) -> bool:
    difference = load_word(left, left_start + size - 8) ^ load_word(right, right_start + size - 8)
    for word in range(size // 8):
        difference |= load_word(left, left_start + 8 * word) ^ load_word(right, right_start + 8 * word)
    return difference == 0


@compile_kernel
def _find_rows(
    rows: np.ndarray, table: np.ndarray, keys: np.ndarray, count: int, insert: bool, out: np.ndarray
) -> int:
    """Write each row's entry, or -1, to `out`, adding missing rows if `insert`. Return the entry count."""
    # Open addressing: `table` holds an entry plus one, or 0 in a free slot. Rows have at least 8 bytes.
    size, mask = rows.shape[1], len(table) - 1
    for index in range(len(rows)):
        first, digest = index * size, 0
        if index and size > _MAX_HASH_FIRST_BYTES and _are_equal(rows, first - size, rows, first, size):
            out[index] = out[index - 1]
            continue
        for offset in range(0, size, 8):
            word = load_word(rows, first + min(offset, size - 8))
            digest = (digest ^ digest >> 29 ^ word) * _HASH_MULTIPLIER
        slot = ((digest ^ digest >> 29) * _HASH_MULTIPLIER >> 32) & mask
        while table[slot] and not _are_equal(keys, (table[slot] - 1) * size, rows, first, size):
            slot = slot + 1 & mask
        if insert and not table[slot]:
            copy_bytes(keys, count * size, rows, first, size)
            count += 1
            table[slot] = count
        out[index] = table[slot] - 1
    return count


class _RowIndexer:
    """A hash index over the rows of C-contiguous arrays with equal row sizes in bytes."""

    def __init__(self) -> None:
        self.count, self._table, self._keys = 0, np.zeros(1, np.int32), np.zeros((0, 0), np.uint8)

    @property
    def nbytes(self) -> int:
        return self.count * self._keys.shape[1] + self._table.nbytes

    def get_indices(self, rows: np.ndarray, insert: bool) -> np.ndarray:
        rows = rows.view(np.uint8)
        if insert and (required := self.count + len(rows)) > len(self._keys):
            keys, capacity = self._keys[: self.count], 1 << required.bit_length()
            self.count, self._table = 0, np.zeros(2 * capacity, np.int32)
            self._keys = np.empty((capacity, rows.shape[1]), np.uint8)
            self.get_indices(keys, insert=True)
        indices = np.empty(len(rows), np.int64)
        self.count = _find_rows(rows, self._table, self._keys, self.count, insert, indices)
        return indices


class StateIndexer:
    """Indexes states, ignoring the step count. Boards are stored once, because most states share one."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._boards, self._states = stepper, _RowIndexer(), _RowIndexer()
        self._node_keys: dict[bytes, int] = {}  # in a world that has no packed states

    def __len__(self) -> int:
        return self._states.count

    @property
    def nbytes(self) -> int:
        return self._boards.nbytes + self._states.nbytes

    def get_indices(
        self, snapshot: SimulatorSnapshot, insert: bool = False, group_ids: np.ndarray | int = 0
    ) -> np.ndarray:
        """Return each state's index, or -1 for a new one unless `insert`. `group_ids` are part of the key."""
        if (step_count_index := self._stepper.step_count_index) is None:
            node_keys, keys = self._node_keys, self._stepper.get_node_keys(snapshot)
            rows = np.empty((len(snapshot), 2), np.int32)
            rows[:, 0] = [node_keys.setdefault(key, len(node_keys)) for key in keys]
        else:
            heads, boards, _ = snapshot.columns
            rows = np.empty((len(snapshot), heads.shape[1] + 1), np.int32)
            rows[:, :-1] = heads
            rows[:, step_count_index] = self._boards.get_indices(boards, insert) if boards.shape[1] else 0
        rows[:, -1] = group_ids
        return self._states.get_indices(rows, insert)
