"""Detects the type of a path given to `report`, and reads it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fairgrid.errors import InputError
from fairgrid.evaluation.runs import log as run_log
from fairgrid.oracle.trajectories import Numbers
from fairgrid.reports.conditions import get_conditions
from fairgrid.reports.episodes import EvaluationResult
from fairgrid.reports.grades import read_grades
from fairgrid.reports.naming import LabelSource, get_short_names, resolve_labels
from fairgrid.reports.run_directories import RunDirectoryResult
from fairgrid.reports.trajectory_files import load_split_results
from fairgrid.suite.locate import SuiteLike
from fairgrid.worlds.base import EnvLike


class Source(NamedTuple):
    """A path to report on, with its display name and the labels that the caller adds."""

    name: str
    path: Path
    labels: Mapping[str, Any]


class ProbeSummary(dict[str, Any]):
    """The summary of a probe run."""


class GradeSummary(dict[str, Any]):
    """The summary that `fairgrid credit --json` printed."""


def list_sources(paths: Sequence[Path], labels: LabelSource) -> list[Source]:
    """Name and label `paths`, and replace each training directory with its finished evaluations."""
    sources = []
    for name, path, extra in zip(get_short_names(paths), paths, resolve_labels(paths, labels), strict=True):
        if not (path / "training.json").is_file():
            sources.append(Source(name, path, extra))
            continue
        runs = [summary.parent for summary in path.glob(f"evaluations/step-*/{run_log.SUMMARY_FILE}")]
        if not runs:
            raise InputError(
                f"{path}: a training directory with no evaluations/step-*/{run_log.SUMMARY_FILE} yet"
            )
        runs.sort(key=lambda run: (len(run.name), run.name))  # numeric order, with or without zero padding
        sources += [Source(f"{name}/{run.name}", run, extra) for run in runs]
    return sources


def read_source(
    path: Path, suite: SuiteLike | None, env: EnvLike | None, numbers: Numbers | None
) -> list[EvaluationResult] | ProbeSummary | GradeSummary:
    """Read a run directory, a probe run, saved credit grades or a trajectory file."""
    if not path.exists():
        raise InputError(f"{path}: no such run directory or trajectory file")
    if directory := _find_run_directory(path):
        settings = run_log.read_settings(directory)
        if settings.kind != "probe":
            return [RunDirectoryResult(directory, suite, env)]
        from fairgrid.evaluation.probes.summary import read_probe

        return ProbeSummary(get_conditions(settings) | read_probe(directory, suite, env))
    if path.is_dir() and (inner := next(path.glob(f"**/{run_log.SETTINGS_FILE}"), None)):
        raise InputError(
            f"{path}: not a run directory, but it contains some, such as {inner.parent}; pass each one"
        )
    if grades := read_grades(path):
        return GradeSummary(grades)
    return load_split_results(path, suite, env, numbers)


def read_stored_labels(path: Path) -> dict[str, Any]:
    """Return the labels that a run stores, without replaying it. Other sources have none."""
    directory = _find_run_directory(path)
    return dict(run_log.read_settings(directory).labels) if directory else {}


def _find_run_directory(path: Path) -> Path | None:
    """Return the run directory that `path` is, or whose settings, log or summary it is."""
    directory = (
        path.parent
        if path.name in (run_log.SETTINGS_FILE, run_log.EPISODES_FILE, run_log.SUMMARY_FILE)
        else path
    )
    return directory if (directory / run_log.SETTINGS_FILE).exists() else None
