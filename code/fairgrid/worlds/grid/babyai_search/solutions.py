"""Finds the best win within a state limit, with a lower bound that may prove it shortest."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.worlds.base import State
from fairgrid.worlds.compiled import compile_kernel
from fairgrid.worlds.grid.babyai_search.workspace import Workspace, make_heuristic
from fairgrid.worlds.grid.cells import BALL, BOX
from fairgrid.worlds.grid.missions.rules import step_board
from fairgrid.worlds.grid.packing import get_size, pack_state, unpack_state
from fairgrid.worlds.grid.rules import DROP, LEFT, WON, get_board_size
from fairgrid.worlds.grid.schema import IN_HAND
from fairgrid.worlds.solver import Solution

MAX_STATES = 2**22
_MAX_SUBPROBLEM_STATES = 2**17
_INITIAL_CAPACITY = 2**12  # enough for most searches, which finish faster than a full table is mapped


def _search_state(
    state: State, actions: np.ndarray, max_states: int, greedy: bool = False, heuristic_weight: int = 1
) -> tuple[list[int] | None, int | None]:
    """Return a shortest win (None if `max_states` is reached) and a lower bound (None if no win exists)."""
    # With `greedy`, the path finishes only one more clause, and the bound is meaningless.
    head, board = pack_state(state)
    heuristic = make_heuristic(head, board, get_size(state), greedy)
    for capacity in sorted({min(max_states, _INITIAL_CAPACITY), max_states}):
        workspace = Workspace(get_size(state), actions, capacity, heuristic_weight)
        ((path, bound),) = workspace.search([(heuristic, 1)], head[None], board[None])
        if path is not None or bound is None:
            break
    return None if path is None else list(path), bound


@compile_kernel
def _step_path(
    head: np.ndarray, board: np.ndarray, width: int, height: int, mission_offset: int, native_ids: np.ndarray
) -> None:
    for action in native_ids:
        if step_board(head, board, width, height, mission_offset, action) & WON:
            break


def _apply_actions(state: State, native_ids: np.ndarray) -> State:
    (head, board), size = pack_state(state), get_size(state)
    _step_path(head, board, *size, get_board_size(*size), native_ids)
    return unpack_state(head, board, state)


def _isolate_clause(state: State, clause: dict[str, Any]) -> State:
    """Return `state` with only `clause`. Empty boxes that other clauses need intact become balls."""
    others = [other for other in state["clauses"] if other is not clause and not other["done"]]
    needed = [position for other in others for position in other["objects"] + other["anchors"]]
    filled = [item["position"] for item in state["contents"]]

    def replace_box(triple: Any, position: list[int]) -> Any:
        must_stay_intact = triple and triple[0] == BOX and position in needed and position not in filled
        return [BALL, *triple[1:]] if must_stay_intact else triple

    return state | {
        "grid": [
            [replace_box(cell, [x, y]) for y, cell in enumerate(column)]
            for x, column in enumerate(state["grid"])
        ],
        "carrying": replace_box(state["carrying"], IN_HAND),
        "clauses": [clause | {"stage": 0}],
    }


def _find_drop_path(state: State, actions: np.ndarray) -> list[int] | None:
    """Return the turns and the drop that put down the held object, or None."""
    if state["carrying"] and {LEFT, DROP} <= set(native_ids := actions.tolist()):
        for turns in range(4):
            path = [native_ids.index(LEFT)] * turns + [native_ids.index(DROP)]
            if not _apply_actions(state, actions[path])["carrying"]:
                return path
    return None


def _solve_next_clause(state: State, actions: np.ndarray, heuristic_weight: int) -> list[int] | None:
    if path := _search_state(state, actions, _MAX_SUBPROBLEM_STATES, True, heuristic_weight)[0]:
        return path
    if drop_path := _find_drop_path(state, actions):
        emptied = _apply_actions(state, actions[drop_path])
        if emptied["ending"] or (path := _solve_next_clause(emptied, actions, heuristic_weight)):
            return drop_path + (path or [])
    return None


def _iter_prefixes(state: State, actions: np.ndarray) -> Iterator[list[int]]:
    """Yield paths that finish one more clause: one that respects the others, else one per isolated clause."""
    if path := _solve_next_clause(state, actions, 1):
        yield path
        return
    unfinished = [clause for clause in state["clauses"] if not clause["done"]]
    stage = unfinished[0]["stage"]
    for isolated in (_isolate_clause(state, clause) for clause in unfinished if clause["stage"] == stage):
        attempts = (_solve_next_clause(isolated, actions, heuristic_weight) for heuristic_weight in (1, 2, 8))
        path = _search_state(isolated, actions, _MAX_SUBPROBLEM_STATES)[0]
        if path := path or next(filter(None, attempts), None):
            yield path


def _find_approximate_win(state: State, actions: np.ndarray) -> list[int] | None:
    """Build a win clause by clause, until the remainder is small enough to solve exactly."""
    wins = []
    for prefix in _iter_prefixes(state, actions):
        rest = _apply_actions(state, actions[prefix])
        if rest["ending"] == "won":
            wins.append(prefix)
        elif not rest["ending"]:
            path, bound = _search_state(rest, actions, _MAX_SUBPROBLEM_STATES)
            if path := path or (_find_approximate_win(rest, actions) if bound else None):
                wins.append(prefix + path)
    return min(wins, key=len, default=None)


def find_best_win(state: State, actions: Sequence[int]) -> Solution | None:
    """Find a shortest win, or the best one within MAX_STATES states.

    Args:
        state: A state with a BabyAI mission.
        actions: Native action ids.

    Returns:
        Indexes into `actions` with a lower bound, or None if the mission cannot be won.

    Raises:
        LimitError: The search neither finds a win nor proves that none exists.
    """
    if state["ending"]:
        return Solution([], 0) if state["ending"] == "won" else None
    native_ids = np.array(actions)
    path, bound = _search_state(state, native_ids, MAX_STATES)
    if bound is None:
        return None
    if not (path := path or _find_approximate_win(state, native_ids)):
        raise LimitError(f"the search found no win within its limit of {MAX_STATES:,} states")
    return Solution(path, bound)
