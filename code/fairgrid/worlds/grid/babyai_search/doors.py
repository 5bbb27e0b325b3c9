"""A lower bound on the actions that `relaxation.py` omits: opening closed doors to pass through them.

Every clause needs an object, which the agent must first reach at its initial cell. So enough doors must be
opened to reach an object of each role. The two bounds count disjoint actions, so their sum is admissible.
"""

from typing import NamedTuple

import numpy as np

from fairgrid.worlds.compiled import compile_inline
from fairgrid.worlds.grid.babyai_search.roles import MAX_LOCKS, SearchProblem, get_live_roles
from fairgrid.worlds.grid.cells import CLOSED_DOOR, KIND, LOCKED_DOOR, WALL
from fairgrid.worlds.grid.missions.rules import CLAUSES, OPEN
from fairgrid.worlds.grid.rules import X, Y

_MAX_DOORS = 12  # any others count as open
_INFEASIBLE = 100


class DoorCosts(NamedTuple):
    """The minimum number of doors that remain to be opened, with its work arrays."""

    bits: np.ndarray  # int64 [cells]: the bit of the counted door in each cell, or 0
    remaining: np.ndarray  # int8 [mask of doors ever opened, mask of finished clauses]
    room: np.ndarray  # bool [cells]: the start cells for which `remaining` is valid
    cells: np.ndarray  # of the counted doors
    reach: np.ndarray  # int16 [mask of doors, 2]: the doors and the roles that opening them makes reachable
    seen: np.ndarray
    queue: np.ndarray


@compile_inline
def _fill_room(
    problem: SearchProblem, bits: np.ndarray, start: int, seen: np.ndarray, queue: np.ndarray
) -> tuple[int, int]:
    """Return the masks of the doors and roles reachable from `start` without passing a counted door."""
    for cell in range(len(seen)):
        seen[cell] = False
    queue[0], seen[start] = start, True
    taken, added, doors, roles = 0, 1, 0, 0
    while taken < added:
        cell = queue[taken]
        taken += 1
        doors, roles = doors | bits[cell], roles | problem.initial_roles[cell]
        if problem.cells[cell] & KIND == WALL or (bits[cell] and cell != start):
            continue
        for neighbour in (cell - 1, cell + 1, cell - problem.height, cell + problem.height):
            if 0 <= neighbour < len(seen) and not seen[neighbour]:
                queue[added], seen[neighbour] = neighbour, True
                added += 1
    return doors, roles


@compile_inline
def update_door_costs(problem: SearchProblem, doors: DoorCosts) -> None:
    """Fill `doors.remaining` by dynamic programming over door sets, unless the agent's room is unchanged."""
    agent = problem.head[X] * problem.height + problem.head[Y]
    if doors.room[agent]:
        return
    mission, set_count = problem.mission, len(doors.remaining)
    cells, reach, seen, queue = doors.cells, doors.reach, doors.seen, doors.queue
    reach[0, 0], reach[0, 1] = _fill_room(problem, doors.bits, agent, doors.room, queue)
    reach[0, 1] |= problem.initial_roles[len(seen)]
    for door in range(len(cells)):
        next_doors, roles = _fill_room(problem, doors.bits, cells[door], seen, queue)
        for subset in range(1 << door):
            reach[subset | 1 << door, 0] = reach[subset, 0] | next_doors
            reach[subset | 1 << door, 1] = reach[subset, 1] | roles

    for opened in range(set_count - 1, -1, -1):
        in_reach, roles = reach[opened, 0] & ~opened, reach[opened, 1]
        for finished in range(mission[CLAUSES] + 1):
            missing = get_live_roles(mission, finished, -1) & ~roles
            best = _INFEASIBLE if missing else 0
            for door in range(len(cells) if missing else 0):
                if not in_reach >> door & 1:
                    continue
                next_costs, cost = doors.remaining[opened | 1 << door], 1
                for lock in range(min(MAX_LOCKS, len(problem.locks))):
                    if problem.locks[lock] == cells[door]:  # the relaxation counts this toggle
                        cost = 0 if roles >> 8 + lock & 1 else _INFEASIBLE
                best = min(best, cost + next_costs[finished])
                required = problem.initial_roles[cells[door]] & mission[OPEN] & ~finished
                for clause in range(4 if required and cost == 1 else 0):
                    if required >> clause & 1:  # the relaxation counts one toggle per open clause
                        best = min(best, next_costs[finished | 1 << clause])
            doors.remaining[opened, finished] = best


def allocate_door_costs(problem: SearchProblem) -> DoorCosts:
    """Allocate the door costs of `problem`, which `update_door_costs` fills."""
    kinds, area = problem.cells & KIND, len(problem.cells)
    cells = np.flatnonzero((kinds == CLOSED_DOOR) | (kinds == LOCKED_DOOR))[:_MAX_DOORS]
    bits, set_count = np.zeros(area, np.int64), 1 << len(cells)
    bits[cells] = 1 << np.arange(len(cells))
    return DoorCosts(
        bits,
        np.empty((set_count, 16), np.int8),
        np.zeros(area, bool),
        cells,
        np.empty((set_count, 2), np.int16),
        np.empty(area, bool),
        np.empty(area, np.int32),
    )
