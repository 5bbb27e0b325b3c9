"""The manifest, `suite.json`: a suite's world, its build inputs and the hashes of its rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fairgrid.errors import InputError
from fairgrid.files import read_json
from fairgrid.suite.tasks import compute_sha256
from fairgrid.worlds.base import World, encode_canonical_json
from fairgrid.worlds.registry import load_world

FORMAT = 1
MANIFEST = "suite.json"
PROVENANCE = "provenance.json"
SOLUTIONS = "reference-solutions.audit-only.json"
STAGING_DIRECTORY = ".fairgrid-journal"  # of an unfinished build
SPLITS = ("train", "validation")
ROW_FILES = {"candidates": "candidates.jsonl", "train": "train.jsonl", "validation": "evaluation.jsonl"}

Holdout = Literal["state", "layout"]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class BuildInputs(msgspec.Struct, frozen=True):
    """The inputs that generated the candidates, stored as `recipe`. Loading a suite never executes them."""

    env: str
    env_args: dict[str, Any]
    seeds: tuple[Count, Count]  # start and stop
    max_steps: int | None


class RowFileInfo(msgspec.Struct):
    """The row count and hash of one row file."""

    count: Count
    sha256: str  # of the canonical lines, uncompressed


class Manifest(msgspec.Struct):
    """The content of `suite.json`."""

    format: int
    world: str
    world_config: dict[str, Any]
    recipe: BuildInputs
    holdout: Holdout
    compressed: bool
    rows: dict[Literal["candidates", "train", "validation"], RowFileInfo]

    @property
    def digest(self) -> str:
        """The hash of the world and of every row, independent of compression."""
        content = msgspec.to_builtins([self.world, self.world_config, self.rows])
        return compute_sha256(encode_canonical_json(content))

    def get_row_filename(self, name: str) -> str:
        return get_row_filename(name, self.compressed)

    def get_row_info(self, name: str) -> RowFileInfo:
        return self.rows[name]  # type: ignore[index]

    @property
    def selection_filename(self) -> str:
        return f"evaluation-{self.rows['validation'].count}.selection.json"

    @property
    def filenames(self) -> list[str]:
        """The names of all files of the suite except its checksums."""
        row_filenames = map(self.get_row_filename, ROW_FILES)
        return [*row_filenames, self.selection_filename, SOLUTIONS, PROVENANCE, MANIFEST]


class _FormatHeader(msgspec.Struct):
    format: int


def get_row_filename(name: str, compressed: bool) -> str:
    """Return the file name for the rows of `name`, a split or "candidates"."""
    return ROW_FILES[name] + (".gz" if compressed else "")


def encode_solutions(solutions: Mapping[str, Sequence[int]]) -> bytes:
    """Encode `solutions` as a JSON object with one task per line, sorted by task id."""
    encode = msgspec.json.encode
    lines = (b"\n%b:%b" % (encode(key), encode(list(solutions[key]))) for key in sorted(solutions))
    return b"{%b\n}\n" % b",".join(lines)


def read_manifest(directory: Path) -> tuple[Manifest, World]:
    """Read and validate the manifest in `directory`, and return it with its world."""
    path = directory / MANIFEST
    if (version := read_json(path, _FormatHeader).format) != FORMAT:
        raise InputError(f"{path}: format must be {FORMAT}, got {version}; upgrade fairgrid")
    manifest: Manifest = read_json(path, Manifest)
    if missing := ROW_FILES.keys() - manifest.rows.keys():
        raise InputError(f"{path}: `rows` is missing the keys {', '.join(sorted(missing))}")
    try:
        return manifest, load_world(manifest.world, manifest.world_config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
