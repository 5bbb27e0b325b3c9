"""Flood fill of the cells that the agent could reach if no portable object blocked it."""

import numpy as np

from fairgrid.worlds.compiled import compile_inline
from fairgrid.worlds.grid.cells import ENDS_EPISODE, KEY, KIND, LOCKED_DOOR, WALL
from fairgrid.worlds.grid.rules import STEP_X, STEP_Y

UNREACHED, FACED, ENTERED = range(3)
OPEN_EDGE = 1 << 8


@compile_inline
def get_key_colour_bit(code: int) -> int:
    """Return `1 << colour` if `code` is a key, else 0."""
    return 1 << (code >> 4 & 7) if code & KIND == KEY else 0


@compile_inline
def fill_reachable(
    board: np.ndarray, width: int, height: int, start: int, keys: int, scratch: np.ndarray
) -> int:
    """Mark each cell UNREACHED, FACED or ENTERED in `scratch[0]`.

    Args:
        board: A packed board.
        width: The board's width.
        height: The board's height.
        start: The index of the agent's cell.
        keys: A bit mask of the colours whose locked doors are passable.
        scratch: An int32 array of shape [2, cells].

    Returns:
        The colour bits of the reachable keys, including boxed ones, plus OPEN_EDGE if the agent could face
        off the board.
    """
    marks, queue = scratch[0], scratch[1]
    area = width * height
    for cell in range(area):
        marks[cell] = UNREACHED
    marks[start], queue[0] = ENTERED, start
    read_index, write_index, flags = 0, 1, 0
    while read_index < write_index:
        cell = queue[read_index]
        read_index += 1
        code = board[area + cell]
        kind = code & KIND
        locked = kind == LOCKED_DOOR and not keys >> (code >> 4 & 7) & 1
        if locked or (ENDS_EPISODE | 1 << WALL) >> kind & 1:
            marks[cell] = FACED
            continue
        flags |= get_key_colour_bit(code) | get_key_colour_bit(board[cell])
        x, y = cell // height, cell % height
        if x == 0 or y == 0 or x == width - 1 or y == height - 1:
            flags |= OPEN_EDGE
            continue
        for direction in range(4):
            neighbour = cell + STEP_X[direction] * height + STEP_Y[direction]
            if marks[neighbour] == UNREACHED:
                marks[neighbour], queue[write_index] = ENTERED, neighbour
                write_index += 1
    return flags
