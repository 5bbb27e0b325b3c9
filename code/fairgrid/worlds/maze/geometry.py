"""The boxes and textured planes of a maze, in upstream's partition and order, on which pixels depend."""

import string
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.maze import rules

Vector = tuple[float, float, float]

FLOOR_TEXTURES = ("floor_blue", "floor_blue_bright")
_HORIZONTAL_AXES = (1, 0, 0, 0, 1, 0)


class WallBox(NamedTuple):
    """A wall segment, in metres."""

    center: Vector
    half_extents: Vector
    texture: str


class Plane(NamedTuple):
    """A textured face of a wall or floor, in metres."""

    center: Vector
    half_extents: tuple[float, float]
    axes: tuple[int, ...]  # its x and y directions
    texture: str


def _iter_rectangles(layer: np.ndarray, symbol: str) -> Iterator[tuple[float, float, float, float]]:
    """Yield the center and half extents, in metres, of the rectangles that cover the `symbol` cells."""
    from dm_control.locomotion.arenas import covering

    for start, end in covering.make_walls(layer, symbol, make_odd_sized_walls=True):
        east, north = rules.to_metres(len(layer) - 2, (start.x + end.x - 1) / 2, (start.y + end.y - 1) / 2)
        yield east, north, (end.x - start.x) * rules.CELL_SIZE / 2, (end.y - start.y) * rules.CELL_SIZE / 2


def make_wall_layer(state: State) -> np.ndarray:
    """Return upstream's text maze: the digit of its texture block for a wall, otherwise a space."""
    symbols = np.array([list(row) for row in state["cells"]])
    return np.where(symbols == rules.WALL, rules.get_texture_blocks(state["size"]).astype("U1"), " ")


def make_floor_layer(state: State) -> np.ndarray:
    """Return upstream's variations layer: the room's letter, otherwise the corridor symbol."""
    return np.array([list(row.replace(rules.WALL, rules.CORRIDOR)) for row in state["cells"]])


def make_wall_boxes(state: State, height: float) -> list[WallBox]:
    """Return the boxes that cover the wall cells, `height` metres high."""
    layer = make_wall_layer(state)
    return [
        WallBox((east, north, height / 2), (half_x, half_y, height / 2), f"wall_{texture}")
        for block, texture in enumerate(state["wall_textures"])
        for east, north, half_x, half_y in _iter_rectangles(layer, str(block))
    ]


def iter_planes(state: State, boxes: list[WallBox]) -> Iterator[Plane]:
    """Yield the five visible faces of each of `boxes`, then the floors."""
    for (x, y, z), (half_x, half_y, half_z), texture in boxes:
        yield Plane((x - half_x, y, z), (half_y, half_z), (0, -1, 0, 0, 0, 1), texture)
        yield Plane((x + half_x, y, z), (half_y, half_z), (0, 1, 0, 0, 0, 1), texture)
        yield Plane((x, y - half_y, z), (half_x, half_z), (1, 0, 0, 0, 0, 1), texture)
        yield Plane((x, y + half_y, z), (half_x, half_z), (-1, 0, 0, 0, 0, 1), texture)
        yield Plane((x, y, z + half_z), (half_x, half_y), _HORIZONTAL_AXES, texture)
    layer = make_floor_layer(state)
    for symbol in rules.CORRIDOR + string.ascii_uppercase:
        if symbol not in layer:
            break
        texture = FLOOR_TEXTURES[symbol != rules.CORRIDOR]
        for east, north, half_x, half_y in _iter_rectangles(layer, symbol):
            yield Plane((east, north, 0.0), (half_x, half_y), _HORIZONTAL_AXES, texture)
