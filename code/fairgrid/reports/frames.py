"""Lossless storage of many frames: each is a grid of square tiles, and each distinct tile is stored once."""

import math

import numpy as np

from fairgrid.worlds.base import TiledImages, encode_png
from fairgrid.worlds.tiles import TileAtlas, split_tiles

_CELL_COST_PIXELS = 200  # the cost of one more cell in every frame's grid, in stored pixels


def _choose_tile_size(frame: np.ndarray) -> int:
    """Return the tile size that stores `frame` most compactly: for a tiled image, its own tile size."""

    def compute_cost(tile_size: int) -> int:
        atlas = TileAtlas(tile_size)
        cell_count = atlas.add_tiles(split_tiles(frame, tile_size)).size
        return len(atlas) * tile_size**2 + cell_count * _CELL_COST_PIXELS

    largest = math.gcd(*frame.shape[:2])
    sizes = (size for size in range(min(8, largest), largest + 1) if largest % size == 0)
    return min(sizes, key=compute_cost)


class FrameSequence:
    """Frames of one shape. `byte_count` approximates their size on the page."""

    def __init__(self, first_frame: np.ndarray | TiledImages) -> None:
        if isinstance(first_frame, TiledImages):
            self.atlas = TileAtlas(first_frame.tiles.shape[1])
            self._source_tiles = first_frame.tiles  # the reference prevents reuse of its id
            self._atlas_indices = np.full(len(first_frame.tiles), -1, np.int32)
        else:
            self.atlas = TileAtlas(_choose_tile_size(first_frame))
            # Arrays of this size cost more to allocate than to fill, so these two are reused.
            self._previous_frame, self._is_changed = ~first_frame, np.empty(first_frame.shape, bool)
        self.pngs: list[bytes] = []  # one per tile of `atlas`
        self.grids: list[np.ndarray] = []  # per frame, [rows, columns] of indices into `pngs`
        self.byte_count = 0

    def add_frame(self, frame: np.ndarray | TiledImages) -> int:
        """Store `frame` and return its index."""
        grid = self._index_scene(frame) if isinstance(frame, TiledImages) else self._index_pixels(frame)
        if len(self.atlas) > len(self.pngs):
            new_pngs = list(map(encode_png, self.atlas.get_tiles(len(self.pngs))))
            self.pngs += new_pngs
            self.byte_count += sum(map(len, new_pngs))
        self.grids.append(grid)
        self.byte_count += grid.size
        return len(self.grids) - 1

    def _index_scene(self, frame: TiledImages) -> np.ndarray:
        (scene,) = frame.scenes
        if len(new_ids := scene[self._atlas_indices[scene] < 0]):
            self._atlas_indices[new_ids] = self.atlas.add_tiles(self._source_tiles[new_ids])
        return self._atlas_indices[scene]

    def _index_pixels(self, frame: np.ndarray) -> np.ndarray:
        tile_size = self.atlas.tile_size
        tiles = split_tiles(frame, tile_size)
        rows, columns = tiles.shape[:2]
        grid = self.grids[-1].copy() if self.grids else np.empty((rows, columns), np.int32)
        # A step changes few tiles, and comparing is much faster than hashing.
        np.not_equal(frame, self._previous_frame, out=self._is_changed)
        changed = self._is_changed.reshape(rows, tile_size, -1).any(1).reshape(rows, columns, -1).any(2)
        split_tiles(self._previous_frame, tile_size)[changed] = changed_tiles = tiles[changed]
        grid[changed] = self.atlas.add_tiles(changed_tiles)
        return grid


class FrameStore:
    """All images of a page, with one `FrameSequence` per shape and tile set."""

    def __init__(self) -> None:
        self.sequences: list[FrameSequence] = []
        self._sequence_indices: dict[tuple[int, ...], int] = {}

    @property
    def byte_count(self) -> int:
        return sum(sequence.byte_count for sequence in self.sequences)

    def add_frame(self, frame: np.ndarray | TiledImages) -> tuple[int, int]:
        """Store `frame` and return its sequence's index and its index in that sequence."""
        key = (*frame.scenes.shape, id(frame.tiles)) if isinstance(frame, TiledImages) else frame.shape
        index = self._sequence_indices.setdefault(key, len(self.sequences))
        if index == len(self.sequences):
            self.sequences.append(FrameSequence(frame))
        return index, self.sequences[index].add_frame(frame)
