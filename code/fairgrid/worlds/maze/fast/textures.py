"""Wall and floor textures, as RGB images by name.

Protocol v2 generates them with integer arithmetic, so they are identical on every platform. They imitate
upstream's style: circuit boards on the walls, and hexagonal tiles on the floors.
"""

import itertools

import numpy as np
from PIL import Image

from fairgrid.worlds.maze import upstream

_SIZE = 256  # texels per side; a texture covers one cell

# Name -> the base color, and the percentage by which the lines darken it.
_WALL_STYLES = {
    "wall_blue": ((36, 130, 200), 90),
    "wall_cerise": ((186, 72, 113), 70),
    "wall_green_bright": ((174, 207, 164), 35),
    "wall_green": ((91, 129, 80), 35),
    "wall_purple": ((76, 89, 196), 80),
    "wall_red_bright": ((226, 130, 110), 40),
    "wall_red": ((158, 35, 29), 70),
    "wall_yellow": ((216, 186, 42), 70),
}
_FLOOR_COLORS = {"floor_blue": (58, 94, 115), "floor_blue_bright": (115, 154, 177)}

# A board repeats twice in each direction. Rectangles are (left, top, right, bottom), in its texels.
_BOARD_SIZE = _SIZE // 2
_PANELS = ((20, 24, 84, 96), (84, 36, 116, 68), (52, 96, 108, 120))
_TRACES = (  # each ends in a pad at its last point
    ((32, 0), (32, 40), (72, 40)),
    ((124, 12), (124, 56), (48, 56)),
    ((0, 80), (96, 80), (96, 108)),
)
_HEXAGON_COLUMNS, _HEXAGON_ROWS = 10, 8


def _generate_line_opacity() -> np.ndarray:
    """The opacity of a wall's lines in percent, as [y, x]."""
    board = np.zeros((_BOARD_SIZE, _BOARD_SIZE), np.int64)
    for left, top, right, bottom in _PANELS:
        board[top - 1 : bottom + 2, left - 1 : right + 2] = 40
        board[top + 2 : bottom - 1, left + 2 : right - 1] = 0
    for points in _TRACES:
        for segment in itertools.pairwise(points):
            (left, top), (right, bottom) = sorted(segment)
            board[top : bottom + 1, left : right + 1] = 100
        x, y = points[-1]
        board[y - 2 : y + 3, x - 2 : x + 3] = 100
        board[y - 1 : y + 2, x - 1 : x + 2] = 0
    opacity = np.tile(board, (2, 2))
    opacity[:10] = opacity[232:] = 25  # the top and bottom bands
    opacity[235:248, np.arange(_SIZE) % 4 < 2] = 100  # the connector pins
    return opacity


def _generate_floor_brightness() -> np.ndarray:
    """A floor's brightness in percent, as [y, x]. The tiles are the Voronoi cells of a staggered lattice."""
    columns, rows = np.divmod(np.arange(_HEXAGON_COLUMNS * _HEXAGON_ROWS), _HEXAGON_ROWS)
    centers = columns * _SIZE // _HEXAGON_COLUMNS, (2 * rows + columns % 2) * _SIZE // (2 * _HEXAGON_ROWS)
    # [texel, tile]: offsets wrap around, so that the texture has no seam.
    dx, dy = ((np.arange(_SIZE)[:, None] - center + _SIZE // 2) % _SIZE - _SIZE // 2 for center in centers)
    squared_distances = (dy**2).astype(np.int32)[:, None] + (dx**2).astype(np.int32)
    nearest, second_nearest = np.partition(squared_distances, 1)[..., :2].transpose(2, 0, 1)
    tile_brightness = np.where((3 * columns + rows**2 + columns * rows) % 7 == 0, 88, 100)
    is_edge = second_nearest - nearest < 90
    return np.where(is_edge, 90, tile_brightness[squared_distances.argmin(axis=-1)])


def _shade_color(color: tuple[int, int, int], brightness_percent: np.ndarray) -> Image.Image:
    return Image.fromarray(((brightness_percent[..., None] * color + 50) // 100).astype(np.uint8))


def generate_textures() -> dict[str, Image.Image]:
    """Generate the textures of protocol v2."""
    opacity, floor_brightness = _generate_line_opacity(), _generate_floor_brightness()
    return {name: _shade_color(color, floor_brightness) for name, color in _FLOOR_COLORS.items()} | {
        name: _shade_color(color, 100 - opacity * contrast // 100)
        for name, (color, contrast) in _WALL_STYLES.items()
    }


def load_labmaze_textures() -> dict[str, Image.Image]:
    """Load the labmaze textures of protocol v1, to render stored runs as their policy saw them."""
    textures = {}
    for name, path in upstream.get_texture_paths().items():
        with Image.open(path) as file:
            textures[name] = file.convert("RGB")
    return textures
