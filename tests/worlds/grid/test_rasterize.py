"""Vectorized drawing against MiniGrid's own per-pixel loop."""

from types import SimpleNamespace

import numpy as np
import pytest
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball
from minigrid.utils import rendering

from fairgrid.worlds.grid import native, rasterize
from fairgrid.worlds.grid.cells import CODES, EMPTY, LAVA


def render_upstream_tile(triple, direction, size, highlight=False):
    no_cache = SimpleNamespace(tile_cache={})
    tile = Grid.render_tile.__func__(no_cache, native.make_object(triple), direction, highlight, size)
    return tile.astype(np.uint8)


def test_tiles_equal_minigrids():
    cases = [(triple, index % 4, 1 + index % 11, index % 3 == 0) for index, triple in enumerate(CODES)]
    cases += [((EMPTY, 0, 0), direction, 25, False) for direction in range(4)]
    cases += [((LAVA, 0, 0), None, 20, False)]
    for case in cases:
        assert np.array_equal(native.draw_tile(*case), render_upstream_tile(*case)), case


@pytest.mark.parametrize(
    "predicate",
    [
        lambda x, y: x + y <= 1,  # the pixels on the diagonal are ties
        lambda x, y: x + y < 1,
        lambda x, y: x == y,
        lambda x, y: x > 0.5 and y**2 / x < 0.3,  # operators that are not vectorized
    ],
)
def test_ties_and_unsupported_operations_match_fill_coords(predicate):
    expected = rendering.fill_coords(np.zeros((20, 20, 3), np.uint8), predicate, (1, 2, 3))
    assert expected.any()
    assert np.array_equal(rasterize.fill_shape(np.zeros_like(expected), predicate, (1, 2, 3)), expected)


def test_predicate_is_not_called_per_pixel():
    calls, triangle = [], rendering.point_in_triangle((0.1, 0.2), (0.9, 0.5), (0.1, 0.8))
    rasterize.fill_shape(np.zeros((99, 99, 3), np.uint8), lambda *xy: calls.append(xy) or triangle(*xy), 1)
    assert len(calls) < 300


def test_changed_upstream_drawing_changes_the_tile(monkeypatch):
    def fill_everything(image, predicate, colour):
        image[:] = colour

    with monkeypatch.context() as patch:
        patch.setattr(Ball, "render", lambda self, image: image.fill(7))
        assert (native.draw_tile((6, 0, 0), None, 8) == 7).all()
    monkeypatch.setattr(rasterize, "fill_coords", fill_everything)
    rasterize.fill_shape(image := np.zeros((20, 20, 3), np.uint8), lambda x, y: x < 0.5, 9)
    assert (image == 9).all()
