"""Credit grades for a report, computed or read from the output of `fairgrid credit --json`."""

import codecs
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from fairgrid.credit.grades import YOURS, PolicyWarning
from fairgrid.credit.grading import DEFAULT_BASELINES, grade_credit
from fairgrid.errors import LimitError
from fairgrid.files import read_json
from fairgrid.suite.locate import SuiteLike


class _StoredEstimate(msgspec.Struct):
    mean: float
    low: float | None
    high: float | None


class _StoredScores(msgspec.Struct, kw_only=True):
    aim: _StoredEstimate | None = None
    noise: _StoredEstimate | None = None
    sign_agreement: _StoredEstimate | None
    rank_correlation: _StoredEstimate | None
    bias: _StoredEstimate | None
    zero_credit: float
    control: bool = False
    too_few: str | None = None
    undefined: str | None = None
    extra_steps: int = 0


class _StoredGrade(msgspec.Struct):
    target: str
    methods: dict[str, _StoredScores]


class _StoredSummary(msgspec.Struct):
    targets: dict[str, _StoredGrade]
    no_policy_target: str | None = None
    warning: str | None = None


def compute_grades(episodes: Any, suite: SuiteLike, baselines: Sequence[str]) -> dict[str, Any]:
    """Return the grade summary, or one with only a warning if the tasks are too large to grade."""
    try:
        with warnings.catch_warnings(action="ignore", category=PolicyWarning):  # the summary has it
            return grade_credit(episodes, suite, baselines=baselines or DEFAULT_BASELINES).summary()
    except LimitError as error:
        return {"targets": {}, "warning": f"The credit could not be graded: {error}"}


def read_grades(path: Path) -> dict[str, Any] | None:
    """Read a JSON object that has `targets`. Return None for other files, which may be trajectories."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    try:
        fields = msgspec.json.decode(
            path.read_bytes().removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw]
        )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if "targets" not in fields:
        return None
    summary = read_json(path, _StoredSummary)
    # The file's keys are sorted. Restore the policy target and the user's own credit to the front.
    summary.targets = _move_to_front("policy", summary.targets)
    for grade in summary.targets.values():
        grade.methods = _move_to_front(YOURS, grade.methods)
    return msgspec.to_builtins(summary)


def _move_to_front(key: str, entries: dict[str, Any]) -> dict[str, Any]:
    return dict(sorted(entries.items(), key=lambda entry: entry[0] != key))
