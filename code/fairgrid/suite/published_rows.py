"""Compares the rows of the published DoorKey dataset with `doorkey-8x8`, which is then used in its place."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fairgrid.errors import InputError
from fairgrid.files import read_lines
from fairgrid.suite.manifest import MANIFEST, ROW_FILES, SPLITS
from fairgrid.suite.published import has_doorkey_rows, load_doorkey_release
from fairgrid.suite.release import list_files
from fairgrid.suite.row_checks import RowCheckOptions, RowOrderChecker, check_rows
from fairgrid.suite.shipped import DATA_DIRECTORY, find_release_root
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import Task, encode_canonical_row, parse_task, select_known_metadata
from fairgrid.suite.verify import MAX_PROBLEMS, VerificationResult, verify_suite
from fairgrid.worlds.solver import require_solver

_SPLIT_NAMES = {"train": ("train", "training"), "validation": ("validation", "evaluation", "eval", "test")}


def _require_doorkey_release() -> Suite:
    if (suite := load_doorkey_release()) is None:
        raise InputError("cannot check the published rows: this copy of fairgrid lacks doorkey-8x8")
    return suite


class _PublishedRowFile:
    """A row file of the published dataset, with the rows that it must contain."""

    def __init__(self, release: Suite, directory: Path, name: str) -> None:
        self.release, self.name, self.path = release, name, directory / ROW_FILES[name]
        rows = release[name] if name in SPLITS else release.candidates
        self.expected_lines = dict(zip(rows.task_ids, rows.lines, strict=True))
        self.task_ids_by_line = {line: task_id for task_id, line in self.expected_lines.items()}

    def _check_line(self, line: bytes, location: str) -> tuple[str, str | None]:
        """Return the task id in `line`, and an error message unless `line` is that task's row."""
        if line in self.task_ids_by_line:
            return self.task_ids_by_line[line], None
        task = parse_task(line, location)
        task_id = str(task.metadata.get("task_id"))
        # The file determines the split. The author's split labels, also in `candidates`, are unknown.
        if self.name in SPLITS and task.metadata.get("split") not in _SPLIT_NAMES[self.name]:
            return task_id, f"the row is marked {task.metadata.get('split')}, not {self.name}"
        expected_line = self.expected_lines.get(task_id)
        expected_task = parse_task(expected_line, "") if expected_line else None
        task.metadata["split"] = expected_task.metadata["split"] if expected_task else "reserved"
        row = encode_canonical_row(self.release.world, task)
        return task_id, None if row == expected_line else self._describe_mismatch(row, task, expected_task)

    def _describe_mismatch(self, row: bytes, task: Task, expected_task: Task | None) -> str:
        world = self.release.world
        solution = []
        with suppress(InputError):  # `check_rows` reports an invalid state
            world.validate_state(task.initial_state)
            path = require_solver(world).solve(task.initial_state) or []
            solution = [world.spec.native_actions[action] for action in path]
        ((_, result),) = check_rows(RowCheckOptions(world, False, "cached"), [(0, row, solution)])
        if isinstance(result, str):
            return result
        if expected_task is None:
            return f"task {task.task_id[:12]} is not one of the published rows of this file"
        actual = select_known_metadata(world, task.metadata)
        key = next(key for key, value in expected_task.metadata.items() if repr(actual[key]) != repr(value))
        return f"{key} is {actual[key]}, but the published row has {expected_task.metadata[key]}"

    def check(self) -> Iterator[str]:
        order = RowOrderChecker(self.path, is_sorted=self.name in SPLITS)  # unknown for `candidates`
        try:
            for line_number, line in read_lines(self.path):
                task_id, row_problem = self._check_line(line, f"{self.path}:{line_number}")
                order_problem = order.add_row(task_id, line_number)
                if problem := row_problem or order_problem:
                    yield f"{self.path}:{line_number}: {problem}"
            yield from order.check_missing(self.expected_lines)
        except InputError as error:
            yield str(error)


def open_published_dataset(directory: Path) -> Suite:
    """Return `doorkey-8x8` if both splits in `directory` have its rows; otherwise raise InputError."""
    release = _require_doorkey_release()
    for name in SPLITS:
        for problem in _PublishedRowFile(release, directory, name).check():
            raise InputError(f"{problem} (with no {MANIFEST}, this is read as the published DoorKey rows)")
    return release


def verify_published_dataset(directory: Path, **options: Any) -> VerificationResult:
    """Check the row files against `doorkey-8x8`, verify that suite, and list the other files as unchecked."""
    release, root = _require_doorkey_release(), find_release_root(directory) or directory
    names = [name for name in ROW_FILES if name in SPLITS or has_doorkey_rows(directory / ROW_FILES[name])]
    files = [_PublishedRowFile(release, directory, name) for name in names]
    problems = [problem for file in files for problem in itertools.islice(file.check(), MAX_PROBLEMS // 4)]
    result = VerificationResult("", problems) if problems else verify_suite(release.directory, **options)
    prefix = "" if root == directory else f"{DATA_DIRECTORY}/"
    result.folder, result.row_files = str(directory), [prefix + file.path.name for file in files]
    result.unchecked = [name for name in list_files(root) if name not in result.row_files]
    return result
