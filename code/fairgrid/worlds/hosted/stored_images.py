"""The image format of hosted states, which can be decoded without the class."""

import base64
import bz2
import functools
from typing import Any

import numpy as np

from fairgrid.errors import InputError, LimitError
from fairgrid.worlds.hosted.schema import MAX_IMAGE_SIDE
from fairgrid.worlds.png import Band, compress_band, join_bands
from fairgrid.worlds.tiles import split_tiles

StoredImage = dict[str, Any]  # see `schema.ImageSchema`


@functools.lru_cache(2048)
def pack_tile(pixels: bytes) -> str:
    """Compress the RGB bytes of a tile into base64 text."""
    # Not zlib, whose builds differ in their output: a task's id covers these bytes.
    return base64.b64encode(bz2.compress(pixels, 1)).decode()


@functools.lru_cache(2048)
def _unpack_tile(packed: str, size: int) -> np.ndarray:
    try:
        pixels = bz2.BZ2Decompressor().decompress(base64.b64decode(packed), 3 * size * size + 1)
        return np.frombuffer(pixels, np.uint8).reshape(size, size, 3)
    except (OSError, ValueError) as error:
        raise InputError(f"picture: a tile is damaged: {error}") from error


def encode_tiles(tiles: list[str], width: int, height: int, size: int) -> StoredImage:
    """Return the stored image whose packed `tiles` are given in row-major order."""
    indexes: dict[str, int] = {}
    squares = [indexes.setdefault(tile, len(indexes)) for tile in tiles]
    return {"width": width, "height": height, "tile_size": size, "tiles": list(indexes), "squares": squares}


def encode_frame(frame: np.ndarray, size: int) -> StoredImage:
    """Return `frame` as a stored image with tiles of `size` pixels."""
    height, width = frame.shape[:2]
    if max(height, width) > MAX_IMAGE_SIDE:
        raise LimitError(f"a {width}x{height} image is past the limit of {MAX_IMAGE_SIDE:,} pixels a side")
    padded = np.pad(frame, [(0, -height % size), (0, -width % size), (0, 0)])
    tiles = split_tiles(padded, size).reshape(-1, size, size, 3)
    return encode_tiles([pack_tile(tile.tobytes()) for tile in tiles], width, height, size)


def _split_rows(image: StoredImage) -> list[tuple[tuple[str, ...], int, int, int]]:
    """Return the arguments of `_decode_row` for each row of tiles."""
    size, width, height = image["tile_size"], image["width"], image["height"]
    column_count, indexes = -(-width // size), image["squares"]
    expected_count, tile_count = column_count * -(-height // size), len(image["tiles"])
    if len(indexes) != expected_count or max(indexes) >= tile_count:
        raise InputError(
            f"picture.squares must be {expected_count} indexes below {tile_count}, got {indexes!r:.60}"
        )
    tiles = tuple(image["tiles"][index] for index in indexes)
    return [
        (tiles[row * column_count : (row + 1) * column_count], size, width, min(size, height - top))
        for row, top in enumerate(range(0, height, size))
    ]


def _decode_row(tiles: tuple[str, ...], size: int, width: int, height: int) -> np.ndarray:
    return np.concatenate([_unpack_tile(tile, size) for tile in tiles], axis=1)[:height, :width]


@functools.lru_cache(4096)
def _compress_row(*row: Any) -> Band:
    return compress_band(_decode_row(*row))


def validate_image(image: StoredImage) -> None:
    """Raise InputError unless `image` can be decoded."""
    _split_rows(image)
    for tile in image["tiles"]:
        _unpack_tile(tile, image["tile_size"])


def decode_image(image: StoredImage) -> np.ndarray:
    """Return `image` as a new uint8 [height, width, 3] array."""
    return np.concatenate([_decode_row(*row) for row in _split_rows(image)])


def encode_png(image: StoredImage) -> bytes:
    """Return `image` as a PNG file."""
    return join_bands([_compress_row(*row) for row in _split_rows(image)], image["width"], image["height"])
