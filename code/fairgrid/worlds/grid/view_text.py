"""Text forms of the egocentric view. They use only MiniGrid's view, so they leak no hidden state."""

from collections.abc import Iterable, Iterator

from fairgrid.worlds.grid import text
from fairgrid.worlds.grid.cells import EMPTY, GOAL, LAVA, UNSEEN, WALL, describe_object

View = list[list[list[int]]]  # [left to right][far to near]; the agent's cell holds what it carries

_IMAGE_TEXT = (
    "In a picture you are the red triangle at the bottom centre, ahead is up, what you carry is drawn under "
    "you, and the cells that you cannot see are dark."
)
EGOCENTRIC_VIEW_TEXT = (
    "You control an agent in a grid world, and see only the cells ahead of you and beside you. The view "
    f"turns with you. {_IMAGE_TEXT}"
)
LIST_VIEW_TEXT = (
    "You control an agent in a grid world. Each turn lists what you see, with its distance in steps to your "
    f"left or right and forward. You cannot see behind you. {_IMAGE_TEXT}"
)
BALROG_NAMES = {"left": "turn left", "right": "turn right", "forward": "go forward", "pickup": "pick up"}

_LEGEND = f"Legend: ^^ you, and ahead is up; ?? hidden from you; {text.OBJECT_LEGEND}"


def format_map(view: View) -> str:
    """Return a map with a symbol per cell, followed by each visible object and its offset."""
    rows = [[text.SYMBOLS.get(tuple(cell), "??") for cell in row] for row in zip(*view, strict=True)]
    rows[-1][len(view) // 2] = "^^"
    objects = "; ".join(_describe_objects(view)) or "no objects"
    return "\n".join([*map(" ".join, rows), _LEGEND, f"You see: {objects}"])


def format_list(view: View) -> str:
    """Return one line each for the carried object, the nearest walls and the objects, in BALROG's order."""
    middle, last = len(view) // 2, len(view) - 1
    held = view[middle][last]
    rays = {
        "forward": reversed(view[middle][:last]),
        "left": (column[last] for column in reversed(view[:middle])),
        "right": (column[last] for column in view[middle + 1 :]),
    }
    lines = [f"You carry {_format_with_article(held)}"] if held[0] != EMPTY else []
    for direction, cells in rays.items():
        if distance := _measure_wall_distance(cells):
            lines.append(f"a wall {_format_offset(distance, direction)}")
    return "\n".join([*lines, *_describe_objects(view)]) or "nothing in sight"


def _measure_wall_distance(cells: Iterable[list[int]]) -> int:
    """Return the distance to the first wall in `cells`, or 0 if there is none or an object precedes it."""
    for distance, (kind, _, _) in enumerate(cells, 1):
        if kind not in (UNSEEN, EMPTY):
            return distance if kind == WALL else 0
    return 0


def _describe_objects(view: View) -> Iterator[str]:
    middle, last = len(view) // 2, len(view) - 1
    for x, column in enumerate(view):
        for y, cell in enumerate(column):
            if cell[0] > WALL and (x, y) != (middle, last):
                offsets = (abs(x - middle), "left" if x < middle else "right"), (last - y, "forward")
                location = " and ".join(_format_offset(*offset) for offset in offsets if offset[0])
                yield f"{_format_with_article(cell)} {location}"


def _format_with_article(cell: list[int]) -> str:
    name = "goal" if cell[0] == GOAL else describe_object(cell)
    return "lava" if cell[0] == LAVA else f"{'an' if name.startswith('open') else 'a'} {name}"


def _format_offset(count: int, direction: str) -> str:
    return f"{count} step{'s' * (count > 1)} {direction}"
