"""Shortest wins and full state graphs by breadth-first search, with node and memory limits."""

import functools
from collections.abc import Sequence

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.worlds.base import SUCCESS, State
from fairgrid.worlds.grid import explore, lower_bound, packing, rules
from fairgrid.worlds.grid.cells import BALL, BOX, KEY
from fairgrid.worlds.grid.packing import get_outcome, get_size, pack_state, resize_board, unpack_state
from fairgrid.worlds.solver import Graph

MAX_NODES = 2**22
MAX_BOARD_BYTES = 2**28
_MAX_UNPRUNED_NODES = 2**11  # above this count, pruning by the lower bound is faster


class _BreadthFirstSearch:
    """A search from one or more start states, which restarts in a larger arena on overflow."""

    def __init__(self, states: Sequence[State], actions: Sequence[int], column_count: int) -> None:
        self.width, self.height = map(max, zip(*map(get_size, states), strict=True))
        self.size = self.width, self.height
        self.mission_offset = packing.get_mission_offset(states[0]["schema"], *self.size)
        self._board_size = packing.get_packed_size(states[0]["schema"], *self.size)
        self.starts = [
            (head, resize_board(board, get_size(state), self.size), get_outcome(state) & rules.WON)
            for state, (head, board) in zip(states, map(pack_state, states), strict=True)
        ]
        self._actions, self._column_count = np.array(actions), column_count
        self._board_capacity = 16 << len(states).bit_length()
        pose_count = 4 * self.width * self.height * len(states)
        self._node_capacity = max(32 * self._board_capacity, 1 << pose_count.bit_length())

    def run(self, distances: lower_bound.DistanceCache | None, limit: int, max_nodes: int) -> tuple[int, int]:
        size = self._board_size
        while True:
            capacities = min(self._node_capacity, max_nodes), self._board_capacity
            self.arena = arena = explore.allocate_arena(*capacities, size, self._column_count)
            self.roots = [
                explore.add_root(arena, head, board, self.width, self.height, outcome)
                for head, board, outcome in self.starts
            ]
            status, value = explore.run_bfs(
                arena, distances, *self.size, self.mission_offset, self._actions, limit
            )
            if status == explore.TOO_MANY_NODES and self._node_capacity < max_nodes:
                self._node_capacity = min(4 * self._node_capacity, max_nodes)
            elif status == explore.TOO_MANY_BOARDS and 2 * self._board_capacity * size <= MAX_BOARD_BYTES:
                self._board_capacity *= 8 if 8 * self._board_capacity * size <= MAX_BOARD_BYTES else 2
            else:
                return status, value


def _make_limit_error() -> LimitError:
    return LimitError(
        f"the search passed its limit of {MAX_NODES:,} states or {MAX_BOARD_BYTES >> 20} MiB of distinct "
        "boards; use a smaller board or fewer objects that can be moved"
    )


def _run_iterative_deepening(search: _BreadthFirstSearch) -> tuple[int, int]:
    """Repeat the pruned search with an increasing length limit. It finds the same path as plain BFS."""
    head, board, _ = search.starts[0]
    distances = lower_bound.allocate_distance_cache(search.width * search.height)
    status, limit = explore.EXHAUSTED, 0
    if lower_bound.is_win_reachable(head, board, search.width, search.height, distances.scratch):
        while status == explore.EXHAUSTED and limit < lower_bound.UNREACHABLE:
            status, limit = search.run(distances, limit, MAX_NODES)
    return status, limit


def find_shortest_win(state: State, actions: Sequence[int]) -> list[int] | None:
    """Return a shortest win as indexes into `actions` (native ids), or None. May raise LimitError."""
    if outcome := get_outcome(state) & rules.WON:
        return [] if outcome & SUCCESS else None
    search = _BreadthFirstSearch([state], actions, column_count=1)
    # The bound assumes fixed walls, doors and goals, so no box may contain one.
    # It does not model missions either.
    can_prune = all(item["object"][0] in (KEY, BALL, BOX) for item in state.get("contents", ()))
    can_prune &= search.mission_offset is None
    status, node = search.run(None, lower_bound.UNREACHABLE, _MAX_UNPRUNED_NODES if can_prune else MAX_NODES)
    if status > explore.SOLVED and can_prune:
        status, node = _run_iterative_deepening(search)
    if status > explore.SOLVED:
        raise _make_limit_error()
    if status == explore.EXHAUSTED:
        return None
    path = []
    while node:
        node, action = divmod(search.arena.links.item(node, 0), 8)
        path.append(action)
    return path[::-1]


def _get_node_state(
    nodes: np.ndarray, boards: np.ndarray, size: tuple[int, int], node: int, step_count: int, start: State
) -> State:
    """Return the state of `node` in a finished search on boards of `size`."""
    width, height = size
    board_index, pose = divmod(nodes.item(node), 4 * width * height)
    board, constants = boards[board_index], (start["max_steps"], start.get("see_through_walls", False))
    head = np.array([*divmod(pose >> 2, height), pose & 3, *board[-8:-6].tolist(), step_count, *constants])
    return unpack_state(head, resize_board(board[:-8], size, get_size(start)), start)


def build_state_graph(
    states: Sequence[State], actions: Sequence[int], node_limit: int | None, min_nodes: int = 1
) -> Graph:
    """Return the graph reachable from `states`. Raises LimitError at about `node_limit` nodes."""
    # `min_nodes`, a lower bound on the node count, only makes that error immediate.
    max_nodes = min(MAX_NODES, 1 << max(node_limit, len(states)).bit_length()) if node_limit else MAX_NODES
    search = _BreadthFirstSearch(states, actions, column_count=len(actions) + 1)
    if min_nodes > max_nodes or search.run(None, lower_bound.UNREACHABLE, max_nodes)[0] != explore.EXHAUSTED:
        raise _make_limit_error()
    arena = search.arena
    node_count, board_count = arena.counts
    return Graph(
        roots=np.array(search.roots, np.int32),
        successor=arena.links[:node_count],
        reward=np.broadcast_to(0.0, (node_count, len(actions) + 1)),
        outcome=arena.outcomes[:node_count],
        get_state=functools.partial(
            _get_node_state, arena.nodes[:node_count], arena.boards[:board_count], search.size
        ),
    )
