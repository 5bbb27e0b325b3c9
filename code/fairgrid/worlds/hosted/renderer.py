"""Renders a hosted env exactly as its class does.

MiniGrid's process-wide tile cache is keyed by an object's `encode()`, so a subclass of `Key` with its own
`render` would look like whichever key was rendered first. The cache here is keyed by every attribute that the
object's `render` reads.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from minigrid.core.constants import COLORS
from minigrid.core.grid import Grid
from minigrid.core.world_object import WorldObj
from minigrid.minigrid_env import MiniGridEnv

from fairgrid.errors import UnsupportedError
from fairgrid.worlds.grid import egocentric, rendering
from fairgrid.worlds.grid.cells import CODES, EMPTY, OPAQUE
from fairgrid.worlds.grid.envs import GLOBALS_LOCK
from fairgrid.worlds.hosted import stored_images
from fairgrid.worlds.hosted.inspection import UserCode

_RENDER_TILE = vars(Grid)["render_tile"]
_DEFAULT_COLORS = {
    "red": [255, 0, 0], "green": [0, 255, 0], "blue": [0, 0, 255], "purple": [112, 39, 195],
    "yellow": [255, 255, 0], "grey": [100, 100, 100],
}  # fmt: skip
_MAX_CACHED_TILES = 2048


class Tile(NamedTuple):
    """A tile's read-only pixels, and their compressed form for a stored image."""

    pixels: np.ndarray
    packed: str


@functools.lru_cache(_MAX_CACHED_TILES)
def _get_cache_entry(*key: Any) -> list[Tile]:
    """Return the list that caches the tile for `key`. The object to render is not hashable by appearance."""
    return []


def has_override(obj: Any, base: type, *names: str) -> bool:
    """Return whether `obj` or its class overrides any of the methods `names` of `base`."""
    return any(name in vars(obj) or getattr(type(obj), name) is not getattr(base, name) for name in names)


@functools.lru_cache(1024)
def _get_render_attributes(cls: Any) -> tuple[str, ...] | None:
    """Return the attributes that `cls.render` may read, or None if `encode` covers them all."""
    if cls.__module__ == "minigrid.core.world_object":
        return None
    return tuple(sorted(UserCode([cls]).get_names(["render"]) | {"color", "is_open", "is_locked"}))


def _get_appearance_key(value: Any, names: Sequence[str], depth: int = 3) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(_get_appearance_key(item, names, depth) for item in value)
    if not hasattr(value, "__dict__") or callable(value):
        return getattr(value, "__code__", None) or repr(value)
    attributes = vars(value) if depth else {}
    read_names = [name for name in names if name in attributes]
    return type(value), *(
        (name, _get_appearance_key(attributes[name], names, depth - 1)) for name in read_names
    )


def _render_pixels(obj: Any, agent_dir: int | None, highlight: bool, size: int, subdivs: int) -> np.ndarray:
    if obj is not None and not has_override(obj, WorldObj, "render"):
        raise UnsupportedError(f"{type(obj).__name__} has no render method, and every task needs an image")
    triple = (EMPTY, 0, 0) if obj is None else tuple(obj.encode())
    is_standard = obj is None or (_get_render_attributes(obj.__class__) is None and "render" not in vars(obj))
    is_standard &= all(COLORS[name].tolist() == color for name, color in _DEFAULT_COLORS.items())
    if is_standard and triple in CODES and not highlight and subdivs == 3:  # the engine caches these on disk
        tile = (CODES[triple] & ~OPAQUE) + (0 if agent_dir is None else OPAQUE * (1 + agent_dir))
        return rendering.get_tile_sheet(size).render(np.array([[tile]], np.uint16))
    no_cache = SimpleNamespace(tile_cache={})
    return _RENDER_TILE.__func__(no_cache, obj, agent_dir, highlight, size, subdivs).astype(np.uint8)


def _get_tile(obj: Any, agent_dir: int | None, highlight: bool, size: int, subdivs: int = 3) -> Tile:
    appearance: Any = None
    if obj is not None:
        names = ("render",) if "render" in obj.__dict__ else _get_render_attributes(obj.__class__)
        appearance = type(obj), *obj.encode(), names and _get_appearance_key(obj, names)
    if not (entry := _get_cache_entry(appearance, agent_dir, bool(highlight), size, subdivs)):
        pixels = _render_pixels(obj, agent_dir, highlight, size, subdivs)
        pixels.flags.writeable = False
        entry.append(Tile(pixels, stored_images.pack_tile(pixels.tobytes())))
    return entry[0]


def _render_tile(
    cls: Any, obj: Any, agent_dir: Any = None, highlight: bool = False, tile_size: int = 32, subdivs: int = 3
) -> np.ndarray:
    if cls.tile_cache is not Grid.tile_cache:
        return _RENDER_TILE.__func__(cls, obj, agent_dir, highlight, tile_size, subdivs)
    return _get_tile(obj, agent_dir, highlight, tile_size, subdivs).pixels.copy()


@contextmanager
def _patch_render_tile() -> Iterator[None]:
    with GLOBALS_LOCK:
        original = vars(Grid)["render_tile"]
        if original is _RENDER_TILE:
            Grid.render_tile = classmethod(_render_tile)
        try:
            yield
        finally:
            Grid.render_tile = original


def _get_base_class(layer: Any) -> type:
    return gymnasium.Wrapper if isinstance(layer, gymnasium.Wrapper) else gymnasium.Env


class HostedRenderer:
    """Renders `layers`. The context manager `preserve_state` undoes side effects of their rendering code."""

    def __init__(self, layers: Sequence[Any], preserve_state: Callable[[], Any]) -> None:
        self._env, self._preserve_state = layers[0], preserve_state
        renderers = [layer for layer in layers[1:] if has_override(layer, _get_base_class(layer), "render")]
        self._outermost = (renderers or layers[:1])[-1]  # the outermost layer that renders
        self._overrides_render = bool(renderers) or has_override(self._env, MiniGridEnv, "render")
        overrides_frame = has_override(self._env, MiniGridEnv, "get_frame", "get_full_render")
        self._overrides_frame = self._overrides_render or overrides_frame

    def _get_board_tiles(self, size: int) -> list[Tile] | None:
        """Return the tiles in row-major order, or None if the class overrides board rendering."""
        env, grid = self._env, self._env.grid
        if self._overrides_frame or has_override(grid, Grid, "render", "get") or type(grid) is not Grid:
            return None
        empty = _get_tile(None, None, False, size)
        tiles = [empty if obj is None else _get_tile(obj, None, False, size) for obj in grid.grid]
        index = env.agent_pos[1] * grid.width + env.agent_pos[0]
        tiles[index] = _get_tile(grid.grid[index], int(env.agent_dir), False, size)
        return tiles

    def _render_with_env(self, size: int, agent_pov: bool = False) -> np.ndarray:
        env, frame = self._env, None
        with self._preserve_state(), _patch_render_tile():
            if self._overrides_render and not agent_pov:
                vars(env).update(render_mode="rgb_array", highlight=False, tile_size=size)
                frame = self._outermost.render()
            if not isinstance(frame, np.ndarray):
                frame = env.get_frame(highlight=agent_pov, tile_size=size, agent_pov=agent_pov)
        if np.ndim(frame) != 3 or np.shape(frame)[2] != 3:
            raise UnsupportedError(f"{type(env).__name__} must render shape (H, W, 3), got {np.shape(frame)}")
        return np.array(frame, np.uint8)

    def render_frame(self, size: int) -> np.ndarray:
        if (tiles := self._get_board_tiles(size)) is None:
            return self._render_with_env(size)
        width = self._env.grid.width
        frame = np.empty((len(tiles) // width, size, width, size, 3), np.uint8)
        for index, tile in enumerate(tiles):
            frame[index // width, :, index % width] = tile.pixels
        return frame.reshape(-1, width * size, 3)

    def render_stored_image(self, size: int) -> stored_images.StoredImage:
        if (tiles := self._get_board_tiles(size)) is None:
            return stored_images.encode_frame(self._render_with_env(size), size)
        width, height = int(self._env.grid.width), int(self._env.grid.height)
        return stored_images.encode_tiles([tile.packed for tile in tiles], width * size, height * size, size)

    def render_egocentric(self, size: int | None = None) -> np.ndarray:
        size = size or egocentric.get_default_tile_size(self._env.agent_view_size)
        return self._render_with_env(size, agent_pov=True)
