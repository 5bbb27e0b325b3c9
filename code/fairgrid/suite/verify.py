"""Verifies a suite directory offline."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fairgrid.errors import InputError
from fairgrid.files import convert_to_type, read_json, read_lines
from fairgrid.progress import make_progress_bar
from fairgrid.suite import provenance
from fairgrid.suite.checksums import check_checksums
from fairgrid.suite.manifest import (
    MANIFEST,
    PROVENANCE,
    ROW_FILES,
    SOLUTIONS,
    SPLITS,
    Manifest,
    read_manifest,
)
from fairgrid.suite.row_checks import (
    RowCheckOptions,
    RowOrderChecker,
    VerifiedRow,
    check_rows,
    compute_fingerprint,
)
from fairgrid.suite.selection import BY_SCENE, Constraints, count_leaked_tasks, select_split
from fairgrid.suite.split import compute_rows_sha256, parse_task_id
from fairgrid.suite.tasks import encode_canonical_row, parse_task, select_known_metadata
from fairgrid.suite.workers import Workers, iter_chunks
from fairgrid.suite.writer import make_selection_record
from fairgrid.worlds.base import EnvLike
from fairgrid.worlds.registry import load_world

MAX_PROBLEMS = 40


@dataclass
class VerificationResult:
    """The result of verifying one suite. Field names are keys of `fairgrid verify --json`."""

    folder: str
    problems: list[str]  # each names a file, a line if it has one, and the cause
    digest: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    boundaries: list[int] = field(default_factory=list)
    upstream: str | None = None  # what was checked against the world's upstream project
    inexact: int = 0  # tasks whose reference solution is not proved shortest
    # Only for the published dataset, where there are no checksums: the files that were checked, and the rest.
    row_files: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _try_parse_task_id(line: bytes) -> str:
    try:
        return parse_task_id(line, "")
    except InputError:
        return ""  # `check_rows` reports the error


class _SuiteVerifier:
    def __init__(
        self, directory: Path, manifest: Manifest, options: RowCheckOptions, workers: Workers
    ) -> None:
        self.directory, self.manifest, self.options, self.workers = directory, manifest, options, workers
        self.world = options.world
        self.paths = {name: directory / self.manifest.get_row_filename(name) for name in ROW_FILES}
        self.solutions: dict[str, list[int]] = {}
        self.rows_by_id: dict[str, VerifiedRow] = {}  # the valid candidates
        self.order = RowOrderChecker(self.paths["candidates"])
        self.is_complete = False  # whether every candidate is present and valid
        self.expected_splits: Mapping[str, str] = {}
        self.record: dict[str, Any] = {}
        self.warnings: list[str] = []

    def run_checks(self) -> Iterator[str]:
        stages: list[Callable[[], Iterator[str]]] = [
            self._check_candidates,
            self._check_assignments,
            *(partial(self._check_split, name) for name in SPLITS),
            self._check_provenance,
            self._check_selection_file,
            lambda: check_checksums(self.directory, self.manifest.filenames),
        ]
        for stage in stages:
            try:
                yield from itertools.islice(stage(), MAX_PROBLEMS // 4)
            except InputError as error:
                yield str(error)

    def _check_candidates(self) -> Iterator[str]:
        path = self.paths["candidates"]
        self.solutions = solutions = read_json(self.directory / SOLUTIONS, dict[str, list[int]])
        rows = ((number, line, solutions.get(_try_parse_task_id(line))) for number, line in read_lines(path))
        is_valid = True
        with make_progress_bar("Verifying", self.manifest.rows["candidates"].count) as bar:
            for results in self.workers.map(check_rows, self.options, iter_chunks(rows, 64)):
                bar.update(len(results))
                for line_number, result in results:
                    problem = result if isinstance(result, str) else None
                    if isinstance(result, VerifiedRow):
                        problem = self.order.add_row(result.candidate.task_id, line_number)
                        self.rows_by_id.setdefault(result.candidate.task_id, result)
                    if problem:
                        is_valid = False
                        yield f"{path}:{line_number}: {problem}"
        if is_valid:
            yield from self.order.check_missing(solutions)
        self.is_complete = is_valid and solutions.keys() <= self.rows_by_id.keys()
        if self.is_complete:
            yield from self._check_row_hash("candidates", len(self.rows_by_id))

    def _locate_candidate(self, task_id: str) -> str:
        return f"{self.order.path}:{self.order.line_numbers[task_id]}"

    def _check_assignments(self) -> Iterator[str]:
        if not self.is_complete:
            return
        candidates = [row.candidate for row in self.rows_by_id.values()]
        path = self.directory / self.manifest.selection_filename
        stored = read_json(path, dict[str, Any])
        size, holdout = self.manifest.rows["validation"].count, self.manifest.holdout
        constraints = convert_to_type(stored, Constraints, str(path))
        try:
            selection = select_split(
                self.world, candidates, size, holdout, constraints, by_scene=BY_SCENE in stored
            )
        except InputError as error:
            raise InputError(f"{self.directory / MANIFEST}: {error}") from error
        self.record, self.expected_splits = make_selection_record(selection, self.manifest), selection.splits
        if leaked_count := count_leaked_tasks(selection):
            self.warnings.append(
                f"{leaked_count:,} validation tasks share a scene or an image with training; "
                f"`fairgrid select {self.directory} --out DIR` writes a split without that leak"
            )
        for task_id, row in self.rows_by_id.items():
            if row.split != (expected := self.expected_splits[task_id]):
                yield f"{self._locate_candidate(task_id)}: split is {row.split}, expected {expected}"

    def _check_split(self, name: str) -> Iterator[str]:
        order, is_valid = RowOrderChecker(path := self.paths[name]), True
        for line_number, line in read_lines(path):
            order_problem = order.add_row(task_id := _try_parse_task_id(line), line_number)
            problem = self._compare_with_candidate(task_id, line) or order_problem
            if (expected := self.expected_splits.get(task_id, name)) != name:
                problem = f"task {task_id[:12]} is in the wrong split: selection gives {expected}"
            if problem:
                is_valid = False
                yield f"{path}:{line_number}: {problem}"
        expected_ids = {task_id for task_id, split in self.expected_splits.items() if split == name}
        yield from order.check_missing(expected_ids)
        if is_valid and expected_ids <= order.line_numbers.keys():
            yield from self._check_row_hash(name, len(order.line_numbers))

    def _compare_with_candidate(self, task_id: str, line: bytes) -> str | None:
        """Return an error message unless a split's `line` equals the candidate with its `task_id`."""
        candidate = self.rows_by_id.get(task_id)
        if candidate and compute_fingerprint(line) == candidate.fingerprint:
            return None
        if not candidate and not self.rows_by_id:
            return None  # the candidates could not be read at all, which is already reported
        ((_, result),) = check_rows(self.options, [(0, line, self.solutions.get(task_id))])
        if isinstance(result, str):
            return result
        source = self.paths["candidates"]
        if candidate is None:
            return f"task {task_id[:12]} is not in {source.name}" if self.is_complete else None
        if result.fingerprint == candidate.fingerprint:
            return None
        line_number = self.order.line_numbers[task_id]
        lines = line, next(text for number, text in read_lines(source) if number == line_number)
        actual, expected = (
            select_known_metadata(self.world, parse_task(text, "").metadata) for text in lines
        )
        key = next(key for key in actual if repr(actual[key]) != repr(expected[key]))
        return f"{key} is {actual[key]}, but {source.name}:{line_number} has {expected[key]}"

    def _check_row_hash(self, name: str, count: int) -> Iterator[str]:
        path, expected = self.paths[name], self.manifest.get_row_info(name)
        tasks = (parse_task(line, f"{path}:{line_number}") for line_number, line in read_lines(path))
        encodings = (
            (line for _, line in read_lines(path)),
            map(partial(encode_canonical_row, self.world), tasks),
        )
        if count != expected.count or expected.sha256 not in map(compute_rows_sha256, encodings):
            yield f"{path}: its {count:,} rows differ from the {expected.count:,} that {MANIFEST} records"

    def _check_provenance(self) -> Iterator[str]:
        path, candidates_path = self.directory / PROVENANCE, self.paths["candidates"]
        stored: provenance.Provenance = read_json(path, provenance.Provenance)
        start, stop = self.manifest.recipe.seeds
        seed_range = stored.first_seed, stored.first_seed + len(stored.fates)
        if seed_range != (start, stop) or set(stored.fates) - provenance.STATUS_NAMES.keys():
            yield f"{path}: `fates` must have one valid letter for each of the seeds {start}:{stop}"
        if stored.counts != provenance.count_statuses(stored.fates):
            yield f"{path}: `counts` does not match `fates`"
        statuses = enumerate(stored.fates, stored.first_seed)
        unmatched_seeds = {seed for seed, status in statuses if status == provenance.CANDIDATE}
        for task_id, row in self.rows_by_id.items():
            if (seed := row.candidate.seed) not in unmatched_seeds:
                yield f"{self._locate_candidate(task_id)}: seed {seed} gave no such candidate in {PROVENANCE}"
            unmatched_seeds.discard(seed)
        for seed in sorted(unmatched_seeds) if self.is_complete else ():
            yield f"{candidates_path}: the candidate of seed {seed} is missing, though {PROVENANCE} lists it"

    def _check_selection_file(self) -> Iterator[str]:
        path = self.directory / self.manifest.selection_filename
        stored = read_json(path, dict[str, Any])
        for key, value in self.record.items():
            if stored.get(key) != value:
                yield f"{path}: `{key}` does not match the value recomputed from the candidates"


def verify_suite(
    directory: Path,
    *,
    bfs: bool = False,
    native: bool = False,
    env: EnvLike | None = None,
    workers: int | Workers | None = None,
) -> VerificationResult:
    """Verify the files, rows and split of one suite.

    Args:
        directory: The suite directory.
        bfs: Whether to solve each task again and replay its solution in the upstream env.
        native: Whether to render each frame with the upstream renderer.
        env: The class that a hosted world may run for its checks.
        workers: The number of processes, or a pool. The default is one per core.

    Returns:
        The result, with at most `MAX_PROBLEMS` problems.

    Raises:
        InputError: `bfs` or `native` is set for a hosted world without `env`.
    """
    pool = workers if isinstance(workers, Workers) else Workers(workers)
    try:
        manifest, world = read_manifest(directory)
    except InputError as error:
        return VerificationResult(str(directory), [str(error), *check_checksums(directory, [])])
    world = world if env is None else load_world(world.kind, world.config, env=env)
    if not world.spec.is_runnable and (bfs or native):
        raise InputError(f"{directory}: --bfs and --native run a hosted world's class, so name it with --env")
    options = RowCheckOptions(world, bfs, "native" if native else "fresh")
    verifier = _SuiteVerifier(directory, manifest, options, pool)
    problems = list(dict.fromkeys(verifier.run_checks()))[:MAX_PROBLEMS]
    return VerificationResult(
        str(directory),
        problems,
        manifest.digest,
        verifier.record.get("counts", {}),
        verifier.record.get("boundaries", []),
        world.verifier.check_descriptions.get(options.level),
        inexact=sum(row.is_inexact for row in verifier.rows_by_id.values()),
        warnings=verifier.warnings,
    )
