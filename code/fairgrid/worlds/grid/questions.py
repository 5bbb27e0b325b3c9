"""Probe questions about a MiniGrid state, and its recoloured and mirrored variants."""

import re
from collections import Counter
from collections.abc import Sequence

from fairgrid.worlds.base import State
from fairgrid.worlds.grid import cells
from fairgrid.worlds.grid.cells import BOX, COLOUR_NAMES, DIRECTIONS, DOOR, EMPTY, FLOOR, GOAL, KEY
from fairgrid.worlds.grid.text import get_front_cell
from fairgrid.worlds.grid.transforms import RECOLOURED_KINDS, mirror_state, recolour_state
from fairgrid.worlds.grid.triples import get_object_ids
from fairgrid.worlds.questions import Question, Questions, make_direction_questions, make_yes_no_question

_PORTABLE = (KEY, cells.BALL, BOX)
_OBJECT_PATTERN = re.compile(b"[%b]" % bytes([*RECOLOURED_KINDS, GOAL]))
_FRONT_CHOICES = ("nothing", "wall", "door", "key", "ball", "box", "goal", "lava")
_DOOR_HINT = (
    "Closed means shut but not locked. In a picture a locked door is a filled square, a closed one an "
    "empty frame, and an open one a thin strip."
)
_OPEN, _LOCKED = 0, 2


class GridQuestions(Questions):
    """The probe questions of a world with these `actions` and mission `verbs`."""

    names = ("facing", "front", "where", "door", "effect")

    def __init__(self, actions: Sequence[str], verbs: Sequence[str] = ()) -> None:
        self.actions = actions
        # The instructions of RedBlueDoors name the colours of its doors.
        self.variants = ("mirrored",) if "open_in_order" in verbs else ("recoloured", "mirrored")

    def generate(self, name: str, state: State) -> list[Question]:
        match name:
            case "facing":
                prompt = "Which way are you facing? The top of the board is north."
                return [Question(prompt, DIRECTIONS, DIRECTIONS[state["agent_dir"]])]
            case "front":
                kind = get_front_cell(state)[0]
                answer = "nothing" if kind in (EMPTY, FLOOR) else cells.OBJECT_NAMES[kind]
                return [Question("What is in the cell directly in front of you?", _FRONT_CHOICES, answer)]
            case "where":
                agent = state["agent_pos"]
                return [
                    question
                    for obj, position, _ in _list_unique_objects(state)
                    for question in make_direction_questions(obj, position, agent)
                ]
            case "door":
                return [
                    Question(
                        f"What state is the {obj} in? {_DOOR_HINT}",
                        cells.DOOR_STATES,
                        cells.DOOR_STATES[cell[2]],
                    )
                    for obj, _, cell in _list_unique_objects(state)
                    if cell[0] == DOOR
                ]
        effects = _make_effect_questions(state)
        if any(clause["verb"] == "enter" for clause in state.get("clauses", ())):
            del effects["pickup"]  # MiniGrid's Memory treats pickup as toggle
        return [question for action, question in effects.items() if action in self.actions]

    def make_variant(self, variant: str, state: State, seed: int) -> State:
        if variant == "mirrored":
            return mirror_state(state)
        return recolour_state(state, 1 + seed % (len(COLOUR_NAMES) - 1))


def _list_unique_objects(state: State) -> list[tuple[str, list[int], list[int]]]:
    """Return (name, position, triple) of each object that has a unique name and is not under the agent."""
    matches = _OBJECT_PATTERN.finditer(get_object_ids(state))
    positions = (divmod(match.start(), state["height"]) for match in matches)
    objects = [([x, y], state["grid"][x][y]) for x, y in positions]
    triples = [cell for _, cell in objects] + [state["carrying"]] * bool(state["carrying"])
    kind_counts = Counter(cell[0] for cell in triples)
    appearance_counts = Counter((cell[0], cell[1]) for cell in triples)
    # This order is invariant under recolouring, and under mirroring unless two objects swap positions.
    objects.sort(key=lambda obj: (obj[1][0], obj[0][1], abs(2 * obj[0][0] + 1 - state["width"])))
    return [
        (
            f"{COLOUR_NAMES[cell[1]]} " * (kind_counts[cell[0]] > 1) + cells.OBJECT_NAMES[cell[0]],
            position,
            cell,
        )
        for position, cell in objects
        if appearance_counts[cell[0], cell[1]] == 1 and position != state["agent_pos"]
    ]


def _make_effect_questions(state: State) -> dict[str, Question]:
    (kind, colour, door_state), held = get_front_cell(state), state["carrying"]
    is_door = kind == DOOR
    unlocks = held is not None and held[:2] == [KEY, colour]
    # The image does not show the carried object, so the question states it.
    prefix = f"You are carrying {'a ' + cells.describe_object(held) if held else 'nothing'}. Would the action"
    return {
        "forward": make_yes_no_question(
            "Would the action forward move you to another cell?",
            kind in (EMPTY, FLOOR, GOAL, cells.LAVA) or (is_door and door_state == _OPEN),
        ),
        "pickup": make_yes_no_question(f"{prefix} pickup pick something up?", not held and kind in _PORTABLE),
        "drop": make_yes_no_question(f"{prefix} drop put something down?", bool(held) and kind == EMPTY),
        "toggle": make_yes_no_question(
            f"{prefix} toggle open or close something?",
            kind == BOX or (is_door and (door_state != _LOCKED or unlocks)),
        ),
    }
