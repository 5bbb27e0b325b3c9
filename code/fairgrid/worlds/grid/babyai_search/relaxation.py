"""Exact distances in a relaxed problem: a lower bound on all actions except opening closed doors.

In the relaxation only walls and locked doors are obstacles, and an object stays usable at its initial cell
after it is picked up. A dropped object is *free*: it counts as being wherever the agent next needs it.
A *mode* is the finished clauses, the unlocked doors, the free roles and the held roles. Every real action
is a transition or a no-op of the relaxation, so no real win is shorter.

A pose is `(x * height + y) * 4 + direction`. Modes are solved backwards from the finished mission.
"""

from typing import NamedTuple

import numpy as np

from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.grid.babyai_search.roles import (
    MAX_LOCKS,
    SearchProblem,
    get_live_roles,
    is_portable,
)
from fairgrid.worlds.grid.cells import EMPTY, KIND, PORTABLE, WALL
from fairgrid.worlds.grid.missions import rules
from fairgrid.worlds.grid.missions.rules import CLAUSES, GOTO, PICK_UP, PUT_NEXT, get_active_stage
from fairgrid.worlds.grid.rules import STEP_X, STEP_Y

UNREACHABLE = 30_000
EMPTY_HAND = -1
_MAX_TABLE_ENTRIES = 2**24


class RelaxedDistances(NamedTuple):
    """The distance to a win from every mode and pose of the relaxation, with its work arrays."""

    lengths: np.ndarray  # int16 [modes, poses]; row 0, all zeros, is for a finished mission
    first_rows: np.ndarray  # int32 [finished, unlocked, free]: the empty-hand row; the others follow it
    role_sets: np.ndarray  # the role masks that one object can have, starting with 0
    role_offsets: np.ndarray  # int32 [finished, unlocked, role set]: row offset; equivalent sets share one
    movable: int  # the roles that can be free
    always_free: int  # roles treated as free from the start, to reduce the number of modes
    greedy: bool  # whether this is the inadmissible variant; see `solve_relaxation`
    sites: np.ndarray  # the cells where an interaction is possible
    adjacent_anchors: np.ndarray  # for each cell, the putnext clauses with an anchor initially adjacent
    floor: np.ndarray  # bool [cells]: where the agent may stand in the mode being solved
    queue: np.ndarray
    queued: np.ndarray


@compile_inline
def get_mode_row(
    problem: SearchProblem, relaxed: RelaxedDistances, finished: int, unlocked: int, free: int, hand: int
) -> int:
    """Return the row of `relaxed.lengths` for a mode. `hand` is EMPTY_HAND or the held object's roles."""
    if finished == problem.mission[CLAUSES]:
        return 0
    live = get_live_roles(problem.mission, finished, unlocked)
    row = relaxed.first_rows[finished, unlocked, (free | relaxed.always_free) & live & relaxed.movable]
    if hand != EMPTY_HAND:
        for role_set in range(len(relaxed.role_sets)):
            if (relaxed.role_sets[role_set] ^ hand) & live == 0:
                return row + relaxed.role_offsets[finished, unlocked, role_set]
    return row


@compile_inline
def _advance_clauses(mission: np.ndarray, finished: int, met: int) -> int:
    after_first_stage = finished | met & get_active_stage(mission, finished)
    return after_first_stage | met & get_active_stage(mission, after_first_stage)


@compile_inline
def _relax_all_poses(lengths: np.ndarray, row: int, next_row: int, cost: int) -> None:
    """Relax every pose of `row` by a transition to `next_row`, whose distances already include walking."""
    distances, next_distances = lengths[row], lengths[next_row]
    for pose in range(len(distances)):
        distances[pose] = min(distances[pose], np.int16(next_distances[pose] + cost))


@compile_inline
def _relax_from_cell(
    problem: SearchProblem, relaxed: RelaxedDistances, row: int, cell: int, next_row: int, cost: int
) -> None:
    """Relax the poses that face `cell` by a transition to `next_row`, and propagate along all walks."""
    distances, queue, queued, floor = relaxed.lengths[row], relaxed.queue, relaxed.queued, relaxed.floor
    read_index = write_index = 0
    for direction in range(4):
        agent_cell = cell - STEP_X[direction] * problem.height - STEP_Y[direction]
        pose = 4 * agent_cell + direction
        if not (0 <= agent_cell < len(floor) and floor[agent_cell]):
            continue
        length = relaxed.lengths[next_row, pose] + cost
        if length < distances[pose]:
            distances[pose], queue[write_index], queued[pose] = length, pose, True
            write_index += 1
    index_mask = len(queue) - 1
    while read_index < write_index:
        pose = queue[read_index & index_mask]
        read_index, queued[pose] = read_index + 1, False
        behind = pose - 4 * (STEP_X[pose & 3] * problem.height + STEP_Y[pose & 3])
        for predecessor in (pose & ~3 | pose + 1 & 3, pose & ~3 | pose + 3 & 3, behind):
            if distances[pose] + 1 < distances[predecessor] and floor[predecessor >> 2]:
                distances[predecessor] = distances[pose] + 1
                if not queued[predecessor]:
                    queue[write_index & index_mask], queued[predecessor] = predecessor, True
                    write_index += 1


@compile_inline
def _solve_mode(
    problem: SearchProblem, relaxed: RelaxedDistances, finished: int, unlocked: int, free: int, hand: int
) -> None:
    """Fill a mode's row, except for a drop with no other effect, whose target row is not yet filled."""
    mission, lengths = problem.mission, relaxed.lengths
    row = get_mode_row(problem, relaxed, finished, unlocked, free, hand)
    live = get_live_roles(mission, finished, unlocked)
    active = get_active_stage(mission, finished) & ~finished
    to_put = 0 if hand == EMPTY_HAND else hand & active & mission[PUT_NEXT]
    for pose in range(lengths.shape[1]):
        lengths[row, pose] = UNREACHABLE

    if free & active & mission[GOTO]:
        seen = finished | free & active & mission[GOTO]
        _relax_all_poses(lengths, row, get_mode_row(problem, relaxed, seen, unlocked, free, hand), 0)
    if hand == EMPTY_HAND:
        for role_set in relaxed.role_sets:
            if role_set & live and not role_set & live & ~free:
                taken = _advance_clauses(mission, finished, role_set & mission[PICK_UP])
                next_row = get_mode_row(problem, relaxed, taken, unlocked, free, role_set)
                _relax_all_poses(lengths, row, next_row, 1)
    elif hand & live & relaxed.movable & ~free or to_put & free >> 4:
        put = finished | to_put & free >> 4
        next_row = get_mode_row(problem, relaxed, put, unlocked, free | hand, EMPTY_HAND)
        _relax_all_poses(lengths, row, next_row, 1)

    for cell in relaxed.sites:
        cell_roles, usable = problem.initial_roles[cell], unlocked
        if cell_roles & active & mission[GOTO]:
            seen = finished | cell_roles & active & mission[GOTO]
            next_row = get_mode_row(problem, relaxed, seen, unlocked, free, hand)
            _relax_from_cell(problem, relaxed, row, cell, next_row, 0)
        if hand == EMPTY_HAND and cell_roles & live and is_portable(problem.cells[cell]):
            taken = _advance_clauses(mission, finished, cell_roles & mission[PICK_UP])
            next_row = get_mode_row(problem, relaxed, taken, unlocked, free, cell_roles)
            _relax_from_cell(problem, relaxed, row, cell, next_row, 1)
        if to_put & relaxed.adjacent_anchors[cell]:
            put = finished | to_put & (relaxed.adjacent_anchors[cell] | free >> 4)
            next_row = get_mode_row(problem, relaxed, put, unlocked, free | hand, EMPTY_HAND)
            _relax_from_cell(problem, relaxed, row, cell, next_row, 1)
        opened = _advance_clauses(mission, finished, cell_roles & mission[rules.OPEN])
        for lock in range(min(MAX_LOCKS, len(problem.locks))):
            if problem.locks[lock] == cell and not unlocked >> lock & 1:
                if hand != EMPTY_HAND and hand >> 8 + lock & 1:
                    usable |= 1 << lock
                else:
                    opened = finished
        if opened != finished or usable != unlocked:
            next_row = get_mode_row(problem, relaxed, opened, usable, free, hand)
            _relax_from_cell(problem, relaxed, row, cell, next_row, 1)


@compile_inline
def _solve_held_modes(
    problem: SearchProblem, relaxed: RelaxedDistances, finished: int, unlocked: int, free: int
) -> None:
    first, solved = relaxed.first_rows[finished, unlocked, free], 0
    for role_set in range(len(relaxed.role_sets)):
        if relaxed.role_offsets[finished, unlocked, role_set] > solved:
            _solve_mode(problem, relaxed, finished, unlocked, free, relaxed.role_sets[role_set])
            solved += 1
    _solve_mode(problem, relaxed, finished, unlocked, free, EMPTY_HAND)
    for row in range(first + 1, first + 1 + solved):
        _relax_all_poses(relaxed.lengths, row, first, 1)


@compile_inline
def _assign_role_offsets(relaxed: RelaxedDistances, live: int, offsets: np.ndarray) -> int:
    count = 0
    for role_set in range(len(relaxed.role_sets)):
        equivalent = 0
        while (relaxed.role_sets[equivalent] ^ relaxed.role_sets[role_set]) & live:
            equivalent += 1
        count += equivalent == role_set
        offsets[role_set] = count if equivalent == role_set else offsets[equivalent]
    return count


@compile_kernel
def _visit_modes(problem: SearchProblem, relaxed: RelaxedDistances, solving: bool) -> int:
    """Assign each mode its row, fill the rows if `solving`, and return the row count."""
    mission, locks, rows = problem.mission, min(MAX_LOCKS, len(problem.locks)), 1
    for finished in range(mission[CLAUSES] - 1, -1, -1):
        out_of_order = finished & ~mission[rules.FIRST_STAGE] and mission[rules.FIRST_STAGE] & ~finished
        if out_of_order or mission[rules.FINISHED] & ~finished:
            continue
        for unlocked in range((1 << locks) - 1, -1, -1):
            for lock in range(locks):
                cell = problem.locks[lock]
                relaxed.floor[cell] = unlocked >> lock & 1 and _is_inner(problem, cell)
            live = get_live_roles(mission, finished, unlocked)
            role_set_count = _assign_role_offsets(relaxed, live, relaxed.role_offsets[finished, unlocked])
            forced_free = live & relaxed.always_free
            for free in range(live & relaxed.movable, -1, -1):
                if free & ~(live & relaxed.movable) or forced_free & ~free:
                    continue
                relaxed.first_rows[finished, unlocked, free] = rows
                rows += 1 + role_set_count
                if solving:
                    _solve_held_modes(problem, relaxed, finished, unlocked, free)
    return rows


@compile_inline
def _is_inner(problem: SearchProblem, cell: int) -> bool:
    x, y = divmod(cell, problem.height)
    return 0 < x < problem.width - 1 and 0 < y < problem.height - 1


@compile_kernel
def _compute_cell_masks(problem: SearchProblem, floor: np.ndarray, adjacent_anchors: np.ndarray) -> None:
    roles, height = problem.initial_roles, problem.height
    for cell in range(len(floor)):
        floor[cell] = _is_inner(problem, cell) and problem.cells[cell] & KIND != WALL
        adjacent_anchors[cell] = 0
        if floor[cell] and (PORTABLE | 1 << EMPTY) >> (problem.cells[cell] & KIND) & 1:
            adjacent = roles[cell - 1] | roles[cell + 1] | roles[cell - height] | roles[cell + height]
            adjacent_anchors[cell] = adjacent >> 4 & problem.mission[PUT_NEXT]


def solve_relaxation(problem: SearchProblem, greedy: bool) -> RelaxedDistances | None:
    """Solve the relaxation of `problem`.

    Args:
        problem: The start state.
        greedy: Whether only the initially held object can be free. Free objects can make the relaxation far
            easier than the real problem; this variant guides the search better but is inadmissible.

    Returns:
        The distances, or None if the table would be too large even with every role free.
    """
    area = len(problem.cells)
    floor, adjacent_anchors = np.empty(area, bool), np.empty(area, np.int64)
    _compute_cell_masks(problem, floor, adjacent_anchors)
    cell_roles = problem.initial_roles[:area]
    is_portable_cell = PORTABLE >> (problem.cells & KIND).astype(np.int64) & 1 > 0
    portable = {*cell_roles[is_portable_cell].tolist(), problem.initial_roles.item(area)}
    # Opening a box releases its key, which has the key roles without the box's marks.
    role_sets = sorted({0, *portable, *(roles & ~0xFF for roles in portable)})
    movable = problem.initial_roles.item(area) if greedy else int(np.bitwise_or.reduce(role_sets))
    sites = (cell_roles | adjacent_anchors) > 0
    sites[problem.locks] = True
    progress_shape = problem.mission.item(CLAUSES) + 1, 1 << min(MAX_LOCKS, len(problem.locks))
    relaxed = RelaxedDistances(
        np.empty((0, 0), np.int16),
        np.empty((*progress_shape, movable + 1), np.int32),
        np.array(role_sets),
        np.empty((*progress_shape, len(role_sets)), np.int32),
        movable,
        0,
        greedy,
        np.flatnonzero(sites),
        adjacent_anchors,
        floor,
        np.empty(1 << (4 * area).bit_length(), np.int32),
        np.zeros(4 * area, bool),
    )
    while (rows := _visit_modes(problem, relaxed, False)) * 4 * area > _MAX_TABLE_ENTRIES:
        if not (fixed := movable & ~relaxed.always_free):
            return None
        relaxed = relaxed._replace(always_free=relaxed.always_free | 1 << fixed.bit_length() - 1)
    relaxed = relaxed._replace(lengths=np.zeros((rows, 4 * area), np.int16))
    _visit_modes(problem, relaxed, True)
    return relaxed
