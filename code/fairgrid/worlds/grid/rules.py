"""MiniGrid's transition function, shared by the simulator and the searches.

A packed state is a `head` (int32, indexed by the constants below) and a `board` (uint8) of three planes:

    hidden      [x * height + y]  a box's content (a cell code), plus TARGET on the winning object
    cells       [x * height + y]  cell codes
    transposed  [y * width + x]   the same codes, so that rows load as words just as columns do

A padding word of walls follows, so that a word loaded near either end of the last two planes is in bounds.
"""

from typing import Any

import numpy as np

from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED
from fairgrid.worlds.compiled import compile_inline
from fairgrid.worlds.grid import cells
from fairgrid.worlds.grid.cells import BOX, COLOUR, DOOR, DOORS, EMPTY, GOAL, KEY, KIND, OPAQUE, WALKABLE

X, Y, DIRECTION, HELD, HELD_HIDDEN, STEP_COUNT, MAX_STEPS, SEES_THROUGH = range(8)
HEAD_SIZE = 8
TARGET = 0x80

# WAIT, for an invalid reply, only advances the step count. DONE cannot serve: it can end a mission.
LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE, DONE, WAIT = range(8)
ACTION_NAMES = ("left", "right", "forward", "pickup", "drop", "toggle", "done")

WON = TERMINATED | SUCCESS
BOARD_CHANGED = 8  # returned with the outcome bits, for the searches

STEP_X = np.array([1, 0, -1, 0])
STEP_Y = np.array([0, 1, 0, -1])
# For each action, the kinds of front cell on which it can do more than turn or move.
_INTERACTIVE_KINDS = np.array([0, 0, cells.ENDS_EPISODE, cells.PORTABLE, 1 << EMPTY, DOORS | 1 << BOX, 0, 0])


def get_board_size(width: int, height: int) -> int:
    """Return the byte count of the three planes and their padding, a multiple of 8."""
    return (3 * width * height + 15) // 8 * 8


def compute_win_reward(step: Any, max_steps: Any) -> Any:
    """Return MiniGrid's reward for a win at `step`, which may be an array."""
    return 1 - 0.9 * (step / max_steps)


_compute_win_reward = compile_inline(compute_win_reward)


@compile_inline
def get_pose(head: np.ndarray, height: int) -> int:
    """Return the agent's cell index and direction as one integer."""
    return (head[X] * height + head[Y]) * 4 + head[DIRECTION]


@compile_inline
def _set_cell(board: np.ndarray, width: int, height: int, x: int, y: int, code: int, hidden: int) -> None:
    code |= OPAQUE * (cells.OCCLUDING >> (code & KIND) & 1)
    area = width * height
    board[x * height + y] = hidden
    board[area + x * height + y] = code
    board[2 * area + y * width + x] = code


@compile_inline
def apply_action(head: np.ndarray, board: np.ndarray, width: int, height: int, action: int) -> int:
    """Apply a native `action` in place without counting a step. Return outcome bits and BOARD_CHANGED."""
    direction = head[DIRECTION] & 3
    x, y = head[X] + STEP_X[direction], head[Y] + STEP_Y[direction]
    front = cells.GREY_WALL
    if np.uint64(x) < np.uint64(width) and np.uint64(y) < np.uint64(height):
        front = board[np.uint64((width + x) * height + y)]
    kind = front & KIND

    # Turns and moves are branchless, because the branch predictor cannot predict the next action.
    moves = (action == FORWARD) & (WALKABLE >> kind)
    head[DIRECTION] = (direction + (action == RIGHT) - (action == LEFT)) & 3
    head[X] += moves * STEP_X[direction]
    head[Y] += moves * STEP_Y[direction]
    if not _INTERACTIVE_KINDS[np.uint64(action)] >> kind & 1:
        return 0

    if action == FORWARD:
        return WON if kind == GOAL else TERMINATED
    held, hidden = head[HELD], board[x * height + y]
    if action == PICKUP:
        if held:
            return 0
        head[HELD], head[HELD_HIDDEN] = front, hidden
        _set_cell(board, width, height, x, y, EMPTY, 0)
        return BOARD_CHANGED | (WON if hidden & TARGET else 0)
    if action == DROP:
        if not held:
            return 0
        _set_cell(board, width, height, x, y, held, head[HELD_HIDDEN])
        head[HELD] = head[HELD_HIDDEN] = 0
        return BOARD_CHANGED
    if kind == BOX:
        contents = hidden & ~TARGET
        _set_cell(board, width, height, x, y, contents if contents else EMPTY, 0)
        return BOARD_CHANGED
    if kind == cells.LOCKED_DOOR and held != KEY | front & COLOUR:
        return 0
    _set_cell(
        board, width, height, x, y, front & COLOUR | (cells.CLOSED_DOOR if kind == DOOR else DOOR), hidden
    )
    return BOARD_CHANGED | (WON if hidden & TARGET else 0)


@compile_inline
def finish_step(head: np.ndarray, result: int) -> tuple[float, int]:
    """Count the step for which `apply_action` returned `result`, and return its reward and outcome."""
    outcome = result & WON
    head[STEP_COUNT] += 1
    reward = _compute_win_reward(head[STEP_COUNT], head[MAX_STEPS]) if outcome & SUCCESS else 0.0
    return reward, outcome | TRUNCATED * (head[STEP_COUNT] >= head[MAX_STEPS])
