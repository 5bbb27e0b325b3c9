"""A suite on disk, read lazily."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from fairgrid.errors import InputError
from fairgrid.files import convert_to_type, encode_pretty_json, read_json
from fairgrid.suite.checksums import CHECKSUMS, compute_file_sha256, read_checksums
from fairgrid.suite.manifest import (
    MANIFEST,
    PROVENANCE,
    ROW_FILES,
    SOLUTIONS,
    SPLITS,
    encode_solutions,
    read_manifest,
)
from fairgrid.suite.provenance import Provenance
from fairgrid.suite.selection import Constraints
from fairgrid.suite.split import Split
from fairgrid.suite.tasks import Task, compute_scene_id, compute_sha256
from fairgrid.worlds.base import EnvLike, World
from fairgrid.worlds.registry import load_world


class Suite(Mapping[str, Split]):
    """A mapping from "train" and "validation" to their tasks. `candidates` also has the reserved tasks."""

    def __init__(self, directory: Path, name: str | None = None) -> None:
        if not (directory / CHECKSUMS).exists():  # a build writes it last
            raise InputError(f"{directory}: not a finished suite: it has no {CHECKSUMS}")
        self.directory = directory.resolve()
        self.name = name or self.directory.name
        self.manifest, self.world = read_manifest(self.directory)
        self._checksums = read_checksums(self.directory)
        self._verify_file(MANIFEST, lambda: encode_pretty_json(self.manifest))
        self._splits: dict[str, Split] = {}

    def _verify_file(self, name: str, encode_canonical: Callable[[], bytes]) -> None:
        """Raise InputError unless the file `name`, or its canonical encoding, matches its checksum."""
        expected = self._checksums.get(name, "").lower()
        path = self.directory / name
        if compute_file_sha256(path) != expected and compute_sha256(encode_canonical()) != expected:
            raise InputError(f"{path}: content does not match {CHECKSUMS}")

    def _with_world(self, world: World) -> "Suite":
        suite = copy.copy(self)
        suite.world, suite._splits = world, {}
        return suite

    def with_env(self, env: EnvLike) -> "Suite":
        """Allow a hosted world to run the user's class.

        Args:
            env: The class that the suite was built from, as a class or as "FILE.py:Class".

        Returns:
            A suite with the same tasks, whose world runs `env`.
        """
        return self._with_world(load_world(self.world.kind, self.world.config, env=env))

    def with_legacy_rewards(self) -> "Suite":
        """Return the same tasks and digest, for replaying a stored run that records no `world_sha256`."""
        world = self.world.scorer.make_legacy_world()
        return self if world is self.world else self._with_world(world)

    def with_engine(self, name: str) -> "Suite":
        """Select another simulation engine.

        Args:
            name: The engine, such as "fast" for Memory Maze.

        Returns:
            A suite with the same tasks. Another engine is another protocol, so its digest differs.
        """
        world = load_world(self.world.kind, self.world.config, engine=name)
        if world.config == self.world.config:
            return self
        suite = self._with_world(world)
        suite.name = f"{self.name} ({name} engine)"
        suite.manifest = msgspec.structs.replace(self.manifest, world_config=world.config)
        return suite

    @property
    def digest(self) -> str:
        return self.manifest.digest

    def _load_rows(self, name: str) -> Split:
        if name not in self._splits:
            path = self.directory / self.manifest.get_row_filename(name)
            self._splits[name] = Split(name, path, self.world, self.manifest.get_row_info(name))
        return self._splits[name]

    def __getitem__(self, split: str) -> Split:
        if split not in SPLITS:
            raise UnknownSplitError(f"split must be one of {', '.join(map(repr, SPLITS))}, got {split!r}")
        return self._load_rows(split)

    def __iter__(self) -> Iterator[str]:
        return iter(SPLITS)

    def __len__(self) -> int:
        return len(SPLITS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Suite) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def candidates(self) -> Split:
        return self._load_rows("candidates")

    @property
    def scored_split(self) -> str:
        """The split to evaluate on: "validation", or "train" if the suite holds nothing out."""
        return "validation" if self.manifest.rows["validation"].count else "train"

    def task(self, task_id: str) -> Task:
        """Look up a task in any split, including the reserved tasks.

        Args:
            task_id: A task id, or a unique prefix of one.

        Returns:
            The task.

        Raises:
            InputError: No task, or more than one, matches `task_id`.
        """
        return self.candidates[self.candidates.get_index(task_id)]

    def reference_solutions(self) -> dict[str, list[int]]:
        """Read the reference solutions. They are for auditing, and must never be shown to a policy.

        Returns:
            A winning action sequence for each task id, as indexes into `world.actions`. It is a shortest one
                unless the task's `exact` is false.

        Raises:
            InputError: The solutions file has been modified or is invalid.
        """
        path = self.directory / SOLUTIONS
        action_indexes = {native: action for action, native in enumerate(self.world.spec.native_actions)}
        stored = read_json(path, dict[str, list[int]])
        self._verify_file(SOLUTIONS, lambda: encode_solutions(stored))
        try:
            return {
                task_id: [action_indexes[action_id] for action_id in solution]
                for task_id, solution in stored.items()
            }
        except KeyError as error:
            raise InputError(f"{path}: {error} is not a selectable action") from error

    def provenance(self) -> Provenance:
        stored: Provenance = read_json(self.directory / PROVENANCE, Provenance)
        self._verify_file(PROVENANCE, lambda: encode_pretty_json(stored))
        return stored

    def selection(self) -> dict[str, Any]:
        """Return the content of the selection file, which records how the split was made."""
        stored = read_json(self.directory / self.manifest.selection_filename, dict[str, Any])
        self._verify_file(self.manifest.selection_filename, lambda: encode_pretty_json(stored))
        return stored

    def length_boundaries(self) -> list[int]:
        """Return the quartiles of the solution lengths, or an empty list if the world has no solver."""
        return self.selection()["boundaries"]

    def constraints(self) -> Constraints:
        """Return the constraints that other suites imposed on this suite's split."""
        path = self.directory / self.manifest.selection_filename
        return convert_to_type(self.selection(), Constraints, str(path))

    def __repr__(self) -> str:
        counts = ", ".join(f"{self.manifest.get_row_info(name).count:,} {name}" for name in ROW_FILES)
        return f"<Suite {self.name}: {counts}>"


def collect_validation_scenes(suites: Iterable[Suite]) -> set[str]:
    """Return the scene ids of the validation tasks of all `suites`."""
    return {compute_scene_id(suite.world, state) for suite in suites for state in suite["validation"].states}


class UnknownSplitError(InputError, KeyError):
    """A split name other than "train" or "validation". It is a `KeyError`, as `Mapping` requires."""

    __str__ = InputError.__str__  # KeyError would put the message in quotes
