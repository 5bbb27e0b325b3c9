"""Batched "text" observations, identical to those of `text.describe_state`."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.compiled import compile_kernel
from fairgrid.worlds.grid import text
from fairgrid.worlds.grid.cells import CODES
from fairgrid.worlds.grid.rules import DIRECTION, HELD, X, Y

_MAX_CACHED_SUFFIXES = 2**16
_SYMBOL_BYTES = np.zeros((256, 2), np.uint8)
_SYMBOL_BYTES[list(CODES.values())] = [list(text.SYMBOLS[triple].encode()) for triple in CODES]
_ARROWS = np.frombuffer(b">v<^", np.uint8)
_SPACE, _NEWLINE = b" \n"


@compile_kernel
def _write_maps(
    heads: np.ndarray, boards: np.ndarray, width: int, height: int, sizes: np.ndarray, out: np.ndarray
) -> int:
    """Write each slot's map to `out`, terminated by a 0 byte, and return the byte count."""
    offset = 0
    for slot in range(len(heads)):
        rows, start = boards[slot, 2 * width * height :], offset
        for y in range(sizes[slot, 1]):
            for x in range(sizes[slot, 0]):
                symbol = _SYMBOL_BYTES[rows[np.uint64(y * width + x)]]
                out[np.uint64(offset)], out[np.uint64(offset + 1)] = symbol[0], symbol[1]
                out[np.uint64(offset + 2)] = _SPACE
                offset += 3
            out[offset - 1] = _NEWLINE
        agent = start + 3 * (heads[slot, Y] * sizes[slot, 0] + heads[slot, X])
        out[agent] = out[agent + 1] = _ARROWS[heads[slot, DIRECTION]]
        out[offset - 1] = 0
    return offset


class TextWriter:
    """Formats batches. The text after a map is cached by mission, direction and held object."""

    def __init__(self, size: tuple[int, int], mixed_sizes: bool) -> None:
        self._size, self._mixed_sizes = size, mixed_sizes
        self._suffixes: dict[tuple[str, int, int], str] = {}

    def format_batch(
        self,
        heads: np.ndarray,
        boards: np.ndarray,
        templates: Sequence[State],
        get_state: Callable[[int], State],
    ) -> tuple[str, ...]:
        sizes = np.empty((len(heads), 2), np.int64)
        sizes[:] = list(map(itemgetter("width", "height"), templates)) if self._mixed_sizes else self._size
        out = np.empty(3 * len(heads) * self._size[0] * self._size[1], np.uint8)
        length = _write_maps(heads, boards, *self._size, sizes, out)
        maps = str(out[: length - 1].data, "ascii").split("\0")

        if len(self._suffixes) > _MAX_CACHED_SUFFIXES:
            self._suffixes.clear()
        missions = [template["mission"] for template in templates]
        keys = list(zip(missions, heads[:, DIRECTION].tolist(), heads[:, HELD].tolist(), strict=True))
        suffixes = list(map(self._suffixes.get, keys, [""] * len(keys)))
        for slot, key in enumerate(keys if "" in suffixes else ()):
            if key not in self._suffixes:
                self._suffixes[key] = text.describe_state(get_state(slot))[len(maps[slot]) :]
            suffixes[slot] = self._suffixes[key]
        return tuple(map(str.__add__, maps, suffixes))
