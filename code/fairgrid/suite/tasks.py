"""Tasks, their hashes, and their encoding as rows."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from fairgrid.files import convert_to_type, parse_json
from fairgrid.worlds.base import SimilarityLevel, State, World, encode_canonical_json

Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
Assignment = Literal["train", "validation", "reserved"]
# The encoded state, the metadata, and the solution as native action ids (empty if the world has no solver).
EncodedTask = tuple[bytes, dict[str, Any], Sequence[int]]


class Metadata(msgspec.Struct):
    """The metadata keys of every task. A world adds its own `metadata_type`; other keys are ignored."""

    task_id: Sha256
    split_group_id: Sha256
    image_sha256: Sha256
    protocol: str
    seed: Annotated[int, msgspec.Meta(ge=0)]  # the lowest that gives this state
    shortest_length: Annotated[int, msgspec.Meta(ge=1)] | None  # None where it is not known
    split: Assignment


class LengthBounds(msgspec.Struct):
    """Additional metadata keys in a world whose solver cannot always prove a solution shortest."""

    exact: bool  # whether the two bounds meet; if not, `shortest_length` is None
    lower_bound: Annotated[int, msgspec.Meta(ge=0)]
    best_length: Annotated[int, msgspec.Meta(ge=1)]  # of the reference solution


class Task(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An initial state with its metadata: one row of a suite."""

    initial_state: State
    metadata: dict[str, Any]

    @property
    def task_id(self) -> str:
        return self.metadata["task_id"]

    @property
    def exact(self) -> bool:
        """Whether the reference solution is proved to be a shortest win."""
        return self.metadata["shortest_length"] is not None


def compute_sha256(content: bytes) -> str:
    """Return the hexadecimal SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()


def compute_task_id(world: World, state: State) -> str:
    """Return the SHA-256 of the canonical encoding of `state`."""
    return compute_sha256(world.encode_state(state))


def compute_similarity_id(world: World, state: State, level: SimilarityLevel) -> str:
    """Return a hash that is equal for states that are equivalent at the similarity `level`."""
    return compute_sha256(world.get_similarity_key(state, level))


def compute_scene_id(world: World, state: State) -> str:
    """Return the similarity id of `state` at the level "scene"."""
    return compute_sha256(world.get_similarity_key(state, "scene"))


def has_length_bounds(world: World) -> bool:
    """Return whether the rows of `world` have the keys of `LengthBounds`."""
    return world.solver is not None and not world.solver.always_exact


def get_metadata_types(world: World) -> tuple[type[msgspec.Struct], ...]:
    """Return the structs whose fields together form the metadata of a row of `world`."""
    return Metadata, *[LengthBounds] * has_length_bounds(world), world.columns.metadata_type


def make_length_metadata(world: World, length: int | None, lower_bound: int | None) -> dict[str, Any]:
    """Return the length keys of a row, given its solution's `length` and a proved `lower_bound`."""
    exact = length == lower_bound
    bounds = {"exact": exact, "lower_bound": lower_bound, "best_length": length}
    return {"shortest_length": length if exact else None} | (bounds if has_length_bounds(world) else {})


def get_solution_length(metadata: dict[str, Any]) -> int | None:
    """Return the length of the reference solution, shortest or not, or None if the world has no solver."""
    return metadata["shortest_length"] or metadata.get("best_length")


def parse_task(line: bytes, location: str) -> Task:
    """Decode one row. `location` is the prefix of any error message."""
    return parse_json(line, location, Task)


def validate_metadata(world: World, metadata: dict[str, Any]) -> None:
    """Raise InputError unless `metadata` has every key that `world` requires, with a valid value."""
    for metadata_type in get_metadata_types(world):
        convert_to_type(metadata, metadata_type, "metadata")


def encode_row(encoded_state: bytes, metadata: dict[str, Any]) -> bytes:
    """Return the JSON line of a task, without a newline."""
    return b'{"initial_state":%b,"metadata":%b}' % (encoded_state, encode_canonical_json(metadata))


def select_known_metadata(world: World, metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `metadata` restricted to the keys that `world` defines, with None for a missing one."""
    structs = get_metadata_types(world)
    return {key: metadata.get(key) for struct in structs for key in struct.__struct_fields__}


def encode_canonical_row(world: World, task: Task) -> bytes:
    """Return the row as a build writes it, whatever its stored spacing, key order or extra metadata."""
    return encode_row(world.encode_state(task.initial_state), select_known_metadata(world, task.metadata))
