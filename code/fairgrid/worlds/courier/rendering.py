"""Rendering: the grid, above one row of tiles that shows the battery bar.

Sprites are scaled with integer arithmetic, so pixels do not depend on any library's version. A cell's tile id
is its floor id plus the robot's offset. The bar's tile ids follow, indexed by (column, is_low, filled
pixels).
"""

import functools

import numpy as np

from fairgrid.worlds.compiled import compile_kernel
from fairgrid.worlds.courier import rules
from fairgrid.worlds.tiles import TileSheet

_PACKAGE, _DROPOFF, _CHARGER = 1, 2, 3
_ROBOT, _LOADED_ROBOT, _BAR = 4, 8, 12

# Floors 1 to 3, then the robot without and with the package. A dot is transparent.
_SPRITES = """
    ..........  ..........  ..........  ..........  ..........
    .pppttppp.  ....gg....  .....kkk..  ....kk....  ..ppttpp..
    .pppttppp.  ...gggg...  ....kkk...  ....kk....  ..ppttpp..
    .pppttppp.  ..gggggg..  ...kkk....  .bbbbbbbb.  .bbbbbbbb.
    .tttttttt.  .gggggggg.  ..kkkkkk..  .bwwbbwwb.  .bwwbbwwb.
    .tttttttt.  ..gggggg..  ....kkk...  .bwkbbkwb.  .bwkbbkwb.
    .pppttppp.  ..ggwwgg..  ...kkk....  .bbbbbbbb.  .bbbbbbbb.
    .pppttppp.  ..ggwwgg..  ...kk.....  .bbbbbbbb.  .bbbbbbbb.
    .pppttppp.  ..ggwwgg..  ..kk......  ..kk..kk..  ..kk..kk..
    ..........  ..........  ..........  ..........  ..........
"""
_PALETTE = {
    "k": (30, 34, 44),
    "w": (255, 255, 255),
    "b": (36, 99, 235),
    "p": (166, 96, 36),
    "t": (226, 184, 120),
    "g": (21, 128, 61),
}
_FLOOR_COLORS = [(244, 244, 240), (244, 244, 240), (160, 232, 180), (253, 216, 53)]
_GRID_LINE_COLOR = (176, 180, 190)
_EMPTY_COLOR, _CHARGED_COLOR, _LOW_COLOR = (88, 94, 108), (34, 211, 238), (239, 68, 68)
_MIN_SEGMENT_WIDTH = 4  # pixels


def get_default_tile_size(grid_size: int) -> int:
    """Return the tile size in pixels for `grid_size`: a multiple of the sprites' 10 pixels."""
    return 10 * max(1, 44 // (grid_size + 1))


def _render_cell_tile(tile_size: int, tile: int) -> np.ndarray:
    robot, floor = divmod(tile, _ROBOT)
    pixels = np.full((tile_size, tile_size, 3), _FLOOR_COLORS[floor], np.uint8)
    sprites = np.array([list(row) for row in _SPRITES.split()]).reshape(10, -1, 10)
    if tile:
        scale = (2 * np.arange(tile_size) + 1) * 5 // tile_size
        sprite = sprites[:, _CHARGER - 1 + robot if robot else floor - 1][np.ix_(scale, scale)]
        for symbol, color in _PALETTE.items():
            pixels[sprite == symbol] = color
    pixels[0] = pixels[:, 0] = _GRID_LINE_COLOR
    return pixels


def _render_bar_tile(tile_size: int, grid_size: int, battery_max: int, tile: int) -> np.ndarray:
    column, is_low, filled = np.unravel_index(tile, (grid_size, 2, tile_size + 1))
    line = np.full((tile_size, 3), _EMPTY_COLOR, np.uint8)
    line[:filled] = _LOW_COLOR if is_low else _CHARGED_COLOR
    if grid_size * tile_size >= _MIN_SEGMENT_WIDTH * battery_max:  # one segment for each unit
        units = (column * tile_size + np.arange(tile_size + 1)) * battery_max // (grid_size * tile_size)
        line[np.diff(units) > 0] = _PALETTE["k"]
    pixels = np.full((tile_size, tile_size, 3), _PALETTE["k"], np.uint8)
    pixels[tile_size // 5 : tile_size - tile_size // 5] = line
    return pixels


@functools.lru_cache(8)
def get_tile_sheet(tile_size: int, grid_size: int, battery_max: int) -> TileSheet:
    """Return the tile sheet of the cells and the battery bar."""

    def render_tile(tile: int) -> np.ndarray:
        if tile < _BAR:
            return _render_cell_tile(tile_size, tile)
        return _render_bar_tile(tile_size, grid_size, battery_max, tile - _BAR)

    return TileSheet(tile_size, _BAR + 2 * grid_size * (tile_size + 1), render_tile)


@compile_kernel
def _fill_scenes(heads: np.ndarray, tile_size: int, battery_max: int, scenes: np.ndarray) -> None:
    grid_size = scenes.shape[2]
    for slot in range(len(heads)):
        head, scene = heads[slot], scenes[slot]
        if not head[rules.HAS_PACKAGE]:
            scene[head[rules.PICKUP_Y], head[rules.PICKUP_X]] = _PACKAGE
        scene[head[rules.DROPOFF_Y], head[rules.DROPOFF_X]] = _DROPOFF
        scene[head[rules.CHARGER_Y], head[rules.CHARGER_X]] = _CHARGER
        scene[head[rules.Y], head[rules.X]] += _LOADED_ROBOT if head[rules.HAS_PACKAGE] else _ROBOT
        filled = (head[rules.BATTERY] * grid_size * tile_size + battery_max - 1) // battery_max
        is_low = 4 * head[rules.BATTERY] <= battery_max
        for column in range(grid_size):
            tile_filled = min(max(filled - column * tile_size, 0), tile_size)
            variant = 2 * column + (is_low and tile_filled > 0)
            scene[grid_size, column] = _BAR + variant * (tile_size + 1) + tile_filled


def compose_scenes(heads: np.ndarray, tile_size: int, grid_size: int, battery_max: int) -> np.ndarray:
    """Return the tile ids of each of `heads`, as [slot, row, column]."""
    scenes = np.zeros((len(heads), grid_size + 1, grid_size), np.uint16)
    _fill_scenes(heads, tile_size, battery_max, scenes)
    return scenes
