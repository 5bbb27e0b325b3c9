"""Checks of a single row, and of its position in a file."""

import bisect
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from fairgrid.errors import CheckError, InputError
from fairgrid.gc_control import disable_gc
from fairgrid.suite import tasks
from fairgrid.suite.selection import Candidate, make_candidate
from fairgrid.suite.tasks import Task
from fairgrid.worlds.base import VerificationLevel, World


class RowCheckOptions(NamedTuple):
    """The world to check rows against, and how thoroughly to check them."""

    world: World
    bfs: bool
    level: VerificationLevel


class VerifiedRow(NamedTuple):
    """The summary of a row that passed its checks."""

    candidate: Candidate
    split: str
    fingerprint: bytes  # of the canonical row
    is_inexact: bool  # whether its solution is not proved shortest


def compute_fingerprint(row: bytes) -> bytes:
    """Return a 16-byte hash of `row`."""
    return hashlib.sha256(row).digest()[:16]


def _check_field(task: Task, key: str, expected: object, source: str) -> None:
    if task.metadata[key] != expected:
        raise CheckError(f"{key} is {task.metadata[key]}, but {source} {expected}")


def _check_solution(options: RowCheckOptions, task: Task, solution: Sequence[int] | None) -> list[int] | None:
    """Check the solution and its recorded lengths, and return the actions to replay if `options.bfs`."""
    world, state = options.world, task.initial_state
    if not world.solver:
        _check_field(task, "shortest_length", None, "in this world it is")
        return None
    if solution is None:
        raise CheckError("the task has no reference solution")
    has_bounds = tasks.has_length_bounds(world)
    if options.bfs:
        win = world.solver.best_win(state)
        if not has_bounds:
            _check_field(task, "shortest_length", win and len(win.actions), "search finds")
        elif win and task.metadata["lower_bound"] > win.lower_bound:  # a later solver may prove more
            _check_field(task, "lower_bound", win.lower_bound, "search proves only")
    length_key = "best_length" if has_bounds else "shortest_length"
    _check_field(task, length_key, len(solution), "the reference solution's length is")
    if has_bounds:
        lower_bound = min(task.metadata["lower_bound"], len(solution))
        for key, value in tasks.make_length_metadata(world, len(solution), lower_bound).items():
            _check_field(task, key, value, "the bounds give")
    if len(solution) > state["max_steps"] - state["step_count"]:
        raise CheckError(f"the reference solution has {len(solution)} actions, more than max_steps allows")
    if invalid_actions := set(solution).difference(world.spec.native_actions):
        raise CheckError(f"the reference solution has the unselectable action {min(invalid_actions)}")
    return [world.spec.native_actions.index(action) for action in solution] if options.bfs else None


def _check_row(options: RowCheckOptions, line: bytes, solution: Sequence[int] | None) -> VerifiedRow:
    world = options.world
    task = msgspec.json.decode(line, type=Task)
    tasks.validate_metadata(world, task.metadata)
    state = task.initial_state
    encoded_state = world.encode_state(state)
    _check_field(task, "task_id", tasks.compute_sha256(encoded_state), "the state hashes to")
    world.validate_state(state)
    world.verifier.check_origin(state, task.metadata["seed"])
    group_id = tasks.compute_similarity_id(world, state, "group")
    _check_field(task, "split_group_id", group_id, "the state's group hashes to")
    _check_field(task, "protocol", world.protocol, "the suite's is")
    for key, value in world.columns.get_metadata(state).items():
        _check_field(task, key, value, "the state has")
    image_sha256 = world.verifier.certify(state, _check_solution(options, task, solution), options.level)
    _check_field(task, "image_sha256", image_sha256, "its frame hashes to")
    metadata = tasks.select_known_metadata(world, task.metadata)
    fingerprint = compute_fingerprint(tasks.encode_row(encoded_state, metadata))
    is_inexact = tasks.has_length_bounds(world) and not task.exact
    return VerifiedRow(make_candidate(world, task), task.metadata["split"], fingerprint, is_inexact)


@disable_gc()
def check_rows(
    options: RowCheckOptions, rows: Sequence[tuple[int, bytes, list[int] | None]]
) -> list[tuple[int, VerifiedRow | str]]:
    """Check (line number, line, solution) triples; return each line number with a summary or an error."""
    results: list[tuple[int, VerifiedRow | str]] = []
    for line_number, line, solution in rows:
        try:
            results.append((line_number, _check_row(options, line, solution)))
        except (InputError, CheckError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            results.append((line_number, str(error)))
    return results


class RowOrderChecker:
    """Finds repeated, unsorted and missing rows in one file."""

    def __init__(self, path: Path, is_sorted: bool = True) -> None:
        self.path, self.line_numbers = path, dict[str, int]()
        self._is_sorted, self._previous_id = is_sorted, ""

    def add_row(self, task_id: str, line_number: int) -> str | None:
        """Record a row, and return an error message if it is repeated or out of order."""
        previous_id, self._previous_id = self._previous_id, task_id
        if (first_line_number := self.line_numbers.setdefault(task_id, line_number)) != line_number:
            return f"task {task_id[:12]} is repeated from line {first_line_number}"
        is_unsorted = self._is_sorted and task_id < previous_id
        return f"task {task_id[:12]} is out of order: rows are sorted by task_id" if is_unsorted else None

    def check_missing(self, expected_ids: Iterable[str]) -> Iterator[str]:
        """Yield an error message for each id that was not added, at the line where its row belongs."""
        present_ids = sorted(self.line_numbers)
        for task_id in sorted(set(expected_ids).difference(present_ids)):
            index = bisect.bisect(present_ids, task_id)
            line_number = self.line_numbers[present_ids[index - 1]] + 1 if index else 1
            yield f"{self.path}:{line_number}: task {task_id[:12]} is missing from this line"
