"""A* over (board, pose) nodes, with a bucket queue and the simulator's transition function."""

from typing import NamedTuple

import numpy as np

from fairgrid.worlds.base import SUCCESS
from fairgrid.worlds.compiled import compile_inline
from fairgrid.worlds.grid import rules
from fairgrid.worlds.grid.babyai_search.boards import (
    FULL,
    PRUNED,
    START,
    BoardTable,
    estimate_cost_to_go,
    load_board,
    reset_boards,
    reset_cell,
    store_board,
)
from fairgrid.worlds.grid.babyai_search.doors import DoorCosts
from fairgrid.worlds.grid.babyai_search.relaxation import UNREACHABLE, RelaxedDistances
from fairgrid.worlds.grid.babyai_search.roles import SearchProblem, is_portable
from fairgrid.worlds.grid.cells import DOOR, EMPTY, KIND
from fairgrid.worlds.grid.explore import HASH_MULTIPLIER
from fairgrid.worlds.grid.missions.rules import (
    CLAUSES,
    FINISHED,
    MARKS,
    OPEN,
    get_front_index,
    step_board,
    to_signed,
)
from fairgrid.worlds.grid.rules import BOARD_CHANGED, DROP, FORWARD, HELD, TOGGLE, WON, X, Y, get_pose

SOLVED, EXHAUSTED, STOPPED = range(3)
# The columns of `NodeTable.rows`. _STEPS is -1 in a node that a shorter path has superseded.
_BOARD, _POSE, _STEPS, _NEXT, _PARENT_EDGE = range(5)
_COUNT, _SLOTS, _BUCKETS = range(3)


class NodeTable(NamedTuple):
    """The nodes of one search, with their hash table and priority queue."""

    rows: np.ndarray  # int32 [nodes, 5]; _PARENT_EDGE is parent * 8 + action
    table: np.ndarray  # int32: a hash table of node indexes plus one, of which _SLOTS are in use
    buckets: np.ndarray  # int32 [UNREACHABLE]: per f-value below _BUCKETS, the top of a _NEXT stack
    counters: np.ndarray


def allocate_nodes(capacity: int) -> NodeTable:
    """Allocate a table for `capacity` nodes, a power of two. Pages are touched only on use."""
    rows, table = np.empty((capacity, 5), np.int32), np.empty(2 * capacity, np.int32)
    return NodeTable(rows, table, np.empty(UNREACHABLE, np.int32), np.zeros(3, np.int64))


@compile_inline
def get_node_count(nodes: NodeTable) -> int:
    """Return the number of stored nodes."""
    return nodes.counters[_COUNT]


@compile_inline
def extract_path(nodes: NodeTable, node: int, path: np.ndarray) -> None:
    """Write the action indexes from the root to `node` into `path`, which must have that exact length."""
    for step in range(len(path) - 1, -1, -1):
        edge = nodes.rows[node, _PARENT_EDGE]
        node, path[step] = edge >> 3, edge & 7


@compile_inline
def _find_slot(nodes: NodeTable, board: int, pose: int) -> int:
    """Return the hash slot of a node, or a free one. A cell's four poses are adjacent, for locality."""
    slot_mask = nodes.counters[_SLOTS] - 1
    slot = (((board << 16 | pose >> 2) * HASH_MULTIPLIER >> 32) << 2 | pose & 3) & slot_mask
    while nodes.table[slot]:
        row = nodes.rows[nodes.table[slot] - 1]
        if row[_BOARD] == board and row[_POSE] == pose:
            break
        slot = slot + 1 & slot_mask
    return slot


@compile_inline
def _rehash(nodes: NodeTable, slots: int) -> None:
    nodes.counters[_SLOTS] = slots
    for slot in range(slots):
        nodes.table[slot] = 0
    for node in range(nodes.counters[_COUNT]):
        nodes.table[_find_slot(nodes, nodes.rows[node, _BOARD], nodes.rows[node, _POSE])] = node + 1


@compile_inline
def _push_node(nodes: NodeTable, board: int, pose: int, steps: int, estimate: int, parent_edge: int) -> None:
    slot, node = _find_slot(nodes, board, pose), nodes.counters[_COUNT]
    if nodes.table[slot]:
        existing = nodes.rows[nodes.table[slot] - 1]
        if existing[_STEPS] <= steps:
            return
        existing[_STEPS] = -1
    while nodes.counters[_BUCKETS] <= estimate:  # clearing all buckets takes longer than a typical search
        nodes.buckets[nodes.counters[_BUCKETS]] = -1
        nodes.counters[_BUCKETS] += 1
    row = nodes.rows[node]
    row[_BOARD], row[_POSE], row[_STEPS] = board, pose, steps
    row[_NEXT], row[_PARENT_EDGE] = nodes.buckets[estimate], parent_edge
    nodes.buckets[estimate] = node
    nodes.table[slot] = nodes.counters[_COUNT] = node + 1
    if 2 * (node + 1) > nodes.counters[_SLOTS]:
        _rehash(nodes, 2 * nodes.counters[_SLOTS])


@compile_inline
def _is_useless_close(boards: BoardTable, front: int) -> bool:
    """Return whether a toggle would close a door that no unfinished clause requires opening."""
    required = boards.mission[MARKS + front] & boards.mission[OPEN] & ~boards.mission[FINISHED]
    return boards.board[len(boards.solid) + front] & KIND == DOOR and not required


@compile_inline
def run_astar(
    problem: SearchProblem,
    relaxed: RelaxedDistances,
    doors: DoorCosts,
    boards: BoardTable,
    nodes: NodeTable,
    actions: np.ndarray,
    heuristic_weight: int,
    max_nodes: int,
) -> tuple[int, int, int]:
    """Search for a shortest win. With greedy `relaxed` distances, stop when one more clause is finished.

    Args:
        problem: The start state.
        relaxed: The heuristic for all actions except opening doors.
        doors: The heuristic for opening doors.
        boards: Memory for the distinct boards.
        nodes: Memory for the nodes.
        actions: Native action ids.
        heuristic_weight: The weight of the heuristic; only 1 proves optimality.
        max_nodes: The node limit.

    Returns:
        SOLVED, EXHAUSTED or STOPPED; a lower bound on the length of a win; and the winning node.
    """
    head, height, block = boards.head, problem.height, len(problem.board) - len(problem.mission)
    reset_boards(problem, relaxed, doors, boards)
    nodes.counters[_COUNT] = nodes.counters[_BUCKETS] = 0
    _rehash(nodes, 64)
    _push_node(nodes, 0, get_pose(problem.head, height), 0, 0, 0)
    loaded = 0
    for min_cost in range(UNREACHABLE):
        if min_cost == nodes.counters[_BUCKETS]:
            break
        while nodes.buckets[min_cost] >= 0:
            node = nodes.buckets[min_cost]
            row = nodes.rows[node]
            board_index, pose, steps = to_signed(row[_BOARD]), row[_POSE], row[_STEPS]
            nodes.buckets[min_cost] = row[_NEXT]
            if steps < 0:
                continue
            finished = boards.words[boards.metadata[board_index, START]] >> 8 * FINISHED & 0xFF
            has_progressed = finished != problem.mission[FINISHED]
            if finished == problem.mission[CLAUSES] or (relaxed.greedy and has_progressed):
                return SOLVED, steps, node
            if nodes.counters[_COUNT] + len(actions) > max_nodes:
                return STOPPED, min_cost, 0
            if loaded != board_index:
                load_board(problem, boards, board_index)
                loaded = board_index
            x, y = divmod(pose >> 2, height)
            for column in range(len(actions)):
                head[X], head[Y], head[rules.DIRECTION] = x, y, pose & 3
                action, front = actions[column], get_front_index(head, height)
                if action == TOGGLE and node and _is_useless_close(boards, front):
                    continue
                result = step_board(head, boards.board, problem.width, height, block, action)
                next_board, next_pose = board_index, get_pose(head, height)
                moved = next_pose >> 2 != pose >> 2
                if result & BOARD_CHANGED or (moved and boards.metadata[board_index, PRUNED] < 0):
                    lost = result & WON and not result & SUCCESS
                    next_board = (
                        board_index if lost else store_board(problem, relaxed, doors, boards, front, moved)
                    )
                    if next_board == FULL:
                        return STOPPED, min_cost, 0
                    if not result & BOARD_CHANGED:
                        boards.metadata[board_index, PRUNED] = next_board
                    reset_cell(problem, boards, front)
                    load_board(problem, boards, board_index)
                    if lost:
                        continue
                elif moved:
                    next_board = boards.metadata[board_index, PRUNED]
                elif next_pose == pose:
                    continue
                cost_to_go = estimate_cost_to_go(problem, relaxed, boards, next_board, next_pose)
                estimate = max(min_cost, steps + 1 + heuristic_weight * cost_to_go)
                if estimate < UNREACHABLE:
                    _push_node(nodes, next_board, next_pose, steps + 1, estimate, node * 8 + column)
    return EXHAUSTED, UNREACHABLE, 0


@compile_inline
def replay_path(
    problem: SearchProblem,
    head: np.ndarray,
    board: np.ndarray,
    actions: np.ndarray,
    path: np.ndarray,
    solid: np.ndarray,
) -> int:
    """Apply `actions[path]` in place, add the cells that block it to `solid`, and return their count."""
    width, height = problem.width, problem.height
    cells, marked_count = board[width * height :], 0
    for column in path:
        action, front = actions[column], get_front_index(head, height)
        needs_empty_cell = action == FORWARD or (action == DROP and head[HELD] != 0)
        if needs_empty_cell and is_portable(cells[front]) and not solid[front]:
            # Remove the blocking object, so that one replay finds all of them.
            cells[front], solid[front], marked_count = EMPTY, True, marked_count + 1
        if step_board(head, board, width, height, len(board) - len(problem.mission), action) & WON:
            break
    return marked_count
