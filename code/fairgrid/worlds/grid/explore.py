"""Breadth-first search over the exact transition function.

Most actions only turn or move the agent, so each distinct board (with the held object) is stored once,
and a node is the integer `board_index * pose_count + pose`.
"""

from typing import NamedTuple

import numpy as np

from fairgrid.worlds.base import SUCCESS
from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.grid import lower_bound, rules
from fairgrid.worlds.grid.cells import DOOR, KIND
from fairgrid.worlds.grid.missions.rules import step_board
from fairgrid.worlds.grid.rules import HEAD_SIZE, HELD, HELD_HIDDEN, STEP_X, STEP_Y, WON, X, Y, get_pose
from fairgrid.worlds.raw_bytes import copy_bytes, load_word, store_word

EXHAUSTED, SOLVED, TOO_MANY_NODES, TOO_MANY_BOARDS = range(4)
_NODE_COUNT, _BOARD_COUNT = range(2)
HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class Arena(NamedTuple):
    """The preallocated memory of one search. Hash tables hold an index plus one, and 0 in a free slot."""

    counts: np.ndarray
    nodes: np.ndarray
    node_table: np.ndarray
    outcomes: np.ndarray
    links: np.ndarray  # [node, action] successors for a graph; [node, 0] = parent * 8 + action for a path
    boards: np.ndarray  # each followed by one word for the held object
    board_table: np.ndarray
    subgoals: np.ndarray
    head: np.ndarray  # the working state
    board: np.ndarray


def allocate_arena(node_capacity: int, board_capacity: int, board_size: int, column_count: int) -> Arena:
    """Allocate an arena. `node_capacity` and `board_capacity` must be powers of two."""
    return Arena(
        np.zeros(2, np.int64),
        np.empty(node_capacity, np.int64),
        np.zeros(2 * node_capacity, np.int32),
        np.empty(node_capacity, np.uint8),
        np.empty((node_capacity, column_count), np.int32),
        np.empty((board_capacity, board_size + 8), np.uint8),
        np.zeros(2 * board_capacity, np.int32),
        np.empty((board_capacity, lower_bound.SUBGOAL_FIELDS), np.int32),
        np.zeros(HEAD_SIZE, np.int32),
        np.empty(board_size + 8, np.uint8),
    )


@compile_inline
def _intern_board(arena: Arena) -> int:
    """Return the index of the working board, storing it if it is new, or -1 if the arena is full."""
    board, table = arena.board, arena.board_table
    size = len(board)
    store_word(board, size - 8, arena.head[HELD] | arena.head[HELD_HIDDEN] << 8)
    digest = 0
    for offset in range(0, size, 8):
        digest = (digest ^ digest >> 29 ^ load_word(board, offset)) * HASH_MULTIPLIER
    slot = ((digest ^ digest >> 29) * HASH_MULTIPLIER >> 32) & len(table) - 1
    while table[slot]:
        stored, difference = arena.boards[table[slot] - 1], 0
        for offset in range(0, size, 8):
            difference |= load_word(stored, offset) ^ load_word(board, offset)
        if not difference:
            return table[slot] - 1
        slot = slot + 1 & len(table) - 1
    index = arena.counts[_BOARD_COUNT]
    if index == len(arena.boards):
        return -1
    copy_bytes(arena.boards, index * size, board, 0, size)
    table[slot] = arena.counts[_BOARD_COUNT] = index + 1
    return index


@compile_inline
def _intern_node(arena: Arena, node: int, outcome: int) -> int:
    """Return the index of `node`, storing it if it is new, or -1 if the arena is full."""
    table = arena.node_table
    # The four poses of a cell hash to adjacent slots, for cache locality in a large table.
    slot = ((node >> 2) * HASH_MULTIPLIER >> 32 << 2 | node & 3) & len(table) - 1
    while table[slot]:
        if arena.nodes[table[slot] - 1] == node:
            return table[slot] - 1
        slot = slot + 1 & len(table) - 1
    index = arena.counts[_NODE_COUNT]
    if index == len(arena.nodes):
        return -1
    arena.nodes[index], arena.outcomes[index] = node, outcome
    table[slot] = arena.counts[_NODE_COUNT] = index + 1
    return index


@compile_kernel
def add_root(arena: Arena, head: np.ndarray, board: np.ndarray, width: int, height: int, outcome: int) -> int:
    """Store a start state and return its node index. The arena must have capacity for it."""
    copy_bytes(arena.head, 0, head, 0, 4 * HEAD_SIZE)
    copy_bytes(arena.board, 0, board, 0, len(board))
    return _intern_node(arena, _intern_board(arena) * 4 * width * height + get_pose(head, height), outcome)


@compile_kernel
def run_bfs(
    arena: Arena,
    distances: lower_bound.DistanceCache | None,
    width: int,
    height: int,
    mission_offset: int | None,
    actions: np.ndarray,
    limit: int,
) -> tuple[int, int]:
    """Expand the roots: to the full graph if `arena.links` has a column per action, else to the first win.

    Args:
        arena: The search memory, with the roots added.
        distances: The cache for the lower bound. None disables pruning and compiles the bound out.
        width: The board's width.
        height: The board's height.
        mission_offset: The byte offset of the mission in a board, or None. Missions are never pruned.
        actions: Native action ids.
        limit: Nodes that cannot win within this many actions are pruned. UNREACHABLE disables pruning, and
            is required with a mission.

    Returns:
        (SOLVED, the winning node), (EXHAUSTED, the next limit to try), (TOO_MANY_NODES, 0) or
        (TOO_MANY_BOARDS, 0).
    """
    head, board, links = arena.head, arena.board, arena.links
    size, pose_count = len(board), 4 * width * height
    full_graph, bounded = links.shape[1] > 1, limit < lower_bound.UNREACHABLE
    if distances is not None and bounded:
        lower_bound.list_subgoals(distances, head, board, width, height, arena.subgoals[0])
    loaded, next_limit = -1, lower_bound.UNREACHABLE
    parent, depth, layer_end = -1, 0, 0
    while parent + 1 < arena.counts[_NODE_COUNT]:
        parent += 1
        if parent == layer_end:
            depth, layer_end = depth + 1, arena.counts[_NODE_COUNT]
        if full_graph:
            for column in range(links.shape[1]):
                links[parent, column] = parent
        if arena.outcomes[parent]:
            continue
        board_index, pose = divmod(arena.nodes[parent], pose_count)
        x, y = divmod(pose >> 2, height)
        for column in range(len(actions)):
            if loaded != board_index:
                copy_bytes(board, 0, arena.boards, board_index * size, size)
                head[HELD], head[HELD_HIDDEN], loaded = board[size - 8], board[size - 7], board_index
            if actions[column] == rules.TOGGLE and not full_graph and mission_offset is None:
                front = (width + x + STEP_X[pose & 3]) * height + y + STEP_Y[pose & 3]
                if board[front] & KIND == DOOR:
                    continue  # no shortest win closes a door
            head[X], head[Y], head[rules.DIRECTION] = x, y, pose & 3
            result = step_board(head, board, width, height, mission_offset, actions[column])
            if result & rules.BOARD_CHANGED:
                previous_count = arena.counts[_BOARD_COUNT]
                loaded = _intern_board(arena)
                if loaded < 0:
                    return TOO_MANY_BOARDS, 0
                if distances is not None and bounded and loaded == previous_count:
                    lower_bound.list_subgoals(distances, head, board, width, height, arena.subgoals[loaded])
            elif get_pose(head, height) == pose:
                continue
            if distances is not None and bounded and not result & WON:
                length = depth + lower_bound.compute_lower_bound(
                    distances, arena.subgoals[loaded], get_pose(head, height)
                )
                if length > limit:
                    next_limit = min(next_limit, length)
                    continue
            previous_count = arena.counts[_NODE_COUNT]
            child = _intern_node(arena, loaded * pose_count + get_pose(head, height), result & WON)
            if child < 0:
                return TOO_MANY_NODES, 0
            if full_graph:
                links[parent, column] = child
            elif child == previous_count:
                links[child, 0] = parent * 8 + column
                if result & SUCCESS:
                    return SOLVED, child
    return EXHAUSTED, next_limit
