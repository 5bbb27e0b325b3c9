"""One row file of a suite, checked against the manifest before any row is returned."""

import bisect
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import msgspec

from fairgrid.errors import InputError
from fairgrid.files import parse_json, read_lines
from fairgrid.suite.manifest import MANIFEST, SPLITS, RowFileInfo
from fairgrid.suite.tasks import Task, compute_task_id, encode_canonical_row, parse_task, validate_metadata
from fairgrid.worlds.base import State, World


class _IdMetadata(msgspec.Struct):
    task_id: str


class _IdRow(msgspec.Struct):
    metadata: _IdMetadata


def parse_task_id(line: bytes, location: str) -> str:
    """Return the task id in the metadata of a row, without decoding its state."""
    return parse_json(line, location, _IdRow).metadata.task_id


def compute_rows_sha256(lines: Iterable[bytes]) -> str:
    """Return the SHA-256 of `lines`, each followed by a newline."""
    hasher = hashlib.sha256()
    for line in lines:
        hasher.update(line)
        hasher.update(b"\n")
    return hasher.hexdigest()


class Split(Sequence[Task]):
    """A sequence of tasks sorted by id. Each access decodes a new `Task`, which the caller may modify."""

    def __init__(self, name: str, path: Path, world: World, expected: RowFileInfo) -> None:
        self.name, self.path, self._world = name, path, world
        numbered_lines = list(read_lines(path))
        self.lines = [line for _, line in numbered_lines]
        # A row's entry becomes 0 once it has been validated.
        self._unvalidated_line_numbers = [line_number for line_number, _ in numbered_lines]
        if compute_rows_sha256(self.lines) != expected.sha256:
            canonical_rows = itertools.starmap(self._encode_canonical_row, numbered_lines)
            if compute_rows_sha256(canonical_rows) != expected.sha256:
                raise InputError(
                    f"{path}: its {len(self):,} rows differ from the {expected.count:,} that {MANIFEST} "
                    f"records; `fairgrid verify {path.parent}` lists the lines"
                )

    def _encode_canonical_row(self, line_number: int, line: bytes) -> bytes:
        task = parse_task(line, f"{self.path}:{line_number}")
        if compute_task_id(self._world, task.initial_state) != task.metadata.get("task_id"):
            raise InputError(f"{self.path}:{line_number}: the state does not hash to its task_id")
        return encode_canonical_row(self._world, task)

    def __len__(self) -> int:
        return len(self.lines)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if not (line_number := self._unvalidated_line_numbers[index]):
            return parse_task(self.lines[index], "")
        task = parse_task(self.lines[index], f"{self.path}:{line_number}")
        try:
            validate_metadata(self._world, task.metadata)
            self._world.validate_state(task.initial_state)
            self._world.verifier.check_origin(task.initial_state, task.metadata["seed"])
            if self.name in SPLITS and task.metadata["split"] != self.name:
                raise InputError(f"the row is marked {task.metadata['split']}, not {self.name}")
        except InputError as error:
            raise InputError(f"{self.path}:{line_number}: {error}") from error
        self._unvalidated_line_numbers[index] = 0
        return task

    @cached_property
    def task_ids(self) -> list[str]:
        """The task ids, in order."""
        location = str(self.path)
        return [parse_task_id(line, location) for line in self.lines]

    @cached_property
    def base_task_ids(self) -> list[str]:
        """The id of each task's base task, in order. In a suite that is not paired, that is its own id."""
        if not self._world.columns.is_paired:
            return self.task_ids
        return [task.metadata["base_task_id"] for task in self]

    @property
    def states(self) -> Sequence[State]:
        """The initial states, decoded on access."""
        return _StateSequence(self)

    def find_by_prefix(self, prefix: str) -> range:
        """Return the indexes of the tasks whose ids start with `prefix`."""
        prefix, task_ids = prefix.strip().lower(), self.task_ids
        return range(bisect.bisect_left(task_ids, prefix), bisect.bisect_left(task_ids, prefix + "g"))

    def get_index(self, task_id: str) -> int:
        """Return the index of the task with `task_id`, which may be a unique prefix."""
        if not isinstance(task_id, str) or not task_id.strip():
            raise InputError(f"task_id must be a string of hexadecimal digits, got {task_id!r}")
        indexes = self.find_by_prefix(task_id)
        if len(indexes) > 1:
            examples = ", ".join(self.task_ids[index][:12] for index in indexes[:3])
            raise InputError(f"{len(indexes)} task ids start with {task_id!r} ({examples}); give more digits")
        if not indexes:
            raise InputError(f"unknown task {task_id!r}: it is not in {self.name} of {self.path.parent}")
        return indexes[0]

    def __repr__(self) -> str:
        return f"<Split {self.name}: {len(self):,} tasks>"


class _StateSequence(Sequence[State]):
    def __init__(self, split: Split) -> None:
        self._split = split

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: Any) -> Any:
        return self._split[index].initial_state
