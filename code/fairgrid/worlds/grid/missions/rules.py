"""The mission part of the transition function: target objects, clause progress and termination.

A mission board is a plain board followed by a header, indexed by the constants below, and one more plane:

    marks  [x * height + y]  bit i: the object is a target of clause i
                             bit 4 + i, for putnext: the object is an anchor of clause i
                             bit 4 + i, for goto: a *stale mark*, on a cell that a target has left

Marks move with their object. BabyAI refreshes object positions only on `drop`, so until then a stale mark
counts as the object.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fairgrid.worlds.base import TERMINATED
from fairgrid.worlds.compiled import compile_inline
from fairgrid.worlds.grid.cells import BOX, DOOR, DOORS, KIND
from fairgrid.worlds.grid.rules import (
    BOARD_CHANGED,
    DIRECTION,
    DONE,
    DROP,
    HELD,
    PICKUP,
    STEP_X,
    STEP_Y,
    TOGGLE,
    WAIT,
    WON,
    X,
    Y,
    apply_action,
    get_board_size,
)

# Only the header's first word is mutable. FINISHED, and GOTO to CLAUSES, have one bit per clause.
FINISHED, ENDING, HELD_MARKS, HAS_STALE_MARKS, QUIRKS = range(5)
RULE, GOTO, PICK_UP, OPEN, PUT_NEXT, STRICT, FIRST_STAGE, CLAUSES = range(8, 16)
KINDS, CELLS, MARKS = 16, 18, 24  # two cell codes; two (x, y) pairs; the plane

BABYAI, FETCH, STOP_BESIDE_CELL, STOP_BESIDE_KIND, PUT_NEAR, OPEN_IN_ORDER, ENTER = range(7)
# In the order of `schema.QUIRKS`.
LOAD_UNNOTICED, HANDOVER_CAN_FAIL, ANY_PICKUP_FAILS, ABSENT_TARGET_COUNTS = 1, 2, 4, 8
LOST = TERMINATED

# Bytes are unsigned, and Numba unifies a variable that is both signed and unsigned to a float.
to_signed: Callable[[Any], int] = cast(Any, np.int64)


def get_mission_board_size(width: int, height: int) -> int:
    """Return the byte count of a board with its mission header and marks, a multiple of 8."""
    return get_board_size(width, height) + (MARKS + width * height + 7) // 8 * 8


@compile_inline
def get_front_index(head: np.ndarray, height: int) -> int:
    """Return the index of the cell that the agent faces."""
    direction = head[DIRECTION] & 3
    return (head[X] + STEP_X[direction]) * height + head[Y] + STEP_Y[direction]


@compile_inline
def get_active_stage(mission: np.ndarray, finished: int) -> int:
    """Return the clause mask of the current stage, given the mask of `finished` clauses."""
    first = to_signed(mission[FIRST_STAGE])
    return first if first & ~finished else mission[CLAUSES] & ~first


@compile_inline
def _move_marks(mission: np.ndarray, front: int, area: int, action: int, changed: int, was_box: bool) -> int:
    """Move the marks with the object that `action` moved. Return BOARD_CHANGED if stale marks cleared."""
    marks, stale_mask = mission[MARKS:], mission[GOTO] << 4
    if changed and (action == PICKUP or (action == TOGGLE and was_box)):
        if action == PICKUP:
            mission[HELD_MARKS] = marks[front] & ~stale_mask
        marks[front] = (marks[front] | marks[front] << 4) & stale_mask
        mission[HAS_STALE_MARKS] |= marks[front] != 0
    if action != DROP:
        return 0
    has_stale_marks = mission[HAS_STALE_MARKS]
    if has_stale_marks:
        for cell in range(area):
            marks[cell] &= ~stale_mask
    if changed:
        marks[front], mission[HELD_MARKS] = mission[HELD_MARKS], 0
    mission[HAS_STALE_MARKS] = 0
    return BOARD_CHANGED * has_stale_marks


@compile_inline
def _is_stage_failed(mission: np.ndarray, stage: int, mistakes: int) -> bool:
    """Return whether `mistakes` fail `stage`. Only a stage of a single strict clause can fail."""
    return (stage & mistakes & mission[STRICT]) != 0 and (stage & stage - 1) == 0


@compile_inline
def _evaluate_clauses(
    head: np.ndarray, cells: np.ndarray, mission: np.ndarray, height: int, action: int, changed: int
) -> tuple[int, int, int]:
    """Return the clause masks (met, met_unobserved, mistakes) of the action that was just applied."""
    # `met` is for a clause that observed the previously held object, `met_unobserved` for one that did not.
    marks, front = mission[MARKS:], get_front_index(head, height)
    front_marks, kind = to_signed(marks[front]), cells[front] & KIND
    faced = (front_marks | front_marks >> 4) & mission[GOTO]
    if action == PICKUP and head[HELD]:
        held = to_signed(mission[HELD_MARKS])
        taken = faced | held & mission[PICK_UP]
        allowed = 0 if mission[QUIRKS] & ANY_PICKUP_FAILS else held
        return taken if changed else faced, taken, mission[PICK_UP] | mission[PUT_NEXT] & ~allowed
    if action == TOGGLE and DOORS >> kind & 1:
        opened = faced | (front_marks & mission[OPEN]) * (kind == DOOR)
        return opened, opened, to_signed(mission[OPEN])
    if action == DROP and changed:
        neighbour = marks[front - 1] | marks[front + 1] | marks[front - height] | marks[front + height]
        return faced | front_marks & to_signed(neighbour) >> 4 & mission[PUT_NEXT], faced, 0
    return faced, faced, 0


@compile_inline
def _update_progress(mission: np.ndarray, met: int, met_unobserved: int, mistakes: int) -> int:
    """Record the result of `_evaluate_clauses`. Return outcome bits and BOARD_CHANGED."""
    before, unobserved = to_signed(mission[FINISHED]), mission[QUIRKS] & LOAD_UNNOTICED
    counted, stage = met_unobserved if unobserved else met, get_active_stage(mission, before)
    finished = before | counted & stage
    failed = _is_stage_failed(mission, stage, mistakes & ~counted)
    next_stage = get_active_stage(mission, finished)
    if next_stage != stage:  # the next stage also evaluates this action, without the previously held object
        finished |= met_unobserved & next_stage
        can_fail = mission[QUIRKS] & HANDOVER_CAN_FAIL != 0
        failed = _is_stage_failed(mission, next_stage, mistakes & ~met_unobserved) and can_fail
    mission[FINISHED] = finished
    mission[QUIRKS] &= ~LOAD_UNNOTICED
    outcome = WON if finished == mission[CLAUSES] else LOST * failed
    return outcome | BOARD_CHANGED * (finished != before or unobserved != 0)


@compile_inline
def _get_target(mission: np.ndarray, index: int, height: int) -> int:
    """Return the cell index of the clause's first (`index` 0) or second (1) position."""
    return to_signed(mission[CELLS + 2 * index]) * height + mission[CELLS + 2 * index + 1]


@compile_inline
def _evaluate_stop_beside(
    head: np.ndarray, cells: np.ndarray, mission: np.ndarray, height: int, action: int
) -> int:
    if action != DONE:
        return LOST * (action == TOGGLE)
    for direction in range(4):
        neighbour = (head[X] + STEP_X[direction]) * height + head[Y] + STEP_Y[direction]
        by_cell = mission[RULE] == STOP_BESIDE_CELL
        if neighbour == _get_target(mission, 0, height) if by_cell else cells[neighbour] == mission[KINDS]:
            return WON
    return LOST


@compile_inline
def _evaluate_put_near(
    head: np.ndarray, cells: np.ndarray, mission: np.ndarray, height: int, action: int, held_before: int
) -> int:
    if action == PICKUP:
        return LOST * (head[HELD] != 0 and head[HELD] != mission[KINDS])
    if action != DROP or not held_before:
        return 0
    x, y = divmod(get_front_index(head, height), height)
    near = abs(x - to_signed(mission[CELLS])) <= 1 and abs(y - to_signed(mission[CELLS + 1])) <= 1
    is_present = cells[_get_target(mission, 0, height)] == mission[KINDS + 1]
    target_present = is_present or mission[QUIRKS] & ABSENT_TARGET_COUNTS != 0
    return WON if near and target_present and not head[HELD] else LOST


@compile_inline
def _get_door_states(cells: np.ndarray, mission: np.ndarray, height: int) -> tuple[bool, bool]:
    first, second = cells[_get_target(mission, 0, height)], cells[_get_target(mission, 1, height)]
    return first & KIND == DOOR, second & KIND == DOOR


@compile_inline
def _step_minigrid_mission(
    head: np.ndarray, board: np.ndarray, mission: np.ndarray, width: int, height: int, action: int
) -> int:
    """Apply one action under a mission rule other than BabyAI's."""
    rule, cells, held = mission[RULE], board[width * height :], head[HELD]
    first_was_open, second_was_open = _get_door_states(cells, mission, height)
    native_action = TOGGLE if rule == ENTER and action == PICKUP else action
    result = apply_action(head, board, width, height, native_action)
    if rule == FETCH:
        outcome = 0 if not head[HELD] else WON if head[HELD] == mission[KINDS] else LOST
    elif rule == PUT_NEAR:
        outcome = _evaluate_put_near(head, cells, mission, height, action, held)
    elif rule == OPEN_IN_ORDER:
        first_open, second_open = _get_door_states(cells, mission, height)
        second_outcome = WON if first_was_open else LOST
        outcome = second_outcome if second_open else LOST * (first_open and second_was_open)
    elif rule == ENTER:
        agent_index = head[X] * height + head[Y]
        is_lost = agent_index == _get_target(mission, 1, height)
        outcome = LOST if is_lost else WON * (agent_index == _get_target(mission, 0, height))
    else:
        outcome = _evaluate_stop_beside(head, cells, mission, height, action)
    mission[FINISHED] = outcome == WON
    return result | outcome


@compile_inline
def _step_mission(
    head: np.ndarray, board: np.ndarray, width: int, height: int, mission_offset: int, action: int
) -> int:
    mission, area = board[mission_offset:], width * height
    if mission[RULE] != BABYAI:
        result = _step_minigrid_mission(head, board, mission, width, height, action)
    else:
        front = get_front_index(head, height)
        was_box = board[area + front] & KIND == BOX
        result = apply_action(head, board, width, height, action)
        changed = result & BOARD_CHANGED
        # Most steps cannot affect the mission. One combined test avoids branching on the action.
        needs_evaluation = mission[STRICT] | mission[QUIRKS] | mission[HAS_STALE_MARKS] & (action == DROP)
        if changed | mission[MARKS + get_front_index(head, height)] | needs_evaluation:
            result |= _move_marks(mission, front, area, action, changed, was_box)
            met, met_unobserved, mistakes = _evaluate_clauses(
                head, board[area:], mission, height, action, changed
            )
            result |= _update_progress(mission, met, met_unobserved, mistakes)
    if result & WON:
        mission[ENDING] = result & WON
        result |= BOARD_CHANGED
    return result


@compile_inline
def step_board(
    head: np.ndarray, board: np.ndarray, width: int, height: int, mission_offset: int | None, action: int
) -> int:
    """Apply `action`, then evaluate the mission at byte `mission_offset`. None compiles the mission out."""
    if mission_offset is None:
        return apply_action(head, board, width, height, action)
    return 0 if action == WAIT else _step_mission(head, board, width, height, mission_offset, action)
