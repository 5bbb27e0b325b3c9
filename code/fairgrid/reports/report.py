"""Builds the report on runs and trajectory files, as JSON data and as an HTML page."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fairgrid.credit.grading import DEFAULT_BASELINES
from fairgrid.errors import InputError, LimitError
from fairgrid.files import write_new_file
from fairgrid.oracle.oracle import Oracle
from fairgrid.oracle.trajectories import Numbers
from fairgrid.reports.conditions import format_setting_line
from fairgrid.reports.differences import compute_comparisons, compute_gaps
from fairgrid.reports.episodes import EvaluationResult
from fairgrid.reports.estimates import compute_estimates
from fairgrid.reports.failures import analyze_failures, needs_search, summarize_failures
from fairgrid.reports.naming import LabelSource, normalize_labels
from fairgrid.reports.pools import ScoredRun, SeedPool, build_pools, compute_curves
from fairgrid.reports.scores import compute_scores
from fairgrid.reports.sources import (
    GradeSummary,
    ProbeSummary,
    Source,
    list_sources,
    read_source,
    read_stored_labels,
)
from fairgrid.suite.locate import SuiteLike
from fairgrid.suite.store import Suite
from fairgrid.validation import validate_choice
from fairgrid.worlds.base import EnvLike

FORMAT = 2
_NO_CURVE = (
    "no learning curve to plot; a method needs complete runs on one split with two or more step labels"
)
PathLike = str | os.PathLike[str]


def report_runs(
    *paths: PathLike,
    html: PathLike | None = None,
    plot: PathLike | None = None,
    labels: LabelSource = None,
    credit: bool = False,
    baselines: Sequence[str] = (),
    failures: bool | None = None,
    suite: SuiteLike | None = None,
    env: EnvLike | None = None,
    numbers: Numbers | None = None,
) -> dict[str, Any]:
    """Replay logged episodes and estimate their metrics with 95% intervals, as `fairgrid report` does.

    Args:
        *paths: Run directories (sampled, exact or probe), trajectory files, and files with the output of
            `fairgrid credit --json`. A training directory stands for its finished `evaluations/step-*`.
        html: The path of an HTML page to write. Only an earlier report is overwritten.
        plot: The path of a new .svg, .png or .pdf file for the learning curves.
        labels: Labels to add to those that the runs store: a mapping from a path to its labels, or a pattern
            for the ends of the paths, such as "{method}-seed{seed}/step{step}".
        credit: Whether to grade the credit baselines on each run. A file's own `credit` is always graded.
        baselines: The names of the credit methods to grade instead of the defaults. Implies `credit`.
        failures: Whether to analyse why episodes were lost. By default it is skipped only if there is no
            `html` and the world needs a search from each visited state, as BabyAI does.
        suite: The suite of the trajectory files, and of any run whose own suite has moved.
        env: The class, or "FILE.py:Class", that a hosted world may run.
        numbers: Whether a numeric action in a trajectory file is an "index" or a "native" id.

    Returns:
        JSON data with the lists `runs`, `methods` (seeds pooled), `comparisons`, `gaps`, `curves`, `probes`
        and `credit`. `report_rows` converts it to tables.

    Raises:
        CheckError: The replay of a log does not reproduce its score.
        InputError: A path or a label is invalid, an output file already exists, or `plot` has no curve.
    """
    if not paths:
        raise InputError("paths must contain at least one run directory or trajectory file, got none")
    html_path = Path(html).expanduser() if html else None
    if html_path:
        from fairgrid.reports import page  # imports Matplotlib

        page.check_replaceable(html_path)
    sources = list_sources([Path(path).expanduser() for path in paths], labels)
    if plot_path := Path(plot).expanduser() if plot else None:
        _check_plot(plot_path, sources)
    get_oracle = functools.cache(make_oracle)
    members, probes, grades = [], [], []
    for name, path, extra_labels in sources:
        source = read_source(path, suite, env, numbers)
        if isinstance(source, ProbeSummary):
            probes.append(_add_identity(source, name, path, extra_labels))
        elif isinstance(source, GradeSummary):
            grades.append(source | {"name": name})
        else:
            for result in source:
                run_name = f"{name} ({result.split})" if len(source) > 1 else name
                oracle = get_oracle(result.suite)
                member = score_run(result, run_name, extra_labels, oracle)
                members.append(
                    _add_failures(member, oracle, True if html_path and failures is None else failures)
                )
                if summary := result.grade_credit(baselines or (DEFAULT_BASELINES if credit else ())):
                    grades.append(summary | {"name": run_name})
    pools = build_pools(members)
    report: dict[str, Any] = {
        "format": FORMAT,
        "runs": [member.entry for member in members],
        "methods": [pool.entry for pool in pools if pool.labelled],
        "comparisons": compute_comparisons(pools),
        "gaps": compute_gaps(pools),
        "curves": compute_curves(pools),
        "probes": probes,
        "credit": grades,
    }
    if plot_path:
        _write_plot(plot_path, report["curves"], pools)
    if html_path:
        page.write_page(html_path, report, members, pools, get_oracle)
    return report


def _check_plot(path: Path, sources: Sequence[Source]) -> None:
    """Reject an unusable `plot` path, and sources without two steps, before anything is replayed."""
    validate_choice(f"the suffix of the plot {path}", path.suffix, (".svg", ".png", ".pdf"))
    if path.exists():
        raise InputError(f"{path}: already exists; remove it or choose another name")
    steps = {
        (normalize_labels(read_stored_labels(source), source) | normalize_labels(labels, source)).get("step")
        for _, source, labels in sources
    }
    if len(steps - {None}) < 2 and all(source.exists() for _, source, _ in sources):
        raise InputError(f"{path}: {_NO_CURVE}")


def _write_plot(path: Path, curves: Sequence[dict[str, Any]], pools: Sequence[SeedPool]) -> None:
    from fairgrid.reports.charts import assign_styles, render_curves_file

    if not curves:
        raise InputError(f"{path}: {_NO_CURVE}")
    styles = assign_styles(pool.method for pool in pools)
    write_new_file(path, render_curves_file(curves, styles, path.suffix[1:].lower()))


def make_oracle(suite: Suite) -> Oracle | None:
    """Return an oracle for `suite`, or None if its world has no solver."""
    return Oracle(suite) if suite.world.solver else None


def score_run(
    result: EvaluationResult, name: str, labels: Mapping[str, Any], oracle: Oracle | None
) -> ScoredRun:
    """Score `result`, and build its entry in the report."""
    scores, metadata, world = compute_scores(result, oracle), result.metadata, result.suite.world
    wins = sum(outcome.success for outcomes in result.outcomes for outcome in outcomes)
    planned = metadata["planned_episodes"]
    entry = {
        **metadata,
        "protocol": world.protocol,
        "split": result.split,
        "split_tasks": len(result.suite.get(result.split, ())),
        "success_means": world.spec.success_means,
        # Successful episodes tend to finish first, so an incomplete run only bounds the final rate.
        "final_success_range": [wins / planned, (wins + planned - metadata["episodes"]) / planned],
        **scores.totals,
        **compute_estimates([scores.samples]),
    }
    return ScoredRun(_add_identity(entry, name, result.path, labels), result, scores)


def _add_failures(member: ScoredRun, oracle: Oracle | None, is_requested: bool | None) -> ScoredRun:
    """Add the failure analysis to `member`, or the reason that it has none."""
    entry, result = member.entry | {"failures": None, "no_failures_reason": None}, member.result
    if is_requested is False or not result.tasks:
        return member._replace(entry=entry)
    if not is_requested and needs_search(result.suite.world):
        reason = "it needs a search from each visited state; --table failures or failures=True runs it"
        return member._replace(entry=entry | {"no_failures_reason": reason})
    try:
        failures = analyze_failures(result, oracle)
    except LimitError as error:
        return member._replace(entry=entry | {"no_failures_reason": f"{error}; evaluate without --exact"})
    losses = {"losses": failures.losses, "greedy_losses": failures.greedy_losses}
    entry["failures"] = summarize_failures([failures]) | losses
    return ScoredRun(entry, result, dataclasses.replace(member.scores, failures=failures))


def _add_identity(
    entry: Mapping[str, Any], name: str, path: Path, labels: Mapping[str, Any]
) -> dict[str, Any]:
    all_labels = normalize_labels(entry["labels"], path) | normalize_labels(labels, path)
    setting = format_setting_line(dict(entry))
    return {**entry, "name": name, "folder": str(path), "labels": all_labels, "setting": setting}
