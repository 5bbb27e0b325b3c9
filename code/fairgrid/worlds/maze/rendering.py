"""The top-down map. It is rendered with NumPy alone, so that its pixels are platform-independent."""

import functools
import math

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.maze import rules
from fairgrid.worlds.maze.state import get_heading

TILE_SIZE = 24  # pixels per side of a cell

_CORRIDOR_COLOR, _ROOM_COLOR, _MARKER_COLOR = (214, 219, 226), (241, 243, 246), (16, 16, 20)
# Dark, so that walls are distinct from landmarks.
_WALL_COLORS = {
    "blue": (44, 62, 96),
    "cerise": (96, 44, 72),
    "green_bright": (62, 96, 52),
    "green": (40, 72, 56),
    "purple": (70, 50, 96),
    "red_bright": (116, 58, 48),
    "red": (84, 40, 40),
    "yellow": (104, 92, 48),
}
_OFFSETS = np.arange(TILE_SIZE) - (TILE_SIZE - 1) / 2
_RADII = np.hypot(*np.meshgrid(_OFFSETS, _OFFSETS)) / TILE_SIZE
_DISC = _RADII <= rules.LANDMARK_RADIUS / rules.CELL_SIZE
_RING = (_RADII > 0.38) & (_RADII <= 0.5)


def get_map_shape(size: int) -> tuple[int, int, int]:
    """Return the array shape of the map of a `size` maze."""
    return (size + 2) * TILE_SIZE, (size + 2) * TILE_SIZE, 3


def render_map(state: State) -> np.ndarray:
    """Render the map. North is up, the agent is an arrowhead, and the target has a ring around it."""
    frame = _render_scanlines(tuple(state["cells"]), tuple(state["wall_textures"])).repeat(TILE_SIZE, 0)
    for index, landmark in enumerate(state["landmarks"]):
        tile = frame[landmark["y"] * TILE_SIZE :, landmark["x"] * TILE_SIZE :][:TILE_SIZE, :TILE_SIZE]
        tile[...] = _render_landmark_tile(tile[0, 0].tobytes(), landmark["color"], index == state["target"])
    _draw_agent(frame, state)
    return frame


@functools.cache
def _render_landmark_tile(floor: bytes, color: str, is_target: bool) -> np.ndarray:
    tile = np.tile(np.frombuffer(floor, np.uint8), (TILE_SIZE, TILE_SIZE, 1))
    tile[_DISC] = rules.COLORS[color]
    if is_target:
        tile[_RING] = _MARKER_COLOR
    return tile


@functools.lru_cache(maxsize=256)
def _render_scanlines(cells: tuple[str, ...], textures: tuple[str, ...]) -> np.ndarray:
    """Return one scanline for each row of `cells`."""
    symbols = np.frombuffer("".join(cells).encode(), np.uint8).reshape(len(cells), -1)
    floors = len(textures) + (symbols != ord(rules.CORRIDOR))
    palette = np.array([*(_WALL_COLORS[name] for name in textures), _CORRIDOR_COLOR, _ROOM_COLOR], np.uint8)
    color_indexes = np.where(symbols == ord(rules.WALL), rules.get_texture_blocks(len(cells) - 2), floors)
    return np.tile(palette, TILE_SIZE).take(color_indexes, axis=0).reshape(len(cells), -1, 3)


def _draw_agent(frame: np.ndarray, state: State) -> None:
    x, y = (round(cells * TILE_SIZE) for cells in rules.to_cells(state["size"], *state["qpos"][:2]))
    # Rounded, so that a platform difference in the last bit of sin or cos cannot change a pixel.
    cos, sin = (round(function(get_heading(state)), 4) for function in (math.cos, math.sin))
    east, north = _OFFSETS, -_OFFSETS[:, None]
    forward, lateral = east * cos + north * sin, np.abs(north * cos - east * sin)
    arrowhead = (forward < 10 - 2.4 * lateral) & (forward > -4 - 0.5 * lateral)
    frame[y : y + TILE_SIZE, x : x + TILE_SIZE][arrowhead] = _MARKER_COLOR
