"""Lays out a report for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fairgrid.credit import ranking
from fairgrid.reports import formatting
from fairgrid.reports.formatting import format_count, format_dataset, format_label, format_value
from fairgrid.reports.pools import list_pooled_runs
from fairgrid.reports.rows import report_rows
from fairgrid.reports.scores import MAIN_METRICS
from fairgrid.reports.tables import format_cells

Entry = dict[str, Any]
Table = list[Sequence[str]]


# Larger sweeps are summarised, so that the output does not grow with the number of runs.
_MAX_LISTED_RUNS, _MAX_DETAILED_METHODS, _MAX_STEP_COLUMNS = 20, 2, 8


_MAX_ACTION_PAIRS = 3
_CREDIT_NOTES = ranking.AIM_DESCRIPTION, ranking.NOISE_DESCRIPTION, ranking.BIAS_DESCRIPTION


class TerminalBlock(NamedTuple):
    """A heading with its tables and notes."""

    heading: str
    tables: Sequence[Table]
    notes: Sequence[str] = ()
    warning: str = ""


def iter_report_blocks(report: Entry) -> Iterator[TerminalBlock]:
    """Yield the report's blocks, with line breaks and control characters removed from names."""
    for heading, tables, notes, warning in _iter_raw_blocks(report):
        heading, *notes = map(formatting.strip_control_characters, (heading, *notes))
        tables = [[list(map(formatting.strip_control_characters, row)) for row in table] for table in tables]
        yield TerminalBlock(heading, tables, notes, warning)


def _iter_raw_blocks(report: Entry) -> Iterator[TerminalBlock]:
    runs = {run["name"]: run for run in report["runs"]}
    pooled = [runs.pop(name) for name in list_pooled_runs(report)]
    for run in runs.values():
        yield _make_run_block(run)
        yield from _iter_diagnosis_blocks(run)
    curves: dict[tuple[str, ...], list[Entry]] = {}
    for method in report["methods"] if pooled else ():
        curves.setdefault((method["suite_digest"], method["split"], method["method"]), []).append(method)
    notes = list(dict.fromkeys(note for run in pooled for note in formatting.list_run_notes(run)))
    if len(pooled) > _MAX_LISTED_RUNS:
        yield TerminalBlock(f"{len(pooled):,} runs are pooled below; --table runs lists them", [], notes)
    elif pooled:
        rows = [_format_row(run["name"], run["episodes"], run["estimates"]) for run in pooled]
        yield TerminalBlock("Each run", [_add_header("episodes", rows)], notes)
    if len(pooled) > _MAX_LISTED_RUNS and len(curves) > _MAX_DETAILED_METHODS:
        for dataset in dict.fromkeys(key[:2] for key in curves):
            yield from _iter_summary_blocks([curve for key, curve in curves.items() if key[:2] == dataset])
        rows = [_format_comparison_row(pair) for pair in report["comparisons"]]
        if rows:
            yield TerminalBlock("Paired differences", [_add_header("tasks", rows)])
    else:
        yield from _iter_method_blocks(curves.values())
        yield from map(_make_comparison_block, report["comparisons"])
    if gaps := report["gaps"]:
        rows = []
        for gap in gaps:
            name = f"{formatting.format_model(gap)}: {formatting.describe_gap(gap)}"
            rows.append(_format_row(name, gap["to"]["seeds"], gap, "_gap"))
        yield TerminalBlock("Generalisation gap", [_add_header("seeds", rows)])
    for probe in report["probes"]:
        heading = f"{probe['name']}: {probe['policy']} probed on {probe['suite']}"
        warning = "" if probe["complete"] else formatting.describe_incomplete_run(probe)
        table = _format_table("probes", probe | {"labels": {}}, "name", "suite", "complete")
        yield TerminalBlock(heading, [table], [f"Setting: {probe['setting']}"], warning)
    for grades in report["credit"]:
        for key, grade in grades["targets"].items():
            table = _format_table("credit", grades | {"targets": {key: grade}}, "name", "target")
            yield TerminalBlock(
                f"{grades['name']}: credit against {grade['target']}",
                [table],
                _CREDIT_NOTES * any(scores["aim"] for scores in grade["methods"].values()),
            )
        if notes := formatting.list_grade_notes(grades):
            yield TerminalBlock(f"{grades['name']}: notes on the credit grades", [], notes)


def _format_table(table: str, entry: Entry, *dropped_columns: str, section: str | None = None) -> Table:
    """Format the rows of `table` for one entry of the report's list `section`, which defaults to `table`."""
    rows = report_rows({"runs": []} | {section or table: [entry]}, table=table)
    rows = [{key: row[key] for key in row if key not in dropped_columns} for row in rows]
    return list(format_cells(rows).lines) if rows else []


def _format_pair(estimate: Entry | None, metric: str) -> tuple[str, str]:
    """Return the cells for the mean and the interval, which are empty if `estimate` is None."""
    if not estimate:
        return "", ""
    return formatting.format_mean(estimate, metric), formatting.format_interval(estimate, metric)


def _format_row(name: str, count: int, estimates: Entry, suffix: str = "") -> Sequence[str]:
    pairs = (_format_pair(estimates.get(metric), metric + suffix) for metric in MAIN_METRICS)
    return name, str(count), *(cell for pair in pairs for cell in pair)


def _add_header(count_title: str, rows: Table) -> Table:
    """Add a header to rows from `_format_row`, and drop the empty columns."""
    header = "", count_title, *(cell for metric in MAIN_METRICS for cell in (metric, ""))
    columns = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return [[row[index] for index in columns] for row in (header, *rows)] if rows else []


def _format_detail_tables(entry: Entry) -> tuple[Table, Table]:
    estimates: Table = [
        *((format_label(name), *_format_pair(row, name)) for name, row in entry["estimates"].items()),
        *((f"pass@{row['k']}", *_format_pair(row, "success")) for row in entry["pass_at_k"]),
        *((f"reached {row['stage']}", *_format_pair(row, "success")) for row in entry["funnel"]),
    ]
    strata = [
        _format_row(f"{format_label(row['by'])} {format_value(row['value'])}", row["episodes"], row)
        for row in entry["strata"]
        if row["by"] != "factor" or not entry["factors"]
    ]
    return estimates, _add_header("episodes", strata)


def _make_run_block(run: Entry) -> TerminalBlock:
    estimates, strata = _format_detail_tables(run)
    return TerminalBlock(
        f"{run['name']}: {run['policy']} on {run['suite']}, {formatting.describe_size(run)}",
        [estimates + [(*total, "") for total in formatting.list_totals(run)], strata],
        [*formatting.list_run_notes(run), f"Setting: {run['setting']}"],
        "" if run["complete"] else formatting.describe_incomplete_run(run),
    )


def _iter_diagnosis_blocks(entry: Entry) -> Iterator[TerminalBlock]:
    """Yield the drop of each factor, and a summary of the failure analysis, if `entry` has them."""
    if entry["factors"]:
        heading = f"{entry['name']}: success by factor, and the paired drop from the base tasks"
        yield TerminalBlock(heading, [_format_table("factors", entry, "run", "pairs", section="runs")])
    if not ((failures := entry["failures"]) and failures["lost"]):
        return
    unused_columns = (f"lost_after_{name}" for name, count in failures["milestones"].items() if not count)
    causes = _format_table("failures", entry, "run", *unused_columns, section="runs")
    notes = [f"{row['cause']}: {formatting.FAILURE_CAUSES[row['cause']]}." for row in failures["causes"]]
    if (regret := failures["regret"]) and regret["total"]:
        milestones = (f"{row['share']:.0%} after {row['milestone']}" for row in regret["by_milestone"])
        pairs = (
            f"{row['share']:.0%} {row['chosen_action']} instead of {row['optimal_action']}"
            for row in regret["by_action"][:_MAX_ACTION_PAIRS]
        )
        notes += [f"Regret by milestone: {', '.join(milestones)}.", f"Regret by action: {', '.join(pairs)}."]
    notes += [
        *failures["notes"],
        "--table losses lists the episodes, and --table regret has the whole split.",
    ]
    lost = f"{failures['lost']:,.1f}".removesuffix(".0")
    yield TerminalBlock(
        f"{entry['name']}: why {lost} of {failures['episodes']:,} episodes were lost", [causes], notes
    )


def _make_comparison_block(pair: Entry) -> TerminalBlock:
    metrics = (metric for metric in MAIN_METRICS if metric in pair)
    rows: Table = [(metric, *_format_pair(pair[metric], f"{metric}_difference")) for metric in metrics]
    dataset = f" on {format_dataset(pair)}" if pair["tasks"] else ""
    heading = f"{pair['run']} minus {pair['baseline']}{dataset}: {formatting.describe_comparison(pair)}"
    return TerminalBlock(heading, [rows])


def _format_comparison_row(pair: Entry) -> Sequence[str]:
    dataset = f" on {format_dataset(pair)}" if pair["tasks"] else ""
    return _format_row(f"{pair['run']} minus {pair['baseline']}{dataset}", pair["tasks"], pair, "_difference")


def _iter_summary_blocks(curves: list[list[Entry]]) -> Iterator[TerminalBlock]:
    """Yield the learning curves and last steps of the methods on one split, with one row per method."""
    last_points, dataset = [curve[-1] for curve in curves], format_dataset(curves[0][0])
    steps = sorted({point["step"] for curve in curves for point in curve} - {None})
    if len(steps) > 1:
        count = min(len(steps), _MAX_STEP_COLUMNS)
        steps = [steps[index * (len(steps) - 1) // (count - 1)] for index in range(count)]
        rows: Table = [["step", *(f"{step:,}" for step in steps)]]
        for curve in curves:
            means = {
                point["step"]: formatting.format_mean(point["estimates"]["success"], "success")
                for point in curve
            }
            rows.append([curve[0]["method"], *(means.get(step, "") for step in steps)])
        yield TerminalBlock(f"Mean success on {dataset}; --table methods has the intervals", [rows])
    rows = [_format_row(point["name"], point["seeds"], point["estimates"]) for point in last_points]
    notes = [formatting.SINGLE_SEED_NOTE] * any(point["seeds"] == 1 for point in last_points)
    notes += dict.fromkeys(f"Setting: {point['setting']}" for point in last_points)
    yield TerminalBlock(f"Last step of each method on {dataset}", [_add_header("seeds", rows)], notes)


def _iter_method_blocks(curves: Iterable[list[Entry]]) -> Iterator[TerminalBlock]:
    """Yield each method's learning curve, if it has one, and the details of its last step."""
    for curve in curves:
        last, dataset = curve[-1], format_dataset(curve[-1])
        if len(curve) > 1:
            rows = [_format_row(point["name"], point["seeds"], point["estimates"]) for point in curve]
            heading = f"Learning curve of {last['method']} on {dataset}"
            yield TerminalBlock(heading, [_add_header("seeds", rows)])
        size = f"{format_count(last['seeds'], 'seed')}, {format_count(last['tasks'], 'task')}"
        notes = [formatting.SINGLE_SEED_NOTE] * (last["seeds"] == 1) + [f"Setting: {last['setting']}"]
        yield TerminalBlock(f"{last['name']} on {dataset}: {size}", _format_detail_tables(last), notes)
        yield from _iter_diagnosis_blocks(last)
