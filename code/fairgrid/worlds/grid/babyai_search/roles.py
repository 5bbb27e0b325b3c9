"""Roles: how an object can still contribute to a mission. The search distinguishes objects only by role.

A role set is a bit mask: the eight bits of an object's marks, then one bit for each of the first two locked
doors, set if the object is or contains its key.
"""

from typing import NamedTuple

import numpy as np

from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.grid.cells import EMPTY, KIND, LOCKED_DOOR, PORTABLE
from fairgrid.worlds.grid.flood import get_key_colour_bit
from fairgrid.worlds.grid.missions.rules import CLAUSES, GOTO, HELD_MARKS, MARKS, PUT_NEXT, to_signed
from fairgrid.worlds.grid.rules import HELD, HELD_HIDDEN, get_board_size

MAX_LOCKS = 2


class SearchProblem(NamedTuple):
    """A packed start state, with the roles of its objects."""

    head: np.ndarray
    board: np.ndarray
    cells: np.ndarray  # a view of the board
    mission: np.ndarray  # a view of the board
    width: int
    height: int
    locks: np.ndarray  # the cells of all locked doors
    initial_roles: np.ndarray  # int64 [cells + 1]: the roles of each cell's object, then of the held one
    fixed_roles: int  # of doors and walls


@compile_inline
def is_portable(code: int) -> bool:
    """Return whether the cell `code` is a key, ball or box."""
    return PORTABLE >> (code & KIND) & 1 != 0


@compile_inline
def get_roles(problem: SearchProblem, code: int, hidden: int, marks: int) -> int:
    """Return an object's role set. A stale mark has the role of the object that left it."""
    stale_mask = to_signed(problem.mission[GOTO]) << 4
    roles = marks & ~stale_mask | (marks & stale_mask) >> 4
    keys = get_key_colour_bit(code) | get_key_colour_bit(hidden)
    for lock in range(min(MAX_LOCKS, len(problem.locks))):
        roles |= (keys >> (problem.cells[problem.locks[lock]] >> 4 & 7) & 1) << 8 + lock
    return roles


@compile_inline
def get_live_roles(mission: np.ndarray, finished: int, unlocked: int) -> int:
    """Return the roles that still matter, given the masks of `finished` clauses and `unlocked` doors."""
    unfinished = mission[CLAUSES] & ~finished
    return unfinished | (unfinished & mission[PUT_NEXT]) << 4 | (~unlocked & (1 << MAX_LOCKS) - 1) << 8


@compile_kernel
def _fill_initial_roles(problem: SearchProblem) -> int:
    """Fill `problem.initial_roles`, and return the roles of doors and walls."""
    head, mission, roles = problem.head, problem.mission, problem.initial_roles
    area, fixed_roles = len(problem.cells), 0
    for cell in range(area):
        code, marks = problem.cells[cell], to_signed(mission[MARKS + cell])
        roles[cell] = get_roles(problem, code, problem.board[cell], marks)
        if code != EMPTY and not is_portable(code):
            fixed_roles |= roles[cell]
    roles[area] = get_roles(problem, head[HELD], head[HELD_HIDDEN], to_signed(mission[HELD_MARKS]))
    return fixed_roles


def make_problem(head: np.ndarray, board: np.ndarray, width: int, height: int) -> SearchProblem:
    """Return the search problem for a packed mission state."""
    area = width * height
    cells, mission = board[area : 2 * area], board[get_board_size(width, height) :]
    locks = np.flatnonzero(cells & KIND == LOCKED_DOOR)
    roles = np.empty(area + 1, np.int64)
    problem = SearchProblem(head, board, cells, mission, width, height, locks, roles, 0)
    return problem._replace(fixed_roles=_fill_initial_roles(problem))
