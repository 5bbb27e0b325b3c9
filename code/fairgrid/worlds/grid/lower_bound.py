"""An admissible heuristic for the actions left to a win, which makes worlds with `drop` searchable.

Every win starts with a *subgoal*: walk to face some cell, then take a minimum number of further actions.
If the agent needs no locked door, that cell is a goal or the target. Otherwise it is the first door that
the agent unlocks, or a key for that door. Distances treat only walls and lava as obstacles, so the
cheapest subgoal never overestimates.

A pose is `(x * height + y) * 4 + direction`.
"""

from typing import NamedTuple

import numpy as np

from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.grid.cells import BALL, GOAL, KIND, LAVA, LOCKED_DOOR, PORTABLE, WALL
from fairgrid.worlds.grid.flood import ENTERED, UNREACHED, fill_reachable, get_key_colour_bit
from fairgrid.worlds.grid.rules import HELD, HELD_HIDDEN, STEP_X, STEP_Y, TARGET, X, Y

UNREACHABLE = 1 << 28
SUBGOAL_FIELDS = 33  # a count, then (distance row, extra cost) for up to 16 subgoals
_UNKNOWN = -1  # replaces the count when the subgoals or the cache overflow; the bound is then 0
_MAX_CACHE_BYTES = 64 * 2**20


class DistanceCache(NamedTuple):
    """Distances from every pose to a pose that faces a cell, computed on first use of that cell."""

    lengths: np.ndarray  # int32 [rows, poses]
    cell_rows: np.ndarray  # int32 [cells + 1]: -1 until computed; the last entry counts the rows in use
    queue: np.ndarray  # int32 [poses]
    scratch: np.ndarray  # for `fill_reachable`


def allocate_distance_cache(area: int) -> DistanceCache:
    """Allocate an empty cache for a board of `area` cells."""
    cell_rows = np.full(area + 1, -1, np.int32)
    cell_rows[area] = 0
    lengths = np.empty((min(area, _MAX_CACHE_BYTES // (16 * area)), 4 * area), np.int32)
    return DistanceCache(lengths, cell_rows, np.empty(4 * area, np.int32), np.empty((2, area), np.int32))


@compile_inline
def _get_facing_pose(cell: int, direction: int, height: int) -> int:
    """Return the pose that faces `cell`. Past the end of a column it wraps to an unreachable pose."""
    return (cell - STEP_X[direction] * height - STEP_Y[direction]) * 4 + direction


@compile_inline
def _get_distance_row(cache: DistanceCache, board: np.ndarray, area: int, height: int, cell: int) -> int:
    """Return the row of `cache.lengths` for `cell`, computing it if needed, or _UNKNOWN if none is free."""
    if cache.cell_rows[cell] >= 0 or cache.cell_rows[area] == len(cache.lengths):
        return cache.cell_rows[cell]
    row = cache.cell_rows[cell] = cache.cell_rows[area]
    cache.cell_rows[area] += 1
    lengths, queue = cache.lengths[row], cache.queue
    for pose in range(4 * area):
        lengths[pose] = UNREACHABLE
    read_index = write_index = 0
    for direction in range(4):
        pose = _get_facing_pose(cell, direction, height)
        if 0 <= pose < 4 * area:
            lengths[pose], queue[write_index] = 0, pose
            write_index += 1
    while read_index < write_index:
        pose = queue[read_index]
        read_index += 1
        if (1 << WALL | 1 << LAVA) >> (board[area + pose // 4] & KIND) & 1:
            continue
        behind = _get_facing_pose(pose // 4, pose & 3, height)
        for predecessor in (pose & ~3 | pose + 1 & 3, pose & ~3 | pose + 3 & 3, behind):
            if 0 <= predecessor < 4 * area and lengths[predecessor] == UNREACHABLE:
                lengths[predecessor], queue[write_index] = lengths[pose] + 1, predecessor
                write_index += 1
    return row


@compile_inline
def _measure_distance(
    cache: DistanceCache, board: np.ndarray, area: int, height: int, first: int, second: int
) -> int:
    """Return the shortest distance from facing cell `first` to facing cell `second`."""
    row = _get_distance_row(cache, board, area, height, second)
    if row == _UNKNOWN:
        return 0
    best = UNREACHABLE
    for direction in range(4):
        pose = _get_facing_pose(first, direction, height)
        if 0 <= pose < 4 * area:
            best = min(best, cache.lengths[row, pose])
    return best


@compile_inline
def _add_subgoal(subgoals: np.ndarray, row: int, extra_cost: int) -> None:
    count = subgoals[0]
    if count == _UNKNOWN or row == _UNKNOWN or count == SUBGOAL_FIELDS // 2:
        subgoals[0] = _UNKNOWN
        return
    subgoals[1 + 2 * count], subgoals[2 + 2 * count] = row, min(extra_cost, UNREACHABLE)
    subgoals[0] += 1


@compile_inline
def _is_winning_cell(board: np.ndarray, area: int, cell: int) -> bool:
    return board[area + cell] & KIND == GOAL or board[cell] & TARGET != 0


@compile_inline
def _requires_pickup(board: np.ndarray, area: int, cell: int) -> int:
    return PORTABLE >> (board[area + cell] & KIND) & 1


@compile_inline
def _is_blocked_by_balls(board: np.ndarray, marks: np.ndarray, height: int, door: int) -> bool:
    """Return whether a ball occupies every reachable cell that is adjacent to `door`."""
    area = len(marks)
    for direction in range(4):
        cell = _get_facing_pose(door, direction, height) // 4
        if 0 <= cell < area and marks[cell] == ENTERED and board[area + cell] & KIND != BALL:
            return False
    return True


@compile_kernel
def list_subgoals(
    cache: DistanceCache, head: np.ndarray, board: np.ndarray, width: int, height: int, subgoals: np.ndarray
) -> None:
    """Write the subgoals of a state to `subgoals`, an array of SUBGOAL_FIELDS integers."""
    area, marks = width * height, cache.scratch[0]
    fill_reachable(board, width, height, head[X] * height + head[Y], 0, cache.scratch)
    hand_full = int(head[HELD] != 0)
    subgoals[0] = 0
    for cell in range(area):
        if marks[cell] == UNREACHED:
            continue
        if board[area + cell] & KIND != LOCKED_DOOR:
            if _is_winning_cell(board, area, cell):
                row = _get_distance_row(cache, board, area, height, cell)
                _add_subgoal(subgoals, row, 1 + hand_full * _requires_pickup(board, area, cell))
            continue

        cost_after_door = 0 if _is_winning_cell(board, area, cell) else UNREACHABLE
        for target in range(area):
            if _is_winning_cell(board, area, target):  # the key must be dropped before a target is picked up
                distance = _measure_distance(cache, board, area, height, cell, target)
                cost_after_door = min(cost_after_door, distance + 1 + _requires_pickup(board, area, target))
        unblock_cost = 2 * _is_blocked_by_balls(board, marks, height, cell)  # pick the ball up, and drop it
        extra_cost = unblock_cost + 1 + cost_after_door
        colour = 1 << (board[area + cell] >> 4 & 7)
        if get_key_colour_bit(head[HELD]) == colour:
            row = _get_distance_row(cache, board, area, height, cell)
            _add_subgoal(subgoals, row, unblock_cost + extra_cost)  # to move a ball, drop and retake the key
            continue
        if get_key_colour_bit(head[HELD_HIDDEN]) == colour:  # drop the box, open it, take the key
            _add_subgoal(subgoals, _get_distance_row(cache, board, area, height, cell), 3 + extra_cost)
        for key in range(area):
            boxed = get_key_colour_bit(board[key]) == colour
            if marks[key] == ENTERED and (boxed or get_key_colour_bit(board[area + key]) == colour):
                fetch_cost = hand_full + boxed + 1 + _measure_distance(cache, board, area, height, key, cell)
                row = _get_distance_row(cache, board, area, height, key)
                _add_subgoal(subgoals, row, fetch_cost + extra_cost)


@compile_inline
def compute_lower_bound(cache: DistanceCache, subgoals: np.ndarray, pose: int) -> int:
    """Return a lower bound on the actions to a win from `pose`; UNREACHABLE or more if there is none."""
    best = 0 if subgoals[0] == _UNKNOWN else UNREACHABLE
    for subgoal in range(subgoals[0]):
        best = min(best, cache.lengths[subgoals[1 + 2 * subgoal], pose] + subgoals[2 + 2 * subgoal])
    return best


@compile_kernel
def is_win_reachable(
    head: np.ndarray, board: np.ndarray, width: int, height: int, scratch: np.ndarray
) -> bool:
    """Return False if no goal or target is reachable, even with every obtainable key."""
    keys, reachable_keys = -1, get_key_colour_bit(head[HELD]) | get_key_colour_bit(head[HELD_HIDDEN])
    while keys != reachable_keys:
        keys = reachable_keys
        reachable_keys |= fill_reachable(board, width, height, head[X] * height + head[Y], keys, scratch)
    area = width * height
    for cell in range(area):
        locked_out = board[area + cell] & KIND == LOCKED_DOOR and scratch[0, cell] != ENTERED
        if scratch[0, cell] != UNREACHED and _is_winning_cell(board, area, cell) and not locked_out:
            return True
    return False
