"""Symbolic observations: MiniGrid's egocentric view with occlusion, and the full grid.

A view is indexed `[across][ahead]`, with the agent in the middle of the last `ahead` line. Visibility is
propagated away from the agent one line at a time, on bit masks with one bit per `across` index.
"""

import functools

import numpy as np

from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.grid import rules
from fairgrid.worlds.grid.cells import AGENT, DOOR, EMPTY, GREY_WALL, KIND, LAVA, OPAQUE
from fairgrid.worlds.grid.rules import DIRECTION, HELD, SEES_THROUGH, STEP_X, STEP_Y, X, Y, get_pose
from fairgrid.worlds.raw_bytes import load_word, reverse_bytes, store_word

DEFAULT_VIEW_SIZE = 7
BLOCK_SIZE = 64  # the maximum envs per `write_views` call, so that their scratch fits in the L1 cache
_LOW_BITS = 0x01010101010101
_WALLS = GREY_WALL * _LOW_BITS
# The 7 x 7 scratch has rows of one word per env: seven lanes, then these three. The codes follow.
_ROW = 8 * BLOCK_SIZE
_INSIDE, _BACKWARDS, _SEES_THROUGH, _CODES = range(7 * _ROW, 11 * _ROW, _ROW)


@compile_inline
def _propagate_visibility(seen: int, clear: int, size: int) -> int:
    """Return the visible mask of the next line: cells at or beside a visible clear cell of this line."""
    left = right = seen & clear
    left_run = right_run = clear  # the cells that end a clear run as long as `reach`
    reach = 1
    while reach < size:
        left |= left << reach & left_run
        right |= right >> reach & right_run
        left_run &= left_run << reach
        right_run &= right_run >> reach
        reach *= 2
    reached = left | right
    return (reached | reached << 1 | reached >> 1) & (1 << size) - 1


@compile_inline
def _write_codes_generic(
    head: np.ndarray, board: np.ndarray, width: int, height: int, size: int, codes: np.ndarray, offset: int
) -> None:
    ahead_x, ahead_y = STEP_X[head[DIRECTION]], STEP_Y[head[DIRECTION]]
    seen = 1 << size // 2
    for distance in range(size):
        line = offset + size - 1 - distance
        clear = 0
        for across in range(size):
            x = head[X] + ahead_x * distance - ahead_y * (across - size // 2)
            y = head[Y] + ahead_y * distance + ahead_x * (across - size // 2)
            inside = np.uint64(x) < np.uint64(width) and np.uint64(y) < np.uint64(height)
            code = board[np.uint64((width + x) * height + y)] if inside else GREY_WALL
            codes[np.uint64(line + across * size)] = code
            clear |= (code < OPAQUE) << across
        if not head[SEES_THROUGH]:
            next_seen = _propagate_visibility(seen, clear, size) if seen else 0
            for across in range(size):
                codes[np.uint64(line + across * size)] *= (seen | next_seen) >> across & 1
            seen = next_seen


@functools.lru_cache(8)
def compute_lane_offsets(width: int, height: int) -> np.ndarray:
    """Precompute where each pose's 7 x 7 view lies in a packed board.

    Args:
        width: The board's width.
        height: The board's height.

    Returns:
        Eight integers per pose: the byte offsets of the seven lanes, then a mask of a lane's in-bounds bytes.
        A lane that is entirely out of bounds points at the board's padding word of walls.
    """
    x, y, direction = (axis[..., None] for axis in np.indices((width, height, 4)))
    vertical = direction % 2 == 1
    along, length = np.where(vertical, y, x), np.where(vertical, height, width)
    lanes = np.where(vertical, x, y) + np.where(np.isin(direction, (0, 3)), 1, -1) * np.arange(-3, 4)
    first = np.where(direction < 2, along, along - 6)
    starts = np.where(vertical, 1, 2) * width * height + lanes * length + first
    on_board = (lanes >= 0) & (lanes < width + height - length)
    mask = (1 << 8 * np.minimum(length - first, 7)) - (1 << 8 * np.maximum(-first, 0))
    offsets = np.where(on_board, starts, rules.get_board_size(width, height) - 8)
    return np.concatenate([offsets, mask], axis=-1).ravel()


@compile_inline
def _write_codes_7x7(
    heads: np.ndarray, boards: np.ndarray, height: int, lane_offsets: np.ndarray, scratch: np.ndarray
) -> None:
    """Write 7 x 7 views, holding each `across` index (a lane) in the seven low bytes of one word."""
    # The first and last loops only move words, so that the middle loop has no branch or table lookup
    # and the compiler can vectorise it across envs.
    for slot in range(len(heads)):
        head, offset = heads[slot], 8 * slot
        row = 64 * get_pose(head, height)
        for across in range(7):
            lane = load_word(boards[slot], load_word(lane_offsets, row + 8 * across))
            store_word(scratch, across * _ROW + offset, lane)
        store_word(scratch, _INSIDE + offset, load_word(lane_offsets, row + 56))
        store_word(scratch, _BACKWARDS + offset, head[DIRECTION] < 2)  # east and south reverse the byte order
        store_word(scratch, _SEES_THROUGH + offset, -head[SEES_THROUGH])

    for slot in range(min(len(heads), BLOCK_SIZE)):
        offset = 8 * slot
        inside, backwards = load_word(scratch, _INSIDE + offset), load_word(scratch, _BACKWARDS + offset)
        clear = 0  # byte `ahead`, bit `across`; `visible` is laid out the same way
        for across in range(7):
            lane = load_word(scratch, across * _ROW + offset) & inside | _WALLS & ~inside
            lane = reverse_bytes(lane << 8) if backwards else lane
            clear |= (~lane >> 7 & _LOW_BITS) << across
            store_word(scratch, across * _ROW + offset, lane)
        seen, visible = 1 << 3, load_word(scratch, _SEES_THROUGH + offset)
        for ahead in range(6, -1, -1):
            next_seen = _propagate_visibility(seen, clear >> 8 * ahead & 0x7F, DEFAULT_VIEW_SIZE)
            visible |= (seen | next_seen) << 8 * ahead
            seen = next_seen
        for across in range(7):
            byte_mask = (visible >> across & _LOW_BITS) * 0xFF
            lane = load_word(scratch, across * _ROW + offset)
            store_word(scratch, across * _ROW + offset, lane & byte_mask)

    for slot in range(len(heads)):
        for across in range(7):
            store_word(scratch, _CODES + 49 * slot + 7 * across, load_word(scratch, across * _ROW + 8 * slot))


def get_scratch_size(size: int) -> int:
    """Return the scratch bytes that `write_views` needs for views of side `size`."""
    return _CODES + BLOCK_SIZE * size * size + 8


@compile_inline
def write_views(
    heads: np.ndarray,
    boards: np.ndarray,
    width: int,
    height: int,
    size: int | None,
    lane_offsets: np.ndarray,
    scratch: np.ndarray,
    views: np.ndarray,
) -> None:
    """Write the views of at most BLOCK_SIZE envs. A `size` of None selects the fast 7 x 7 code."""
    codes = scratch[_CODES:]
    if size is None:
        _write_codes_7x7(heads, boards, height, lane_offsets, scratch)
        _finish_views(heads, DEFAULT_VIEW_SIZE, codes, views)
    else:
        for slot in range(len(heads)):
            _write_codes_generic(heads[slot], boards[slot], width, height, size, codes, slot * size * size)
        _finish_views(heads, size, codes, views)


@compile_inline
def _finish_views(heads: np.ndarray, size: int, codes: np.ndarray, views: np.ndarray) -> None:
    """Put the held object in each agent's cell, and decode `codes` into `views`."""
    for slot in range(len(heads)):
        codes[np.uint64((slot * size + size // 2 + 1) * size - 1)] = max(heads[slot, HELD], EMPTY)
    decode_cells(codes, len(heads) * size * size, views)


@compile_kernel
def _write_single_view(
    heads: np.ndarray,
    board: np.ndarray,
    width: int,
    height: int,
    size: int,
    codes: np.ndarray,
    view: np.ndarray,
) -> None:
    _write_codes_generic(heads[0], board, width, height, size, codes, 0)
    _finish_views(heads, size, codes, view)


def compute_view(head: np.ndarray, board: np.ndarray, width: int, height: int, size: int) -> np.ndarray:
    """Return the egocentric view of one packed state, without a simulator."""
    view = np.empty((size, size, 3), np.uint8)
    _write_single_view(head[None], board, width, height, size, np.empty(size * size, np.uint8), view.ravel())
    return view


@compile_inline
def decode_cells(codes: np.ndarray, count: int, triples: np.ndarray) -> None:
    """Convert `count` cell codes to MiniGrid's triples, in a loop that the compiler can vectorise."""
    for index in range(count):
        code = codes[index]
        kind = np.uint8(code & KIND)
        triples[3 * index] = np.uint8(DOOR) if kind > LAVA else kind
        triples[3 * index + 1] = code >> 4 & 7
        triples[3 * index + 2] = np.uint8(kind - LAVA) if kind > LAVA else np.uint8(0)


@compile_inline
def write_full_grid(
    head: np.ndarray, board: np.ndarray, width: int, height: int, triples: np.ndarray
) -> None:
    """Write the full grid with the agent to `triples`, as MiniGrid's FullyObsWrapper does."""
    decode_cells(board[width * height :], width * height, triples)
    offset = 3 * (head[X] * height + head[Y])
    triples[offset], triples[offset + 1], triples[offset + 2] = AGENT, 0, head[DIRECTION]
