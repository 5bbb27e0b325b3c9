"""One result as a flat mapping of metrics, for a trainer's logger."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fairgrid.errors import CheckError, InputError
from fairgrid.oracle.trajectories import Numbers
from fairgrid.reports import formatting
from fairgrid.reports.episodes import EvaluationResult
from fairgrid.reports.report import make_oracle, score_run
from fairgrid.reports.sources import GradeSummary, ProbeSummary, read_source
from fairgrid.reports.trajectory_files import load_split_results
from fairgrid.suite.locate import SuiteLike
from fairgrid.worlds.base import EnvLike

_Metrics = Iterator[tuple[str, float | None]]
_get_cached_oracle = functools.lru_cache(1)(make_oracle)  # a trainer evaluates the same tasks repeatedly


def flat_metrics(
    source: Any,
    suite: SuiteLike | None = None,
    *,
    prefix: str = "",
    env: EnvLike | None = None,
    numbers: Numbers | None = None,
) -> dict[str, float]:
    """Flatten one result into named floats, for `wandb.log`, TensorBoard or MLflow.

    Args:
        source: What `run_eval` or `run_probe` returned, a run directory, a trajectory file, or episodes in
            memory, each with `task_id` and `actions`.
        suite: The suite of the episodes, or of a run whose own suite has moved.
        prefix: A prefix for every key, such as "eval/".
        env: The class, or "FILE.py:Class", that a hosted world may run.
        numbers: Whether a numeric action is an "index" or a "native" id.

    Returns:
        Finite floats under keys such as `success`, `success_low`, `success_high`, `reward`, `regret`,
        `pass_at_4`, `reached/key`, `invalid/empty` (a fraction of all turns) and
        `success_by/level/GoToLocal`. Undefined metrics are omitted. If the episodes are from several splits,
        each key starts with its split. The keys of a run on chosen `task_ids` start with `selected/`.

    Raises:
        CheckError: The run is incomplete, or its replay does not reproduce its score.
        InputError: `source` is unreadable, or holds credit grades.
    """
    if isinstance(source, Mapping) and "folder" in source:
        source = source["folder"]
    results: Any
    if isinstance(source, str | os.PathLike):
        results = read_source(Path(source).expanduser(), suite, env, numbers)
    else:
        results = load_split_results(source, suite, env, numbers)
    if isinstance(results, GradeSummary):
        raise InputError(f"{source}: credit grades are not a run; use report_rows")
    if isinstance(results, ProbeSummary):
        metrics = list(_iter_probe_metrics(_require_complete(results, source)))
    else:
        oracle = _get_cached_oracle(results[0].suite)
        metrics = [
            (_get_key_prefix(result, len(results) > 1) + name, value)
            for result in results
            for name, value in _iter_run_metrics(
                _require_complete(score_run(result, "", {}, oracle).entry, source)
            )
        ]
    return {prefix + name: float(value) for name, value in metrics if value is not None}


def _get_key_prefix(result: EvaluationResult, has_several_splits: bool) -> str:
    return "selected/" if result.metadata.get("task_selection") else f"{result.split}/" * has_several_splits


def _require_complete(entry: dict[str, Any], source: Any) -> dict[str, Any]:
    if not entry["complete"]:
        raise CheckError(f"{source}: the run is incomplete. {formatting.describe_incomplete_run(entry)}")
    return entry


def _flatten_estimate(name: str, estimate: Mapping[str, Any]) -> _Metrics:
    return ((name + suffix, estimate[key]) for suffix, key in formatting.ESTIMATE_COLUMNS.items())


def _iter_run_metrics(run: dict[str, Any]) -> _Metrics:
    for name, estimate in run["estimates"].items():
        yield from _flatten_estimate(name, estimate)
    yield from ((f"pass_at_{estimate['k']}", estimate["mean"]) for estimate in run["pass_at_k"])
    yield from ((f"reached/{estimate['stage']}", estimate["mean"]) for estimate in run["funnel"])
    if run["kind"] == "episodes":
        for cause, count in run["invalid_causes"].items():
            yield f"invalid/{cause}", count / run["turns"]
    for row in run["strata"]:
        value = formatting.format_value(row["value"]).replace(" ", "_")
        yield f"success_by/{row['by']}/{value}", row["success"]["mean"]
    yield from ((name, run[name]) for name in ("episodes", "tasks", "optimal_reward"))


def _iter_probe_metrics(probe: dict[str, Any]) -> _Metrics:
    for row in probe["rows"]:
        prefix = "{question}/{modality}/{variant}".format(**row)
        yield from _flatten_estimate(f"{prefix}/accuracy", row["accuracy"])
        if row["value_lost"]:
            yield from _flatten_estimate(f"{prefix}/value_lost", row["value_lost"])
