"""A report as flat table rows."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fairgrid.credit.ranking import get_bias_label, sort_methods
from fairgrid.reports.formatting import ESTIMATE_COLUMNS, describe_comparison
from fairgrid.reports.naming import POOLING_LABELS
from fairgrid.reports.pools import list_main_entries
from fairgrid.reports.report import report_runs
from fairgrid.validation import validate_choice

Row = dict[str, Any]
Report = Mapping[str, Any]
FAILURE_TABLES = "failures", "losses", "regret"
_DATASET_KEYS = "suite", "suite_digest", "split"


def _select_keys(entry: Mapping[str, Any], *keys: str) -> Row:
    return {key: entry.get(key) for key in keys}


def _flatten_estimates(estimates: Mapping[str, Any], suffix: str = "") -> Row:
    """Expand each estimate into three columns, skipping values that are not estimates."""
    return {
        f"{name}{suffix}{bound_suffix}": estimate[key]
        for name, estimate in estimates.items()
        if isinstance(estimate, Mapping) and "mean" in estimate
        for bound_suffix, key in ESTIMATE_COLUMNS.items()
    }


def _get_label_columns(run: Mapping[str, Any]) -> Row:
    others = {f"label_{name}": value for name, value in run["labels"].items() if name not in POOLING_LABELS}
    return {"name": run["name"], **_select_keys(run["labels"], *POOLING_LABELS), **others}


def _get_selection_column(entry: Mapping[str, Any]) -> Row:
    return {"selected_tasks": True} if entry.get("task_selection") else {}


def _iter_run_rows(report: Report) -> Iterator[Row]:
    for run in report["runs"]:
        fields = _select_keys(run, "kind", "policy", *_DATASET_KEYS, "complete", "tasks", "episodes")
        row = _get_label_columns(run) | fields | _flatten_estimates(run["estimates"])
        row["unproved_tasks"] = run["unproved_tasks"] or None
        yield row | _get_selection_column(run) | {"path": run["folder"], "setting": run["setting"]}


def _iter_method_rows(report: Report) -> Iterator[Row]:
    for method in report["methods"]:
        row = _select_keys(method, "method", "step", *_DATASET_KEYS, "seeds", "tasks", "episodes")
        row |= _flatten_estimates(method["estimates"]) | _get_selection_column(method)
        yield row | {"unproved_tasks": method["unproved_tasks"] or None, "setting": method["setting"]}


def _iter_stratum_rows(report: Report) -> Iterator[Row]:
    for entry in list_main_entries(report):
        row = _select_keys(entry, "name", "suite", "split")
        for stratum in entry["strata"]:
            yield row | _select_keys(stratum, "by", "value", "episodes") | _flatten_estimates(stratum)


def _iter_comparison_rows(report: Report) -> Iterator[Row]:
    for pair in report["comparisons"]:
        fields = _select_keys(pair, "run", "baseline", "suite", "split", "tasks", "seeds", "baseline_seeds")
        note = {} if pair["tasks"] else {"note": describe_comparison(pair)}
        yield fields | _flatten_estimates(pair, "_difference") | note


def _iter_analyses(report: Report) -> Iterator[tuple[Row, Mapping[str, Any]]]:
    """Yield the `run` column and the failure analysis of each run that has one."""
    return (({"run": run["name"]}, run["failures"]) for run in report["runs"] if run.get("failures"))


def _iter_failure_rows(report: Report) -> Iterator[Row]:
    for run, failures in _iter_analyses(report):
        for cause in failures["causes"]:
            milestones = {f"lost_after_{name}": count for name, count in cause["milestones"].items()}
            yield run | _select_keys(cause, "cause", "episodes", "share", "mean_decisive_step") | milestones


def _iter_loss_rows(report: Report) -> Iterator[Row]:
    return (run | loss for run, failures in _iter_analyses(report) for loss in failures["losses"])


def _iter_regret_rows(report: Report) -> Iterator[Row]:
    for run, failures in _iter_analyses(report):
        for by in ("milestone", "action") if failures["regret"] else ():
            for row in failures["regret"][f"by_{by}"]:
                yield (
                    run
                    | {"by": by}
                    | _select_keys(row, "milestone", "optimal_action", "chosen_action", "regret", "share")
                )


def _iter_factor_rows(report: Report) -> Iterator[Row]:
    for run in report["runs"]:
        for factor in run["factors"]:
            estimates = {
                "success": factor["success"],
                "drop": factor["drop"] or dict.fromkeys(ESTIMATE_COLUMNS.values()),
            }
            yield (
                {"run": run["name"]}
                | _select_keys(factor, "factor", "tasks", "pairs")
                | _flatten_estimates(estimates)
            )


def _iter_gap_rows(report: Report) -> Iterator[Row]:
    for gap in report["gaps"]:
        row, overlap = _select_keys(gap, "method", "step"), gap.get("overlap") or {}
        for side in "from", "to":
            row |= {f"{side}_{key}": gap[side][key] for key in ("suite", "split", "seeds")}
        row |= _flatten_estimates(gap, "_gap")
        yield row | {f"overlap_{key}": overlap.get(key) for key in ("tasks", "scenes", "total")}


def _iter_probe_rows(report: Report) -> Iterator[Row]:
    for probe in report["probes"]:
        fields = _get_label_columns(probe) | _select_keys(probe, "suite", "complete")
        for row in probe["rows"]:
            condition = _select_keys(row, "question", "modality", "variant", "n")
            yield fields | condition | _flatten_estimates(row) | _select_keys(row, "constant", "invalid_rate")


def _iter_credit_rows(report: Report) -> Iterator[Row]:
    for grades in report["credit"]:
        for grade in grades["targets"].values():
            for method, scores in sort_methods(grade["methods"]).items():
                row = {"name": grades["name"], "target": grade["target"], "method": method}
                row["warning"] = get_bias_label(scores) or None
                yield row | _flatten_estimates(scores) | _select_keys(scores, "zero_credit", "extra_steps")


TABLES: dict[str, Callable[[Report], Iterator[Row]]] = {
    "runs": _iter_run_rows,
    "methods": _iter_method_rows,
    "strata": _iter_stratum_rows,
    "factors": _iter_factor_rows,
    "failures": _iter_failure_rows,
    "losses": _iter_loss_rows,
    "regret": _iter_regret_rows,
    "comparisons": _iter_comparison_rows,
    "gaps": _iter_gap_rows,
    "probes": _iter_probe_rows,
    "credit": _iter_credit_rows,
}


def report_rows(*sources: Any, table: str | None = None, **options: Any) -> list[Row]:
    """Convert one table of a report to flat rows, ready for `pandas.DataFrame`.

    Args:
        *sources: What `report_runs` returned, or the paths to pass to it.
        table: "runs" has a row per run. "methods" pools seeds, with a row per method, step and split. The
            others are "strata", "factors", "failures" (by cause), "losses" (by episode), "regret",
            "comparisons", "gaps", "probes" and "credit". Defaults to "runs", unless there are only
            probes or credit grades.
        **options: Keyword arguments for `report_runs`.

    Returns:
        Rows with identical keys, and None for missing values. An estimate such as `success` has the extra
        columns `success_low` and `success_high`.

    Raises:
        InputError: `table` is unknown. `report_runs` may also raise.
    """
    if table is not None:
        table = validate_choice("table", table, TABLES)
    if table in FAILURE_TABLES:
        options.setdefault("failures", True)
    is_report = len(sources) == 1 and isinstance(sources[0], Mapping) and "runs" in sources[0]
    report = sources[0] if is_report else report_runs(*sources, **options)
    table = table or next((name for name in ("runs", "probes", "credit") if report[name]), "runs")
    rows = list(TABLES[table](report))
    columns = _merge_columns(rows)
    return [_select_keys(row, *columns) for row in rows]


def _merge_columns(rows: list[Row]) -> list[str]:
    """Return all columns, each placed after its predecessor in the first row that has it."""
    columns: list[str] = []
    for names in dict.fromkeys(map(tuple, rows)):
        position = 0
        for name in names:
            if name not in columns:
                columns.insert(position, name)
            position = columns.index(name) + 1
    return columns
