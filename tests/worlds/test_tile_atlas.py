"""`TileAtlas` stores each distinct tile once, and its indexes reproduce the images."""

import numpy as np

from fairgrid.worlds.base import TiledImages
from fairgrid.worlds.tiles import TileAtlas, split_tiles


def test_pixels_and_tiled_images_share_indexes_in_order_of_first_appearance():
    tiles = np.random.default_rng(0).integers(0, 256, (4, 2, 2, 3), np.uint8)
    atlas = TileAtlas(2)
    image = np.hstack(tiles[[2, 0, 2]])
    assert atlas.add_tiles(split_tiles(image, 2)).tolist() == [[0, 1, 0]]
    assert atlas.add_tiled_images(TiledImages(np.array([[[3, 0]]]), tiles)).tolist() == [[[2, 1]]]
    assert len(atlas) == 3
    assert np.array_equal(atlas.get_tiles(), tiles[[2, 0, 3]])
    assert np.array_equal(atlas.get_tiles(2), tiles[[3]])
