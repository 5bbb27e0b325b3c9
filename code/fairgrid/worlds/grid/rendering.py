"""Renders boards from MiniGrid's tiles.

A *scene* is a 2-D array of tile ids, and a tile id is a cell code plus an overlay. In a world of mixed board
sizes all frames have one size, so a smaller board gets larger tiles and a black margin.
"""

import contextlib
import functools
import zlib
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from fairgrid.files import get_cache_directory, write_atomically
from fairgrid.worlds.compiled import compile_kernel
from fairgrid.worlds.grid.cells import TRIPLES
from fairgrid.worlds.grid.rules import DIRECTION, X, Y
from fairgrid.worlds.tiles import MAX_TILE_SIZE, TileSheet

FRAME_SIDE = 448
_CODE_COUNT = 128  # without the OPAQUE bit
# The overlays are: none, the agent in each of four directions, and two egocentric highlights.
HIGHLIGHTED, HIGHLIGHTED_UNDER_AGENT = 5 * _CODE_COUNT, 6 * _CODE_COUNT
_OVERLAYS = [(None, False), *((direction, False) for direction in range(4)), (None, True), (3, True)]


def get_default_tile_size(width: int, height: int) -> int:
    """Return the tile size at which the board fills 448 pixels (56 for 8 x 8), but at least 8."""
    return max(8, FRAME_SIDE // max(width, height))


@compile_kernel
def compose_scenes(heads: np.ndarray, boards: np.ndarray, scenes: np.ndarray) -> None:
    """Write the tile ids of each slot's board and agent to `scenes` [slot, y, x]."""
    slot_count, height, width = scenes.shape
    for slot in range(slot_count):
        rows, scene = boards[slot, 2 * width * height :], scenes[slot]
        for y in range(height):
            for x in range(width):
                scene[y, x] = rows[np.uint64(y * width + x)] & _CODE_COUNT - 1
        scene[heads[slot, Y], heads[slot, X]] += _CODE_COUNT * (1 + heads[slot, DIRECTION])


def compose_scene(head: np.ndarray, board: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the tile ids of one packed state."""
    scenes = np.empty((1, height, width), np.uint16)
    compose_scenes(head[None], board[None], scenes)
    return scenes[0]


class FittedScene(NamedTuple):
    """An array of tile ids, and the tile size at which it fills the world's frame."""

    scene: np.ndarray
    tile_size: int


@functools.cache
def fit_tile_size(size: tuple[int, int], max_size: tuple[int, int], tile_size: int) -> int:
    """Return the largest tile size that fits a `size` board in the `max_size` frame and divides it."""
    return max(
        tile
        for tile in range(tile_size, MAX_TILE_SIZE + 1)
        if all(
            max_side * tile_size % tile == 0 and side * tile <= max_side * tile_size
            for side, max_side in zip(size, max_size, strict=True)
        )
    )


def fit_scene(scene: np.ndarray, size: tuple[int, int], tile_size: int) -> FittedScene:
    """Fit a padded `scene`, whose top left holds a board of `size`, to the frame. The margin is black."""
    (width, height), (rows, columns) = size, scene.shape
    if (height, width) == scene.shape:
        return FittedScene(scene, tile_size)
    tile = fit_tile_size(size, (columns, rows), tile_size)
    fitted = np.zeros((rows * tile_size // tile, columns * tile_size // tile), np.uint16)
    fitted[:height, :width] = scene[:height, :width]
    return FittedScene(fitted, tile)


def _render_tile(size: int, tile: int) -> np.ndarray:
    from fairgrid.worlds.grid.native import draw_tile

    overlay, code = divmod(tile, _CODE_COUNT)
    direction, highlight = _OVERLAYS[overlay]
    return draw_tile(TRIPLES[code].tolist(), direction, size, highlight)


@functools.cache
def _get_renderer_version() -> str:
    return f"minigrid-{version('minigrid')}-numpy-{np.__version__}"


def _load_tile(size: int, tile: int) -> np.ndarray:
    """Load a tile from the disk cache, or render and store it. MiniGrid takes about 0.1 s per tile."""
    path = get_cache_directory() / "tiles" / _get_renderer_version() / f"{size}-{tile}.z"
    with contextlib.suppress(OSError, zlib.error):  # zlib's checksum catches a damaged file
        return np.frombuffer(zlib.decompress(path.read_bytes()), np.uint8).reshape(size, size, 3)
    pixels = _render_tile(size, tile)
    with contextlib.suppress(OSError):  # a read-only or full cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            file.write(zlib.compress(pixels.tobytes()))
    return pixels


@functools.cache
def get_tile_sheet(size: int) -> TileSheet:
    """Return the shared sheet of `size`-pixel tiles, backed by the disk cache."""
    return TileSheet(size, len(_OVERLAYS) * _CODE_COUNT, functools.partial(_load_tile, size))


@functools.cache
def get_uncached_tile_sheet(size: int) -> TileSheet:
    """Return a sheet that bypasses the disk cache, for verification against the installed MiniGrid."""
    return TileSheet(size, len(_OVERLAYS) * _CODE_COUNT, functools.partial(_render_tile, size))
