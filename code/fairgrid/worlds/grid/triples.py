"""Reads a state's grid through its MessagePack encoding.

MessagePack traverses nested lists much faster than Python, and encodes a valid grid in one fixed layout:
a header before the grid and before each column, and four bytes per cell.
"""

import msgspec
import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.compiled import compile_inline
from fairgrid.worlds.grid import cells

_FIXARRAY, _ARRAY_16 = 0x90, 0xDC  # headers: 0x90 + length, or 0xDC and a two-byte length
_CODE_TABLE = np.zeros((cells.LAVA + 1, len(cells.COLOUR_NAMES), len(cells.DOOR_STATES)), np.uint8)
_CODE_TABLE[tuple(np.array(list(cells.CODES)).T)] = list(cells.CODES.values())

encode_grid = msgspec.msgpack.encode


def get_triples(state: State) -> np.ndarray:
    """Return the grid of a validated state as a read-only uint8 array of shape [width, height, 3]."""
    width, height = state["width"], state["height"]
    grid_header, column_header = (1 if side < 16 else 3 for side in (width, height))
    strides = column_header + 4 * height, 4, 1
    offset = grid_header + column_header + 1
    return np.ndarray((width, height, 3), np.uint8, encode_grid(state["grid"]), offset, strides)


def get_object_ids(state: State) -> bytes:
    """Return the object id of each cell, in column-major order."""
    return get_triples(state)[..., 0].tobytes()


@compile_inline
def _skip_header(encoded: bytes, offset: int, length: int) -> int:
    """Return the offset after the header of a `length`-item list at `offset`, else `len(encoded)`."""
    if offset + 3 < len(encoded):
        if length < 16 and encoded[offset] == _FIXARRAY + length:
            return offset + 1
        if encoded[offset] == _ARRAY_16 and encoded[offset + 1] == 0 and encoded[offset + 2] == length:
            return offset + 3
    return len(encoded)


@compile_inline
def read_codes(encoded: bytes, width: int, height: int, by_column: np.ndarray, by_row: np.ndarray) -> bool:
    """Fill both planes with cell codes. Return False if the grid has another size or an invalid triple."""
    offset = _skip_header(encoded, 0, width)
    for x in range(width):
        offset = _skip_header(encoded, offset, height)
        if offset + 4 * height > len(encoded):
            return False
        for y in range(height):
            object_id, colour, state = encoded[offset + 1], encoded[offset + 2], encoded[offset + 3]
            valid = encoded[offset] == _FIXARRAY + 3 and object_id <= cells.LAVA and colour < 6 and state < 3
            code = _CODE_TABLE[object_id, colour, state] if valid else 0
            if not code:
                return False
            by_column[x * height + y] = by_row[y * width + x] = code
            offset += 4
    return True
