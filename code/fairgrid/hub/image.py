"""A lazy image column, which stores states and renders each one when it is read."""

import functools
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import datasets
import msgspec
import PIL.Image

from fairgrid.errors import MissingDependencyError
from fairgrid.hub import materialize
from fairgrid.hub.array_image import ArrayImage
from fairgrid.worlds.base import State, World
from fairgrid.worlds.registry import load_world

# A cell has three lines: this header, the world's identity and the state. The 1 is a format version.
_CELL_HEADER = b"fairgrid-state-1\n"


@functools.lru_cache(64)
def _load_cell_world(identity: bytes) -> World:
    return load_world(*msgspec.json.decode(identity, type=tuple[str, dict[str, Any]]))


def image_cell(world: World, state: State) -> dict[str, Any]:
    """Encode a state as a cell of a `StateImage` column.

    Args:
        world: The world of the state, such as `suite.world`.
        state: Any valid state of `world`.

    Returns:
        The cell, which is rendered when it is read.
    """
    return {"bytes": b"%b%b\n%b" % (_CELL_HEADER, world.identity, msgspec.json.encode(state)), "path": None}


def _parse_cell(cell: Any) -> tuple[World, State] | None:
    content = cell.get("bytes") if isinstance(cell, dict) else None
    if not (content and content.startswith(_CELL_HEADER)):
        return None
    _, identity, state = content.split(b"\n", 2)
    return _load_cell_world(identity), msgspec.json.decode(state)


@dataclass
class StateImage(datasets.Image, materialize.LazyFeature):
    """An image feature that renders an `image_cell` on access, and decodes other cells as `datasets.Image`.

    Each cell identifies its world, so one feature serves all worlds. When the rows are saved, converted, cast
    or joined with others, the column becomes a plain `datasets.Image` column of PNGs.
    """

    _type: str = field(default="StateImage", init=False, repr=False)

    def __post_init__(self) -> None:
        try:
            _register_feature()
            materialize.install_wrappers()
        except AttributeError as error:
            raise MissingDependencyError(
                f"lazy images do not work with datasets {datasets.__version__} ({error}): "
                "load with lazy=False, or install the version in fairgrid's constraints.txt"
            ) from error

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Initialize after unpickling, which may create the first lazy column of a worker process."""
        self.__dict__ = state
        self.__post_init__()

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> PIL.Image.Image:
        if not (self.decode and (parsed := _parse_cell(value))):
            return super().decode_example(value, token_per_repo_id)
        image = ArrayImage(parsed[0].draw(parsed[1]))
        return image if self.mode in (None, image.mode) else image.convert(self.mode)

    def materialize_feature(self) -> datasets.Image:
        return datasets.Image(self.mode, self.decode)

    def materialize_cell(self, cell: Any) -> Any:
        parsed = _parse_cell(cell)
        return {"bytes": parsed[0].encode_png(parsed[1]), "path": None} if parsed else cell


@functools.cache
def _register_feature() -> None:
    with warnings.catch_warnings(action="ignore"):  # `datasets` calls registration experimental
        datasets.features.features.register_feature(StateImage, "StateImage")


# This runs within `import datasets`, which must not fail. `StateImage()` reports the error.
with suppress(AttributeError):
    _register_feature()
