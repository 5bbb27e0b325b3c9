"""Rendering of images that consist of square tiles. A scene is a uint16 [rows, columns] array of tile ids."""

import functools
import hashlib
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.validation import validate_int
from fairgrid.worlds.base import TiledImages
from fairgrid.worlds.compiled import compile_kernel, run_in_threads
from fairgrid.worlds.png import Band, compress_band, join_bands
from fairgrid.worlds.raw_bytes import copy_bytes

MAX_TILE_SIZE = 256
MAX_FRAME_BYTES = 2**32  # of one step's frames
_BYTES_PER_THREAD = 4 * 2**20
_MAX_FRAME_BUFFERS = 3  # a step loop references up to two observations while the next is rendered


@compile_kernel
def _find_unrendered_tile(scenes: np.ndarray, is_rendered: np.ndarray) -> int:
    for tile in scenes.flat:
        if not is_rendered[tile]:
            return tile
    return -1


@compile_kernel
def _render_frames(start: int, stop: int, scenes: np.ndarray, tiles: np.ndarray, frames: np.ndarray) -> None:
    """Write whole frames in memory order."""
    rows, columns = scenes.shape[1:]
    size = tiles.shape[1]
    line_bytes = 3 * size
    offset = start * rows * columns * size * line_bytes
    for slot in range(start, stop):
        for row in range(rows):
            for line in range(size):
                for column in range(columns):
                    tile_offset = (scenes[slot, row, column] * size + line) * line_bytes
                    copy_bytes(frames, offset, tiles, tile_offset, line_bytes)
                    offset += line_bytes


@compile_kernel
def _update_frames(
    scenes: np.ndarray, previous_scenes: np.ndarray, tiles: np.ndarray, frames: np.ndarray
) -> None:
    """Write only the tiles that differ from `previous_scenes`, and update that array."""
    slot_count, rows, columns = scenes.shape
    size = tiles.shape[1]
    line_bytes = 3 * size
    for slot in range(slot_count):
        for row in range(rows):
            for column in range(columns):
                tile = scenes[slot, row, column]
                if tile != previous_scenes[slot, row, column]:
                    previous_scenes[slot, row, column] = tile
                    corner = ((slot * rows + row) * size * columns + column) * line_bytes
                    for line in range(size):
                        offset = corner + line * columns * line_bytes
                        copy_bytes(frames, offset, tiles, (tile * size + line) * line_bytes, line_bytes)


def validate_tile_size(size: object) -> int:
    """Return `size` as an int, or raise InputError unless it is from 1 to MAX_TILE_SIZE."""
    if (tile_size := validate_int("tile_size", size, start=1)) > MAX_TILE_SIZE:
        raise LimitError(f"tile_size {tile_size} is past the limit of {MAX_TILE_SIZE}")
    return tile_size


def validate_frames_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape`, or raise LimitError if a uint8 batch of that shape exceeds MAX_FRAME_BYTES."""
    if (byte_count := math.prod(shape)) > MAX_FRAME_BYTES:
        raise LimitError(
            f"{shape[0]:,} frame(s) would take {byte_count / 2**30:.1f} GiB, past the limit of "
            f"{MAX_FRAME_BYTES >> 30} GiB; use fewer envs, a smaller tile_size or another observation"
        )
    return shape


class TileSheet:
    """Renders scenes from `count` tiles, each created by `render_tile(id)` on first use."""

    def __init__(self, size: int, count: int, render_tile: Callable[[int], np.ndarray]) -> None:
        self.size = size
        self._render_tile = render_tile
        self._tiles = np.zeros((count, size, size, 3), np.uint8)  # untouched pages cost nothing
        self._is_rendered = np.zeros(count, bool)
        # Scenes of one world share most of their rows, so compression and hashing are cached per row.
        self._get_band = functools.lru_cache(2**14)(self._compress_row)
        self._get_row_pixels = functools.lru_cache(256)(self._render_row)
        self._get_hasher = functools.lru_cache(8192)(self._hash_rows)

    def get_tiles(self, scenes: np.ndarray) -> np.ndarray:
        while (tile := _find_unrendered_tile(scenes, self._is_rendered)) >= 0:
            self._tiles[tile] = self._render_tile(tile)
            self._is_rendered[tile] = True
        return self._tiles

    def get_tiled_images(self, scenes: np.ndarray) -> TiledImages:
        return TiledImages(scenes, self.get_tiles(scenes))

    def render_batch(self, scenes: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        slot_count, rows, columns = scenes.shape
        shape = validate_frames_shape((slot_count, rows * self.size, columns * self.size, 3))
        frames = np.empty(shape, np.uint8) if out is None else out
        frames_per_thread = 1 + _BYTES_PER_THREAD * slot_count // frames.size
        run_in_threads(_render_frames, slot_count, frames_per_thread, scenes, self.get_tiles(scenes), frames)
        return frames

    def render(self, scene: np.ndarray) -> np.ndarray:
        return self.render_batch(scene[None])[0]

    def encode_png(self, scene: np.ndarray) -> bytes:
        rows, columns = scene.shape
        lines = np.ascontiguousarray(scene).view(f"V{2 * columns}").ravel().tolist()
        return join_bands(list(map(self._get_band, lines)), columns * self.size, rows * self.size)

    def compute_sha256(self, scene: np.ndarray) -> str:
        """Return the SHA-256 of the pixels of `render(scene)`."""
        return self._get_hasher(scene.tobytes(), scene[0].nbytes).hexdigest()

    def _render_row(self, row: bytes) -> np.ndarray:
        return self.render(np.frombuffer(row, np.uint16)[None].copy())

    def _compress_row(self, row: bytes) -> Band:
        return compress_band(self._render_row(row))

    def _hash_rows(self, rows: bytes, row_length: int) -> Any:
        previous_rows = rows[:-row_length]
        hasher = self._get_hasher(previous_rows, row_length).copy() if previous_rows else hashlib.sha256()
        hasher.update(self._get_row_pixels(rows[-row_length:]).data)
        return hasher


class TileAtlas:
    """Assigns consecutive indexes to distinct square RGB tiles, in order of first appearance."""

    def __init__(self, tile_size: int) -> None:
        self.tile_size = tile_size
        self._indexes: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._indexes)

    def add_tiles(self, tiles: np.ndarray) -> np.ndarray:
        """Add uint8 [..., size, size, 3] `tiles` and return their int32 [...] indexes."""
        byte_count = 3 * self.tile_size**2
        keys = np.ascontiguousarray(tiles).reshape(-1, byte_count).view(f"V{byte_count}").ravel().tolist()
        for key in dict.fromkeys(keys):
            self._indexes.setdefault(key, len(self._indexes))
        return np.array(list(map(self._indexes.__getitem__, keys)), np.int32).reshape(tiles.shape[:-3])

    def add_tiled_images(self, images: TiledImages) -> np.ndarray:
        """Add the tiles that `images` uses and return its scenes as int32 indexes into this atlas."""
        used, indexes = np.zeros(len(images.tiles), bool), np.zeros(len(images.tiles), np.int32)
        used[images.scenes] = True
        indexes[used] = self.add_tiles(images.tiles[used])
        return indexes.take(images.scenes)

    def get_tiles(self, start: int = 0) -> np.ndarray:
        """Return the tiles from index `start` on, as a new uint8 [tile, size, size, 3] array."""
        data = bytearray().join(itertools.islice(self._indexes, start, None))
        return np.frombuffer(data, np.uint8).reshape(-1, self.tile_size, self.tile_size, 3)


def split_tiles(images: np.ndarray, tile_size: int) -> np.ndarray:
    """Return a [..., rows, columns, size, size, 3] view of [..., height, width, 3] `images`."""
    *batch, height, width, _ = images.shape
    shape = (*batch, height // tile_size, tile_size, width // tile_size, tile_size, 3)
    return images.reshape(shape).swapaxes(-4, -3)


class _FrameBuffer:
    """A batch of frames, the scenes rendered in it, and whether a caller still references it."""

    def __init__(self, sheet: TileSheet, scenes: np.ndarray) -> None:
        self._sheet, self._scenes, self._frames = sheet, scenes.copy(), sheet.render_batch(scenes)
        # Unchanged tiles are not rendered again, so a caller's write would persist in later frames.
        self._read_only = self._frames.data.toreadonly()
        self.get_exported_array: Callable[[], np.ndarray | None] = lambda: None

    def render_scenes(self, scenes: np.ndarray) -> np.ndarray:
        _update_frames(scenes, self._scenes, self._sheet.get_tiles(scenes), self._frames)
        # An array created from a memoryview is the `base` of all its views, so any view keeps it alive.
        exported = np.asarray(self._read_only)
        self.get_exported_array = weakref.ref(exported)
        return exported


class BatchRenderer:
    """Renders batches of scenes. With `copy=False`, a buffer is reused once nothing references it."""

    def __init__(self, sheet: Callable[[], TileSheet], copy: bool) -> None:
        """Take `sheet` as a function, so that a pickle contains neither tiles nor frames."""
        self._get_sheet, self._copy = sheet, copy
        self._sheet = sheet()
        self._buffers: deque[_FrameBuffer] = deque(maxlen=_MAX_FRAME_BUFFERS)

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchRenderer, (self._get_sheet, self._copy)

    def draw(self, scenes: np.ndarray) -> np.ndarray:
        if self._copy:
            return self._sheet.render_batch(scenes)
        for buffer in self._buffers:
            if buffer.get_exported_array() is None:
                return buffer.render_scenes(scenes)
        self._buffers.append(buffer := _FrameBuffer(self._sheet, scenes))
        return buffer.render_scenes(scenes)
