"""The size of a BabyAI state's graph, without building it: an estimate and a lower bound."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.grid.cells import CLOSED_DOOR, DOOR, EMPTY, KIND, PORTABLE
from fairgrid.worlds.grid.missions import rules
from fairgrid.worlds.grid.packing import get_size, pack_state
from fairgrid.worlds.grid.rules import DONE, get_board_size

_TREE_KINDS = PORTABLE | 1 << EMPTY | 1 << DOOR | 1 << CLOSED_DOOR


def _split_board(state: State) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the hidden plane, the cell plane, the marks and the mission header of `state`."""
    board, area = pack_state(state).board.astype(np.int64), math.prod(get_size(state))
    mission = board[get_board_size(*get_size(state)) :]
    return board[:area], board[area : 2 * area], mission[rules.MARKS :][:area], mission[: rules.MARKS]


def estimate_node_count(state: State) -> int:
    """Count the poses times the placements of up to four objects that can be moved without winning."""
    (_, cells, marks, _), clauses = _split_board(state), state["clauses"]
    is_movable = PORTABLE >> (cells & KIND) & 1 > 0
    if len(clauses) == 1 and clauses[0]["verb"] in ("goto", "pickup"):
        is_movable &= marks == 0
    object_count = int(is_movable.sum()) + (state["carrying"] is not None)
    return 4 * math.perm(int((cells == EMPTY).sum()) + object_count, 1 + min(object_count, 4))


def compute_min_node_count(state: State, actions: Sequence[int]) -> int:
    """Return a lower bound on the number of states that `actions` (native ids) can reach from `state`."""
    # Take a breadth-first tree of unmarked cells from the agent, whose inner nodes are walkable and face no
    # goto target. The agent can take any pose on them, and can arrange the objects on the leaves in any way
    # if one leaf is empty. None of these actions can finish a clause, or fail one that is not strict.
    hidden, cells, marks, header = (array.tolist() for array in _split_board(state))
    (x, y), height = state["agent_pos"], state["height"]
    offsets, goto_mask = (-1, 1, -height, height), header[rules.GOTO] | header[rules.GOTO] << 4
    if header[rules.STRICT] or state["carrying"] or state["ending"] or not {*range(DONE)} <= {*actions}:
        return 1
    queue, inner_count, leaves = [x * height + y], 0, Counter[tuple[int, int]]()
    visited = set(queue)
    for cell in queue:
        kind, children = cells[cell] & KIND, []
        if kind in (EMPTY, DOOR, CLOSED_DOOR):
            neighbours = [cell + offset for offset in offsets]
            if not any(marks[neighbour] & goto_mask for neighbour in neighbours):
                children = [other for other in neighbours if other not in visited and not marks[other]]
                visited.update(children)
                children = [child for child in children if _TREE_KINDS >> (cells[child] & KIND) & 1]
        if children:
            queue += children
            inner_count += 1
        elif (PORTABLE | 1 << EMPTY) >> kind & 1:
            leaves[cells[cell], hidden[cell]] += 1
    arrangement_count = math.factorial(leaves.total()) // math.prod(map(math.factorial, leaves.values()))
    return max(1, 4 * inner_count * (arrangement_count if leaves[EMPTY, 0] else 1))
