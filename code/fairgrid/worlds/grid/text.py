"""The prompt text and text observations of MiniGrid worlds."""

import string
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from fairgrid.worlds.base import SUCCESS, State
from fairgrid.worlds.grid import rules
from fairgrid.worlds.grid.cells import CODES, DIRECTIONS, DOOR, EMPTY, LAVA, WALL, describe_object
from fairgrid.worlds.grid.packing import get_outcome
from fairgrid.worlds.grid.schema import BABYAI_VERBS

_EFFECTS = {
    "left": "turn 90 degrees to your left without moving",
    "right": "turn 90 degrees to your right without moving",
    "forward": "move one cell the way you face",
    "pickup": "pick up the key, ball or box in the cell in front of you, if your hands are empty",
    "drop": "put what you carry on the empty cell in front of you",
    "toggle": "open or close the door in front of you (a locked one needs you to carry a key of its "
    "colour), or break open a box",
    "done": "declare that you have arrived, which ends the episode",
}
BOARD_VIEW_TEXT = (
    "You control an agent in a grid world seen from above, with north at the top. In a picture you are the "
    "red triangle, which points the way you face."
)
# How each kind of mission is won and lost.
_MISSION_RULES = {
    "goto": "To go to an object, stand next to it and face it.",
    "pickup": "To pick up an object, take it from the floor; holding it already does not count.",
    "open": "To open a door, toggle it so that it ends up open; a door that is open must be shut first.",
    "putnext": "To put one object next to another, drop it on a cell that shares a side with the other's.",
    "fetch": "Picking up the object that the mission names wins, and picking up any other fails.",
    "stop_beside": "To go to an object or door, stand on a cell that shares a side with it and declare that "
    "you have arrived. Declaring it anywhere else fails, and so does any toggle.",
    "put_near": "To put one object near another, drop it on one of the eight cells around the other. Picking "
    "up a different object fails, and so does trying to drop it anywhere else.",
    "open_in_order": "Opening the blue door wins while the red door stands open, and fails otherwise.",
    "enter": "The room at the start holds one object. Stepping beside the object of the same kind at the end "
    "of the hallway wins, and stepping beside the other fails.",
}
_BABYAI_RULES = (
    'A mission\'s "on your left", "behind you" and the like mean as you stood at the start. Parts joined by '
    '"and" may be done in either order; "then" and "after" fix the order.'
)
OBJECT_LEGEND = (
    "## wall; .. empty; ~~ lava. Otherwise a letter for the object (G goal, K key, A ball, B box, F floor, "
    "L locked door, D closed door, O open door) and one for its colour (r red, g green, b blue, p purple, "
    "y yellow, e grey)."
)
_LEGEND = f"Legend: >> vv << ^^ you, facing east, south, west, north; {OBJECT_LEGEND}"
_COLOURLESS_SYMBOLS = {EMPTY: "..", WALL: "##", LAVA: "~~"}
SYMBOLS: dict[tuple[int, ...], str] = {
    (kind, colour, state): _COLOURLESS_SYMBOLS.get(kind)
    or ("ODL"[state] if kind == DOOR else "   F KABG"[kind]) + "rgbpye"[colour]
    for kind, colour, state in CODES
}
_NOMINAL_MISSION_LENGTH = 2000


def format_instructions(view_description: str, names: Mapping[str, str], verbs: Sequence[str] = ()) -> str:
    """Return the agent's instructions. `names` maps each action to its name in the prompt."""
    squares = "Grey squares are walls"
    if not verbs:  # no mission is won at a goal square, and none of MiniGrid's has lava
        squares += ", a green square is a goal, and orange lava ends the episode without reward"
    missions = [_MISSION_RULES[verb] for verb in verbs] + [_BABYAI_RULES] * bool({*BABYAI_VERBS} & {*verbs})
    effects = _EFFECTS | {"pickup": "the same as toggle"} if "enter" in verbs else _EFFECTS
    paragraphs = [
        f"{view_description} {squares}. Walls, shut doors and objects block your way. Complete the mission "
        "in as few actions as you can.",
        " ".join(missions),
        "\n".join(["Actions:", *(f"- {name}: {effects[action]}" for action, name in names.items())]),
    ]
    return "\n\n".join(filter(None, paragraphs))


def get_status(state: State) -> dict[str, str]:
    """Return the mission, direction and carried object, keyed by their labels in the prompt."""
    return {
        "Mission": state["mission"],
        "Facing": DIRECTIONS[state["agent_dir"]],
        "Carrying": describe_object(state["carrying"]) if state["carrying"] else "nothing",
    }


def get_front_cell(state: State) -> list[int]:
    """Return the triple of the cell that the agent faces."""
    (x, y), direction = state["agent_pos"], state["agent_dir"]
    return state["grid"][x + rules.STEP_X[direction]][y + rules.STEP_Y[direction]]


def describe_transition(before: State, action: int, after: State) -> str:
    """Describe the effect of `action`, a native id, that led from `before` to `after`."""
    if outcome := get_outcome(after) & rules.WON:
        if outcome & SUCCESS:
            return "completed the mission"
        x, y = after["agent_pos"]
        return "fell into lava" if after["grid"][x][y][0] == LAVA else "failed the mission"
    if action in (rules.LEFT, rules.RIGHT):
        return f"turned to face {DIRECTIONS[after['agent_dir']]}"
    if action == rules.FORWARD:
        return "moved" if after["agent_pos"] != before["agent_pos"] else "blocked"
    if after["carrying"] != before["carrying"]:
        verb = "picked up" if after["carrying"] else "dropped"
        return f"{verb} the {describe_object(after['carrying'] or before['carrying'])}"
    front_before, front_after = get_front_cell(before), get_front_cell(after)
    if front_before == front_after:
        return "no effect"
    if front_before[0] == DOOR:
        return "closed the door" if front_after[2] else "opened the door"
    return "opened the box"


def describe_state(state: State) -> str:
    """Return the "text" observation: a map, a legend and the status."""
    rows = [list(map(SYMBOLS.__getitem__, map(tuple, row))) for row in zip(*state["grid"], strict=True)]
    x, y = state["agent_pos"]
    rows[y][x] = 2 * ">v<^"[state["agent_dir"]]
    status_lines = (f"{label}: {value}" for label, value in get_status(state).items())
    return "\n".join([*map(" ".join, rows), _LEGEND, *status_lines])


class _TextSpace(spaces.Text):
    def contains(self, text: Any) -> bool:
        return isinstance(text, str)  # a user's mission may be of any length and in any script


def make_text_space(width: int, height: int) -> spaces.Text:
    """Return the space of the "text" observations of a `width` x `height` board."""
    return _TextSpace(3 * width * height + len(_LEGEND) + _NOMINAL_MISSION_LENGTH, charset=string.printable)
