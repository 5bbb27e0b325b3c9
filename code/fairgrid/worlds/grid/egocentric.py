"""The egocentric view as an image, identical to that of MiniGrid's RGBImgPartialObsWrapper."""

from collections.abc import Callable

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.compiled import compile_kernel
from fairgrid.worlds.grid import rendering
from fairgrid.worlds.grid.cells import CODES, EMPTY, OPAQUE
from fairgrid.worlds.grid.view import compute_view

# Triple -> tile id. Unseen cells are rendered empty and without the highlight.
_TILE_IDS = np.full(np.max(list(CODES), axis=0) + 1, EMPTY, np.uint16)
_TILE_IDS[tuple(np.transpose(list(CODES)))] = [
    code & ~OPAQUE | rendering.HIGHLIGHTED for code in CODES.values()
]


def get_default_tile_size(view_size: int) -> int:
    """Return the tile size in pixels: 56 for a 7 x 7 view, as for an 8 x 8 board."""
    return rendering.get_default_tile_size(view_size + 1, view_size + 1)


@compile_kernel
def compose_scenes(views: np.ndarray, scenes: np.ndarray) -> None:
    """Write the tile ids of `views` [slot, across, ahead, 3] to `scenes` [slot, row, column]."""
    slot_count, size, _ = scenes.shape
    for slot in range(slot_count):
        for across in range(size):
            for ahead in range(size):
                cell = views[slot, across, ahead]
                scenes[slot, ahead, across] = _TILE_IDS[cell[0], cell[1], cell[2]]
        scenes[slot, size - 1, size // 2] += rendering.HIGHLIGHTED_UNDER_AGENT - rendering.HIGHLIGHTED


class EgocentricCamera:
    """Computes and renders the egocentric view of single states."""

    def __init__(
        self, pack: Callable[[State], tuple[np.ndarray, np.ndarray]], width: int, height: int, view_size: int
    ) -> None:
        self._pack, self._sizes = pack, (width, height, view_size)
        self.tile_size = get_default_tile_size(view_size)

    def observe(self, state: State) -> np.ndarray:
        """Return the "view" observation of `state`."""
        return compute_view(*self._pack(state), *self._sizes)

    def _compose_scene(self, state: State) -> np.ndarray:
        views = self.observe(state)[None]
        compose_scenes(views, scenes := np.empty(views.shape[:3], np.uint16))
        return scenes[0]

    def draw(self, state: State) -> np.ndarray:
        return rendering.get_tile_sheet(self.tile_size).render(self._compose_scene(state))

    def encode_png(self, state: State) -> bytes:
        return rendering.get_tile_sheet(self.tile_size).encode_png(self._compose_scene(state))
