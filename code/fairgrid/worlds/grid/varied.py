"""The generator of `doorkey-8x8-varied`: DoorKey's rules on layouts that DoorKey never generates."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from fairgrid.validation import validate_int
from fairgrid.worlds.base import Source
from fairgrid.worlds.grid import source as grid_source
from fairgrid.worlds.grid.cells import COLOUR_NAMES
from fairgrid.worlds.grid.native import OBJECT_CLASSES, DoorKeyEnv, Grid

Cell = tuple[int, int]

_MIN_SIZE, _MAX_EXTRA_WALLS = 6, 4


def _is_connected(cells: Sequence[Cell]) -> bool:
    unreached, queue = set(cells[1:]), [cells[0]]
    for x, y in queue:
        neighbours = unreached & {(x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)}
        unreached -= neighbours
        queue += neighbours
    return not unreached


class DoorKeyVaried(DoorKeyEnv):
    """Two rooms, split vertically or horizontally, with the agent and the key together in either one.

    One to four extra wall cells never disconnect the floor. The goal is anywhere in the other room, and the
    key and its door have any of the six colours.
    """

    def __init__(self, size: int = 8, max_steps: int = 64, **options: Any) -> None:
        size = validate_int("size", size, start=_MIN_SIZE)
        super().__init__(size=size, max_steps=max_steps, **options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._rng = random.Random(seed)
        return super().reset(seed=seed, options=options)

    def _gen_grid(self, width: int, height: int) -> None:
        def choose[T](options: Sequence[T]) -> T:
            # Python guarantees the same `random()` for a seed in every version, but not the same `choice()`.
            return options[int(self._rng.random() * len(options))]

        # Generate with the start room on the left, as DoorKey does, then mirror and transpose.
        inside = range(1, width - 1)
        wall_x, door_y = choose(inside[1:-1]), choose(inside)
        door = wall_x, door_y
        floor = [(x, y) for x in inside for y in inside if x != wall_x or y == door_y]
        beside_door = {(wall_x - 1, door_y), door, (wall_x + 1, door_y)}
        for _ in range(choose(range(1, _MAX_EXTRA_WALLS + 1))):
            while True:
                wall = choose([cell for cell in floor if cell not in beside_door])
                remaining = [cell for cell in floor if cell != wall]
                if _is_connected(remaining) and sum(x < wall_x for x, _ in remaining) > 1:
                    floor = remaining
                    break
        start_room = [cell for cell in floor if cell[0] < wall_x]
        agent, goal = choose(start_room), choose([cell for cell in floor if cell[0] > wall_x])
        key, colour = choose([cell for cell in start_room if cell != agent]), choose(COLOUR_NAMES)
        mirrored, transposed = choose((False, True)), choose((False, True))

        def transform_cell(cell: Cell) -> Cell:
            x, y = width - 1 - cell[0] if mirrored else cell[0], cell[1]
            return (y, x) if transposed else (x, y)

        self.grid = Grid(width, height)
        for x in range(width):
            self.grid.vert_wall(x, 0)
        for cell in floor:
            self.grid.set(*transform_cell(cell), None)
        self.put_obj(OBJECT_CLASSES["door"](colour, is_locked=True), *transform_cell(door))
        self.put_obj(OBJECT_CLASSES["key"](colour), *transform_cell(key))
        self.put_obj(OBJECT_CLASSES["goal"](), *transform_cell(goal))
        self.agent_pos, self.agent_dir = transform_cell(agent), choose(range(4))
        self.mission = self._gen_mission()


def make_source(env: str | type, arguments: Mapping[str, Any], max_steps: int | None) -> Source:
    """Return the source of `DoorKeyVaried`; `env` is ignored."""
    return grid_source.make_source(DoorKeyVaried, arguments, max_steps)
