import hashlib
import io
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from minigrid.core.constants import COLORS
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball
from PIL import Image

from fairgrid.errors import InputError
from fairgrid.worlds.grid import native, rendering
from fairgrid.worlds.tiles import BatchRenderer, TileSheet, validate_tile_size


@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 6), st.integers(0, 99))
def test_frames_pngs_and_hashes_agree(size, rows, columns, seed):
    rng = np.random.default_rng(seed)
    tiles = rng.integers(0, 256, (3, size, size, 3), np.uint8)
    sheet = TileSheet(size, 3, tiles.__getitem__)
    canvas = BatchRenderer(lambda: sheet, copy=False)
    for scene in rng.integers(0, 3, (3, rows, columns), np.uint16):
        expected = np.concatenate([np.concatenate(row, axis=1) for row in tiles[scene]])
        assert np.array_equal(sheet.render(scene), expected)
        assert np.array_equal(canvas.draw(scene[None])[0], expected)
        assert np.array_equal(Image.open(io.BytesIO(sheet.encode_png(scene))), expected)
        assert sheet.compute_sha256(scene) == hashlib.sha256(expected).hexdigest()


def test_png_checksums_are_valid(doorkey):
    png = doorkey.world.encode_png(doorkey["train"][0].initial_state)
    Image.open(io.BytesIO(png)).verify()
    assert len(zlib.decompress(png[png.index(b"IDAT") + 4 : -16])) == 448 * (1 + 448 * 3)


@pytest.mark.parametrize("corrupt", [lambda stored: stored[:-5], lambda stored: bytes(len(stored))])
def test_corrupt_cached_tile_is_rendered_again(tmp_path, monkeypatch, corrupt):
    monkeypatch.setenv("FAIRGRID_CACHE", str(tmp_path))
    wall = 2 | 5 << 4
    assert (rendering._load_tile(4, wall) == 100).all()
    (path,) = (file for file in tmp_path.rglob("*") if file.is_file())
    path.write_bytes(corrupt(path.read_bytes()))
    assert (rendering._load_tile(4, wall) == 100).all()


@pytest.mark.parametrize("size", [0, -1, 2.5, "8", True, 257])
def test_invalid_tile_sizes_are_rejected(size):
    with pytest.raises(InputError, match="tile_size"):
        validate_tile_size(size)


def test_custom_rendering_does_not_affect_tiles(monkeypatch):
    class Blank(Ball):
        def render(self, img):
            pass

    monkeypatch.setattr(Grid, "tile_cache", {})
    Grid.render_tile(Blank("red"), tile_size=11)
    assert native.draw_tile([6, 0, 0], None, 11)[5, 5].tolist() == [255, 0, 0]
    monkeypatch.setitem(COLORS, "red", np.array([200, 0, 0]))
    with pytest.raises(InputError, match="COLORS"):
        native.draw_tile([6, 0, 0], None, 11)
