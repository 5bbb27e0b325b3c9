"""Fast PNG encoding of flat-colored images, whole or from cached, independently compressed row bands."""

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

_ADLER_BASE = 65521
_FILTER_UP = 2


class Band(NamedTuple):
    """Consecutive image rows as a self-contained DEFLATE fragment."""

    deflated: bytes
    low: int  # the two halves of the Adler-32 of its filtered rows, the first without its initial 1
    high: int
    length: int


def _filter_rows(pixels: np.ndarray) -> np.ndarray:
    """Apply PNG's Up filter to all rows but the first, which makes a flat-colored image mostly zeros."""
    rows = pixels.reshape(len(pixels), -1)
    filtered = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    filtered[0, 0], filtered[1:, 0] = 0, _FILTER_UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    return filtered


def _encode_chunk(name: bytes, content: bytes) -> bytes:
    checksum = isal_zlib.crc32(content, isal_zlib.crc32(name))
    return b"".join([len(content).to_bytes(4), name, content, checksum.to_bytes(4)])


def _encode_file(stream: bytes, width: int, height: int) -> bytes:
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB
    chunks = _encode_chunk(b"IHDR", header), _encode_chunk(b"IDAT", stream), _END_CHUNK
    return b"".join([b"\x89PNG\r\n\x1a\n", *chunks])


_END_CHUNK = _encode_chunk(b"IEND", b"")


def encode_flat_png(frame: np.ndarray) -> bytes:
    """Encode a uint8 [height, width, 3] array as a PNG file, favoring speed over size."""
    return _encode_file(isal_zlib.compress(_filter_rows(frame).data, 1), frame.shape[1], len(frame))


def compress_band(pixels: np.ndarray) -> Band:
    """Compress RGB rows independently of the rows above them."""
    # ISA-L is faster, but would change the bytes of prompts, which a server may use as a cache key.
    filtered, compressor = _filter_rows(pixels).data, zlib.compressobj(3, wbits=-15)
    high, low = divmod(isal_zlib.adler32(filtered), 2**16)
    deflated = compressor.compress(filtered) + compressor.flush(zlib.Z_FULL_FLUSH)
    return Band(deflated, low - 1, high, filtered.nbytes)


def join_bands(bands: Sequence[Band], width: int, height: int) -> bytes:
    """Return the PNG file that consists of `bands`, from top to bottom."""
    # Adler-32 is two running sums, so the stream's checksum can be combined from those of the bands.
    pieces, low, high = [b"\x78\x01"], 0, 0  # zlib's header
    for deflated, band_low, band_high, length in bands:
        pieces.append(deflated)
        high += band_high + length * low
        low += band_low
    pieces += b"\x03\x00", struct.pack(">HH", high % _ADLER_BASE, (low + 1) % _ADLER_BASE)  # the last block
    return _encode_file(b"".join(pieces), width, height)
