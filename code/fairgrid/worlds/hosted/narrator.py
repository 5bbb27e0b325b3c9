"""The prompt text of a hosted world. The rules are unknown, so it describes only visible effects."""

from collections import Counter
from collections.abc import Sequence

from fairgrid.worlds.base import Camera, State
from fairgrid.worlds.grid import text, view_text
from fairgrid.worlds.grid.cells import CODES, DIRECTIONS, UNSEEN, describe_object
from fairgrid.worlds.narrator import Narrator

_DEFAULT_EFFECTS = {
    "left": "turn 90 degrees to your left without moving",
    "right": "turn 90 degrees to your right without moving",
    "forward": "move one cell the way you face",
    "pickup": "pick up the object in the cell in front of you",
    "drop": "put what you carry on the cell in front of you",
    "toggle": "use the door, box or other object in front of you",
    "done": "declare that you have finished",
    **{direction: f"face {direction} and move one cell" for direction in DIRECTIONS},
}
_DEFAULT_RULES = "This world has rules of its own: go by the mission and by what your actions are seen to do."
_ENDINGS = {
    "won": "completed the mission",
    "lost": "failed the mission",
    "stopped": "the episode was stopped",
}

Cells = Sequence[Sequence[Sequence[int]]]


def _get_object_name(state: State, triple: Sequence[int]) -> str:
    if tuple(triple) in CODES:
        return describe_object(list(triple))
    names = (entry["name"] for entry in state["names"] if entry["object"] == list(triple))
    return next(names, "unknown object")


def get_held_names(state: State) -> list[str]:
    """Return the names of the objects that the agent carries or has in its inventory."""
    return [_get_object_name(state, triple) for triple in (state["carrying"], *state["inventory"]) if triple]


def _format_map(state: State, cells: Cells, agent: Sequence[int], agent_symbol: str, legend: str) -> str:
    """Format `cells` as text. Custom object types get numbers, which the legend explains."""
    triples = {tuple(cell) for column in cells for cell in column}
    custom_triples = sorted(triple for triple in triples - CODES.keys() if triple[0] != UNSEEN)
    symbols = text.SYMBOLS | {triple: f"{number:02}" for number, triple in enumerate(custom_triples, 1)}
    rows = [[symbols.get(tuple(cell), "??") for cell in row] for row in zip(*cells, strict=True)]
    rows[agent[1]][agent[0]] = agent_symbol
    entries = (f" {symbols[triple]} is a {_get_object_name(state, triple)}." for triple in custom_triples)
    return "\n".join([*map(" ".join, rows), f"Legend: {legend}; {text.OBJECT_LEGEND}{''.join(entries)}"])


class HostedNarrator(Narrator):
    """Describes the states of a hosted world."""

    def __init__(self, actions: Sequence[str], rules: str, camera: Camera | None = None) -> None:
        """Take `rules` from the class's `briefing`. With a `camera`, describe only its view."""
        self._actions, self._rules, self._camera = actions, rules, camera

    def get_instructions(self) -> str:
        view_description = view_text.EGOCENTRIC_VIEW_TEXT if self._camera else text.BOARD_VIEW_TEXT
        rules = f"{view_description} Grey squares are walls. {self._rules or _DEFAULT_RULES}"
        heading = "Actions:" if self._rules else "Actions, and what they usually do:"
        lines = [": ".join(filter(None, [f"- {name}", _DEFAULT_EFFECTS.get(name)])) for name in self._actions]
        return "\n".join([rules, "", heading, *lines])

    def get_status(self, state: State) -> dict[str, str]:
        return {
            "Mission": state["mission"],
            "Facing": DIRECTIONS[state["agent_dir"]],
            "Carrying": ", ".join(get_held_names(state)) or "nothing",
        }

    def describe_transition(self, before: State, action: int, after: State) -> str:
        if after["ending"]:
            return _ENDINGS[after["ending"]]
        effects = []
        if after["agent_dir"] != before["agent_dir"]:
            effects.append(f"turned to face {DIRECTIONS[after['agent_dir']]}")
        if after["agent_pos"] != before["agent_pos"]:
            effects.append("moved")
        held_before, held_after = Counter(get_held_names(before)), Counter(get_held_names(after))
        effects += [f"picked up the {name}" for name in held_after - held_before]
        effects += [f"no longer carrying the {name}" for name in held_before - held_after]
        old_cell, new_cell = _get_front_cell(before), _get_front_cell(after)
        if not effects and old_cell and new_cell and old_cell != new_cell:
            old_name, new_name = _format_with_article(before, old_cell), _format_with_article(after, new_cell)
            return f"in front of you, {old_name} is now {new_name}"
        no_effect = "blocked" if self._actions[action] == "forward" else "no visible effect"
        return ", ".join(effects) or no_effect

    def describe(self, state: State) -> str:
        if self._camera:
            view = self._camera.observe(state).tolist()
            position = len(view) // 2, len(view[0]) - 1
            return _format_map(state, view, position, "^^", "^^ you, and ahead is up; ?? hidden from you")
        legend = ">> vv << ^^ you, facing east, south, west, north"
        board = _format_map(state, state["grid"], state["agent_pos"], 2 * ">v<^"[state["agent_dir"]], legend)
        return "\n".join([board, *(f"{label}: {value}" for label, value in self.get_status(state).items())])

    def make_egocentric(self, camera: Camera | None) -> Narrator:
        if camera is None:
            return super().make_egocentric(camera)
        return HostedNarrator(self._actions, self._rules, camera)


def _get_front_cell(state: State) -> list[int] | None:
    (x, y), (dx, dy) = state["agent_pos"], ((1, 0), (0, 1), (-1, 0), (0, -1))[state["agent_dir"]]
    inside = 0 <= x + dx < state["width"] and 0 <= y + dy < state["height"]
    return state["grid"][x + dx][y + dy] if inside else None


def _format_with_article(state: State, triple: list[int]) -> str:
    name = _get_object_name(state, triple)
    return "empty floor" if name.endswith("empty") else f"{'an' if name[0] in 'aeiou' else 'a'} {name}"
