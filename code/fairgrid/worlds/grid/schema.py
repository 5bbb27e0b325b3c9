"""The schemas of MiniGrid states."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from fairgrid.errors import InputError

MAX_SIDE = 128
MAX_VIEW_SIZE = 31
MAX_STEPS = 1_000_000

V1, V2 = "minigrid-semantic-state-v1", "minigrid-semantic-state-v2"
MISSION = "minigrid-mission-state-v1"
IN_HAND = [-1, -1]  # the position of a carried object, as in MiniGrid

Side = Annotated[int, Meta(ge=3, le=MAX_SIDE)]
ViewSize = Annotated[int, Meta(ge=3, le=MAX_VIEW_SIZE)]
Position = Annotated[list[int], Meta(min_length=2, max_length=2)]
Triple = Annotated[list[Annotated[int, Meta(ge=0, le=255)]], Meta(min_length=3, max_length=3)]


class StateV1(Struct, forbid_unknown_fields=True):
    """A state that is won at a goal, with an occluded 7 x 7 view and empty boxes."""

    schema: str
    env_id: str
    mission: str
    width: Side
    height: Side
    max_steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)]
    step_count: Annotated[int, Meta(ge=0)]
    grid: list[list[Triple]]
    agent_pos: Position
    agent_dir: Annotated[int, Meta(ge=0, le=3)]
    carrying: Triple | None


class BoxContents(Struct, forbid_unknown_fields=True):
    """The object inside the box at `position`."""

    position: Position
    object: Triple


class StateV2(StateV1):
    """Adds view settings, box contents and other win rules to version 1."""

    view_size: ViewSize
    see_through_walls: bool
    win: Literal["goal", "pickup", "open"]  # a goal always wins; "pickup" and "open" add a second way
    target: Position | None  # the object to pick up or the door to open; None once it is destroyed
    contents: list[BoxContents]  # of the boxes that hold something, sorted by position


Verb = Literal[
    "goto", "pickup", "open", "putnext", "fetch", "stop_beside", "put_near", "open_in_order", "enter"
]
BABYAI_VERBS = get_args(Verb)[:4]
Quirk = Literal[
    "load_unnoticed",  # the clauses have not seen the initially held object; any action clears this
    "handover_can_fail",  # the action that finishes stage 0 can be a mistake for a strict stage 1
    "any_pickup_fails",  # a strict putnext fails even on picking up its own object
    "absent_target_counts",  # put_near can be won after its target is destroyed
]
QUIRKS = get_args(Quirk)


class Clause(Struct, forbid_unknown_fields=True):
    """One subgoal of a mission. BabyAI's verbs use `objects` and `anchors`; others, `cells` and `kinds`."""

    verb: Verb
    stage: Annotated[int, Meta(ge=0, le=1)]  # stage 1 counts only once stage 0 is done
    strict: bool  # whether a mistake loses
    done: bool
    objects: list[Position]  # current positions; any one of these objects satisfies the clause
    anchors: list[Position]  # for putnext, the objects to put one next to
    cells: list[Position]  # for goto, cells that an object has left and that still count
    kinds: list[Triple]


class MissionState(StateV1):
    """A state that is won by satisfying mission clauses."""

    view_size: ViewSize
    see_through_walls: bool
    contents: list[BoxContents]
    clauses: Annotated[list[Clause], Meta(min_length=1, max_length=4)]
    quirks: list[Quirk]  # rules of older MiniGrid releases that affect these clauses
    ending: Literal["won", "lost"] | None  # None after truncation too


def make_clause(verb: str, **fields: Any) -> dict[str, Any]:
    """Return a clause as a dict, with defaults for the fields that `fields` omits."""
    empty_lists: dict[str, Any] = {"objects": [], "anchors": [], "cells": [], "kinds": []}
    return {"verb": verb, "stage": 0, "strict": False, "done": False} | empty_lists | fields


def get_cell_index(state: StateV1, position: list[int], field_name: str) -> int:
    """Return `x * height + y`. Raises InputError, naming `field_name`, if `position` is out of bounds."""
    x, y = position
    if not (0 <= x < state.width and 0 <= y < state.height):
        raise InputError(f"{field_name} {position} is off the {state.width}x{state.height} board")
    return x * state.height + y


SCHEMAS: dict[str, type[StateV1]] = {V1: StateV1, V2: StateV2, MISSION: MissionState}
# The values of the version 2 fields in a version 1 state.
V1_IMPLIES: dict[str, Any] = {
    "view_size": 7,
    "see_through_walls": False,
    "win": "goal",
    "target": None,
    "contents": [],
}
