"""The distinct boards of one search, each stored as a sparse list of words with its heuristic terms.

A list holds the mission's mutable word, a word for the held object, and a word for each object and each
modified door, sorted by cell. One working board is updated in place to match the requested list.

A *distractor* is an object with no remaining role. It matters only as an obstacle, but moving distractors
makes the state space explode, so those outside the `solid` cells are pruned whenever the agent moves.
Pruning can only shorten a win: the result is a lower bound, and is exact if it also wins without pruning.
"""

from typing import NamedTuple

import numpy as np

from fairgrid.worlds.compiled import compile_inline
from fairgrid.worlds.grid.babyai_search import relaxation
from fairgrid.worlds.grid.babyai_search.doors import DoorCosts
from fairgrid.worlds.grid.babyai_search.relaxation import EMPTY_HAND, RelaxedDistances, get_mode_row
from fairgrid.worlds.grid.babyai_search.roles import (
    MAX_LOCKS,
    SearchProblem,
    get_live_roles,
    get_roles,
    is_portable,
)
from fairgrid.worlds.grid.cells import DOOR, DOORS, EMPTY, KIND, LOCKED_DOOR
from fairgrid.worlds.grid.explore import HASH_MULTIPLIER
from fairgrid.worlds.grid.flood import get_key_colour_bit
from fairgrid.worlds.grid.missions.rules import (
    FINISHED,
    GOTO,
    HAS_STALE_MARKS,
    HELD_MARKS,
    MARKS,
    get_mission_board_size,
    to_signed,
)
from fairgrid.worlds.grid.rules import HEAD_SIZE, HELD, HELD_HIDDEN, get_board_size
from fairgrid.worlds.raw_bytes import copy_bytes, load_word, store_word

# The columns of `BoardTable.metadata`. PRUNED is the board without distractors, or -1 until first needed.
# In a greedy search, _DISPLACED is the cell of an object away from its initial cell, or -1, and
# _DISPLACED_ROW is the distance row for holding that object.
START, _ROW, _DOOR_COST, PRUNED, _HASH, _DISPLACED, _DISPLACED_ROW = range(7)
_COUNT, _SLOTS, _LOADED = range(3)
FULL = -1
_DISPLACEMENT_PENALTY = 8  # the greedy search's cost for leaving an object away from its initial cell
_WAS_OPENED = 1  # in a door's hidden byte, so that closing the door again does not change the door cost


class BoardTable(NamedTuple):
    """The interned boards of one search, and the working board."""

    words: np.ndarray  # int64: all lists, concatenated
    metadata: np.ndarray  # int32 [boards + 1, 7]
    table: np.ndarray  # int32: a hash table of board indexes plus one, of which _SLOTS are in use
    counters: np.ndarray
    head: np.ndarray  # the working state
    board: np.ndarray
    mission: np.ndarray  # a view of `board`
    solid: np.ndarray  # bool [cells]


def allocate_boards(width: int, height: int, capacity: int) -> BoardTable:
    """Allocate a table for `capacity` boards, a power of two. Pages are touched only on use."""
    area, board = width * height, np.zeros(get_mission_board_size(width, height), np.uint8)
    return BoardTable(
        np.empty(16 * capacity + 2 * area, np.int64),
        np.empty((capacity + 1, 7), np.int32),
        np.empty(2 * capacity, np.int32),
        np.zeros(3, np.int64),
        np.zeros(HEAD_SIZE, np.int32),
        board,
        board[get_board_size(width, height) :],
        np.zeros(area, bool),
    )


@compile_inline
def copy_state(
    head: np.ndarray, board: np.ndarray, source_head: np.ndarray, source_board: np.ndarray
) -> None:
    """Overwrite `head` and `board` with another packed state of the same size."""
    copy_bytes(head, 0, source_head, 0, 4 * HEAD_SIZE)
    copy_bytes(board, 0, source_board, 0, len(board))


@compile_inline
def _write_cell(boards: BoardTable, cell: int, code: int, hidden: int, marks: int) -> None:
    boards.board[len(boards.solid) + cell], boards.board[cell] = code, hidden
    boards.mission[MARKS + cell] = marks


@compile_inline
def reset_cell(problem: SearchProblem, boards: BoardTable, cell: int) -> None:
    """Reset `cell` of the working board to its value in a list that omits it."""
    code = problem.cells[cell]
    if is_portable(code) or code == EMPTY:
        _write_cell(boards, cell, EMPTY, 0, 0)
    else:
        _write_cell(boards, cell, code, 0, problem.mission[MARKS + cell])


@compile_inline
def load_board(problem: SearchProblem, boards: BoardTable, board_index: int) -> None:
    """Make `board_index` the working board. Changed cells outside the last list must be reset first."""
    words, metadata, loaded = boards.words, boards.metadata, boards.counters[_LOADED]
    if loaded != board_index:
        for offset in range(metadata[loaded, START] + 2, metadata[loaded + 1, START]):
            reset_cell(problem, boards, words[offset] >> 24)
    start = metadata[board_index, START]
    store_word(boards.mission, 0, words[start])
    boards.head[HELD], boards.head[HELD_HIDDEN] = words[start + 1] >> 8, words[start + 1] & 0xFF
    for offset in range(start + 2, metadata[board_index + 1, START]):
        word = words[offset]
        _write_cell(boards, word >> 24, word >> 16 & 0xFF, word >> 8 & 0xFF, word & 0xFF)
    boards.counters[_LOADED] = board_index


@compile_inline
def _get_lock_state(problem: SearchProblem, boards: BoardTable) -> tuple[int, int]:
    """Return the mask of tracked doors that are unlocked, and the colour mask of all still locked."""
    unlocked = colours = 0
    for lock in range(len(problem.locks)):
        code = boards.board[len(boards.solid) + problem.locks[lock]]
        if code & KIND == LOCKED_DOOR:
            colours |= 1 << (code >> 4 & 7)
        elif lock < MAX_LOCKS:
            unlocked |= 1 << lock
    return unlocked, colours


@compile_inline
def _is_prunable(boards: BoardTable, word: int, locked_colours: int) -> bool:
    """Return whether `word` is a distractor outside the solid cells."""
    code, hidden = word >> 16 & 0xFF, word >> 8 & 0xFF
    useful = word & 0xFF or (get_key_colour_bit(code) | get_key_colour_bit(hidden)) & locked_colours
    return is_portable(code) and not useful and not boards.solid[word >> 24]


@compile_inline
def _append_cell(problem: SearchProblem, boards: BoardTable, cell: int, end: int, mark_mask: int) -> int:
    """Append the working board's word for `cell` at `end`, unless it is the default. Return the new end."""
    code, hidden = to_signed(boards.board[len(boards.solid) + cell]), to_signed(boards.board[cell])
    marks = to_signed(boards.mission[MARKS + cell])
    if is_portable(code) or code == EMPTY:
        marks &= mark_mask
        if code == EMPTY and not marks:
            return end
    elif code == problem.cells[cell] and not hidden:
        return end
    else:
        hidden = _WAS_OPENED * (problem.cells[cell] & KIND != DOOR)
    boards.words[end] = cell << 24 | code << 16 | hidden << 8 | marks
    return end + 1


@compile_inline
def _compute_metadata(
    problem: SearchProblem, relaxed: RelaxedDistances, doors: DoorCosts, boards: BoardTable, board_index: int
) -> None:
    """Fill a new board's metadata. The working board must have the same doors and mission."""
    mission, head, metadata = boards.mission, boards.head, boards.metadata[board_index]
    finished, (unlocked, locked_colours) = to_signed(mission[FINISHED]), _get_lock_state(problem, boards)
    hand = get_roles(problem, head[HELD], head[HELD_HIDDEN], to_signed(mission[HELD_MARKS]))
    present, free, opened, has_distractor = problem.fixed_roles | hand, 0, 0, False
    metadata[_DISPLACED] = -1
    for offset in range(metadata[START] + 2, boards.metadata[board_index + 1, START]):
        word = boards.words[offset]
        cell, code = word >> 24, word >> 16 & 0xFF
        if DOORS >> (code & KIND) & 1:
            opened |= doors.bits[cell]
            continue
        roles = get_roles(problem, code, word >> 8 & 0xFF, word & 0xFF)
        present |= roles
        has_distractor = has_distractor or _is_prunable(boards, word, locked_colours)
        if roles & ~problem.initial_roles[cell] or (code != EMPTY and problem.cells[cell] == EMPTY):
            free |= roles
            if relaxed.greedy and code != EMPTY and roles & get_live_roles(mission, finished, unlocked):
                row = get_mode_row(problem, relaxed, finished, unlocked, 0, roles)
                best_cell, best_row = metadata[_DISPLACED], metadata[_DISPLACED_ROW]
                if best_cell < 0 or relaxed.lengths[row, 4 * cell] < relaxed.lengths[best_row, 4 * best_cell]:
                    metadata[_DISPLACED], metadata[_DISPLACED_ROW] = cell, row
    held_roles = hand if head[HELD] else EMPTY_HAND
    metadata[_ROW] = get_mode_row(problem, relaxed, finished, unlocked, free, held_roles)
    missing_roles = get_live_roles(mission, finished, -1) & ~present
    metadata[_DOOR_COST] = relaxation.UNREACHABLE if missing_roles else doors.remaining[opened, finished]
    metadata[PRUNED] = -1 if has_distractor else board_index


@compile_inline
def estimate_cost_to_go(
    problem: SearchProblem, relaxed: RelaxedDistances, boards: BoardTable, board_index: int, pose: int
) -> int:
    """Return the heuristic, which is admissible unless greedy. UNREACHABLE or more means no win."""
    metadata = boards.metadata[board_index]
    distance = to_signed(relaxed.lengths[metadata[_ROW], pose])
    if metadata[_DISPLACED] >= 0:  # it may have been dropped only to clear a path
        x, y = divmod(pose >> 2, problem.height)
        object_x, object_y = divmod(metadata[_DISPLACED], problem.height)
        fetch_cost = abs(x - object_x) + abs(y - object_y) + relaxed.lengths[metadata[_DISPLACED_ROW], pose]
        distance = min(distance + _DISPLACEMENT_PENALTY, fetch_cost)
    return distance + metadata[_DOOR_COST]


@compile_inline
def _rehash(boards: BoardTable, slots: int) -> None:
    boards.counters[_SLOTS] = slots
    for slot in range(slots):
        boards.table[slot] = 0
    for board_index in range(boards.counters[_COUNT]):
        slot = boards.metadata[board_index, _HASH] & slots - 1
        while boards.table[slot]:
            slot = slot + 1 & slots - 1
        boards.table[slot] = board_index + 1


@compile_inline
def _intern_board(
    problem: SearchProblem, relaxed: RelaxedDistances, doors: DoorCosts, boards: BoardTable, end: int
) -> int:
    """Return the index of the list that ends at `end`, storing it if it is new, or FULL."""
    words, metadata, count = boards.words, boards.metadata, boards.counters[_COUNT]
    start, digest = metadata[count, START], 0
    for index in range(start, end):
        digest = (digest ^ digest >> 29 ^ words[index]) * HASH_MULTIPLIER
    digest, slots = (digest ^ digest >> 29) * HASH_MULTIPLIER >> 33, boards.counters[_SLOTS]
    slot = digest & slots - 1
    while boards.table[slot]:
        other = boards.table[slot] - 1
        if (
            metadata[other, _HASH] == digest
            and metadata[other + 1, START] - metadata[other, START] == end - start
        ):
            difference = 0
            for offset in range(end - start):
                difference |= words[metadata[other, START] + offset] ^ words[start + offset]
            if not difference:
                return other
        slot = slot + 1 & slots - 1
    if count + 1 == len(metadata) or end + len(boards.solid) + 2 > len(words):
        return FULL
    boards.table[slot] = boards.counters[_COUNT] = count + 1
    metadata[count, _HASH], metadata[count + 1, START] = digest, end
    _compute_metadata(problem, relaxed, doors, boards, count)
    if 2 * (count + 1) > slots:
        _rehash(boards, 2 * slots)
    return count


@compile_inline
def store_board(
    problem: SearchProblem,
    relaxed: RelaxedDistances,
    doors: DoorCosts,
    boards: BoardTable,
    front: int,
    prune: bool,
) -> int:
    """Intern the working board and return its index, or FULL. With `prune`, omit the distractors."""
    # It differs from the last loaded board only in marks and in cell `front`, or anywhere if `front` is -1.
    words, metadata, mission, loaded = boards.words, boards.metadata, boards.mission, boards.counters[_LOADED]
    unfinished = ~to_signed(mission[FINISHED]) & 0xF
    mark_mask, start = unfinished | unfinished << 4, metadata[boards.counters[_COUNT], START]
    end = start + 2
    if front < 0:
        for cell in range(len(boards.solid)):
            end = _append_cell(problem, boards, cell, end, mark_mask)
    else:
        pending = True
        for offset in range(metadata[loaded, START] + 2, metadata[loaded + 1, START]):
            cell = words[offset] >> 24
            if pending and front < cell:
                end = _append_cell(problem, boards, front, end, mark_mask)
            pending, end = pending and front > cell, _append_cell(problem, boards, cell, end, mark_mask)
        if pending:
            end = _append_cell(problem, boards, front, end, mark_mask)

    locked_colours, list_end, stale_marks = _get_lock_state(problem, boards)[1], end, 0
    end = start + 2
    for offset in range(start + 2, list_end):
        stale_marks |= words[offset] >> 4 & mission[GOTO]
        if not (prune and _is_prunable(boards, words[offset], locked_colours)):
            words[end], end = words[offset], end + 1
    mission[HELD_MARKS], mission[HAS_STALE_MARKS] = mission[HELD_MARKS] & mark_mask, stale_marks != 0
    words[start], words[start + 1] = load_word(mission, 0), boards.head[HELD] << 8 | boards.head[HELD_HIDDEN]
    return _intern_board(problem, relaxed, doors, boards, end)


@compile_inline
def reset_boards(
    problem: SearchProblem, relaxed: RelaxedDistances, doors: DoorCosts, boards: BoardTable
) -> None:
    """Clear the table, and make the start state without distractors both board 0 and the working board."""
    boards.counters[_COUNT] = boards.counters[_LOADED] = boards.metadata[0, START] = 0
    _rehash(boards, 16)
    copy_state(boards.head, boards.board, problem.head, problem.board)
    store_board(problem, relaxed, doors, boards, -1, True)
    for cell in range(len(boards.solid)):
        reset_cell(problem, boards, cell)
    load_board(problem, boards, 0)
