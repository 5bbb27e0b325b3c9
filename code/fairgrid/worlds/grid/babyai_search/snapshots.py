"""Finds shortest wins for the rows of a snapshot, with a cache of heuristics.

A heuristic does not depend on the agent's pose or on the distractors, and most actions change nothing else.
A cached heuristic equals the one that a state would get alone, so its search expands the same nodes.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from cachetools import FIFOCache

from fairgrid.worlds.base import SUCCESS, SimulatorSnapshot, State
from fairgrid.worlds.compiled import compile_kernel
from fairgrid.worlds.grid.babyai_search import solutions
from fairgrid.worlds.grid.babyai_search.roles import is_portable
from fairgrid.worlds.grid.babyai_search.workspace import Heuristic, Workspace, make_heuristic
from fairgrid.worlds.grid.cells import EMPTY, KIND, LOCKED_DOOR
from fairgrid.worlds.grid.flood import get_key_colour_bit
from fairgrid.worlds.grid.missions.rules import ENDING, MARKS
from fairgrid.worlds.grid.packing import get_size, resize_board, unpack_state
from fairgrid.worlds.grid.rules import HELD, HELD_HIDDEN, get_board_size
from fairgrid.worlds.raw_bytes import copy_bytes

_MAX_CACHED_BYTES = 2**26
_ARRAY_OVERHEAD_BYTES = 128
_MAX_WORKSPACES = 8  # one per board size
# A state that exceeds either limit is decoded and solved alone, with the full limits.
_MAX_NODES, _MAX_LENGTH = 2**17, 512


@compile_kernel
def _fill_heuristic_keys(
    heads: np.ndarray, boards: np.ndarray, area: int, mission_offset: int, keys: np.ndarray
) -> None:
    """Write all that determines each row's heuristic: cells without distractors, key colours and mission."""
    for row in range(len(heads)):
        head, board, key, locked_colours = heads[row], boards[row], keys[row], 0
        for cell in range(area):
            code = board[area + cell]
            locked_colours |= (code & KIND == LOCKED_DOOR) << (code >> 4 & 7)
        for cell in range(area):
            code = board[area + cell]
            colours = (get_key_colour_bit(code) | get_key_colour_bit(board[cell])) & locked_colours
            is_distractor = is_portable(code) and not colours | board[mission_offset + MARKS + cell]
            key[cell], key[area + cell] = EMPTY if is_distractor else code, colours
        held_colours = get_key_colour_bit(head[HELD]) | get_key_colour_bit(head[HELD_HIDDEN])
        key[2 * area] = held_colours & locked_colours
        copy_bytes(key, 2 * area + 1, board, mission_offset, MARKS + area)


def _count_bytes(heuristic: Heuristic) -> int:
    arrays = (field for table in heuristic for field in table if isinstance(field, np.ndarray))
    return sum(array.nbytes + _ARRAY_OVERHEAD_BYTES for array in arrays)


class SnapshotSearch:
    """Searches boards that are padded to `padded_size`. `solve` handles the states that exceed its limits."""

    def __init__(
        self,
        padded_size: tuple[int, int],
        native_actions: Sequence[int],
        solve: Callable[[State], list[int] | None],
    ) -> None:
        self._padded_size, self._solve = padded_size, solve
        self._heuristics = FIFOCache[tuple[tuple[int, int], bytes], Heuristic](
            _MAX_CACHED_BYTES, _count_bytes
        )
        capacity = min(_MAX_NODES, solutions.MAX_STATES)
        make_workspace = functools.partial(Workspace, actions=np.array(native_actions), capacity=capacity)
        self._get_workspace = functools.lru_cache(_MAX_WORKSPACES)(make_workspace)

    def solve_snapshot(self, snapshot: SimulatorSnapshot) -> list[Sequence[int] | None]:
        """Return each row's shortest win, or None if it has none. May raise LimitError."""
        heads, boards, templates = snapshot.columns
        wins: list[Sequence[int] | None] = [None] * len(heads)
        rows_by_size = defaultdict(list)
        for row, ending in enumerate(boards[:, get_board_size(*self._padded_size) + ENDING].tolist()):
            if not ending:
                rows_by_size[get_size(templates[row])].append(row)
            elif ending & SUCCESS:
                wins[row] = b""
        for size, rows in rows_by_size.items():
            if size == self._padded_size:
                cropped = boards.take(rows, 0)
            else:
                cropped = np.array([resize_board(boards[row], self._padded_size, size) for row in rows])
            for index, (path, bound) in self._search_boards(heads.take(rows, 0), cropped, size):
                row = rows[index]
                if path is None and bound is not None:
                    state = unpack_state(heads[row], cropped[index], templates[row])
                    wins[row] = self._solve(state | {"step_count": 0})
                else:
                    wins[row] = path
        return wins

    def _search_boards(
        self, heads: np.ndarray, boards: np.ndarray, size: tuple[int, int]
    ) -> Iterator[tuple[int, tuple[bytes | None, int | None]]]:
        """Yield each row's index and its result of `Workspace.search`, grouped by heuristic."""
        area = size[0] * size[1]
        keys = np.empty((len(heads), 3 * area + 1 + MARKS), np.uint8)
        _fill_heuristic_keys(heads, boards, area, get_board_size(*size), keys)
        groups = defaultdict(list)
        for row, key in enumerate(keys):
            groups[key.tobytes()].append(row)
        order = [row for rows in groups.values() for row in rows]
        runs = (
            (self._get_heuristic(key, heads[rows[0]], boards[rows[0]], size), len(rows))
            for key, rows in groups.items()
        )
        results = self._get_workspace(size).search(
            runs, heads.take(order, 0), boards.take(order, 0), _MAX_LENGTH
        )
        return zip(order, results, strict=True)

    def _get_heuristic(
        self, key: bytes, head: np.ndarray, board: np.ndarray, size: tuple[int, int]
    ) -> Heuristic | None:
        try:
            return self._heuristics[size, key]
        except KeyError:
            if heuristic := make_heuristic(head, board, size):
                self._heuristics[size, key] = heuristic
            return heuristic
