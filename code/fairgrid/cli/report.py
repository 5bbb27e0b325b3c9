"""The `fairgrid report` command."""

from pathlib import Path
from typing import Any

import click

from fairgrid.cli import common

_TABLES = (
    "runs",
    "methods",
    "strata",
    "factors",
    "failures",
    "losses",
    "regret",
    "comparisons",
    "gaps",
    "probes",
    "credit",
)
_EMPTY_TABLE_HINTS = {
    "methods": "no complete run has a method, seed or step label; give them with --labels",
    "factors": "no run played a suite of shifted tasks, such as doorkey-8x8-shifts",
    "gaps": "no method played two splits or suites; if one did, label its runs with --labels",
    "regret": "it needs episodes of a world with exact values",
    "credit": "nothing was graded; add --credit",
}


@click.command("report")
@click.argument("paths", metavar="RUN...", nargs=-1, required=True, type=common.PATH)
@click.option("--html", type=common.PATH, help="Also write an HTML page with charts and an episode viewer.")
@click.option("--plot", type=common.PATH, help="Also write the learning curves to a new .svg, .png or .pdf.")
@click.option(
    "--format",
    "table_format",
    type=click.Choice(["csv", "markdown", "latex"], case_sensitive=False),
    help="Print one table instead of text.",
)
@click.option(
    "--table",
    type=click.Choice(_TABLES, case_sensitive=False),
    help="Which table to print; methods has the seeds pooled, failures counts the lost episodes by cause, "
    "and losses lists them, as CSV for eval --task-ids.  [default: runs]",
)
@click.option(
    "--labels", metavar="PATTERN", help="Read labels from the paths: '{method}-seed{seed}/step{step}'."
)
@click.option("--credit", is_flag=True, help="Also grade the credit baselines on each run.")
@click.option(
    "--baseline",
    "baselines",
    metavar="NAME",
    multiple=True,
    help="A credit method to grade instead of the defaults. Repeatable; implies --credit.",
)
@click.option("--suite", help="The suite of the trajectory files, and of any run whose suite has moved.")
@click.option("--engine", metavar="NAME", help="The Memory Maze engine that played the trajectory files.")
@click.option(
    "--numbers",
    type=click.Choice(["index", "native"], case_sensitive=False),
    help="Whether a numeric action in a trajectory file is an index or a native id.",
)
@common.env_option
@common.json_option
def command(
    paths: tuple[Path, ...],
    table_format: str | None,
    table: str | None,
    engine: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Replay runs and trajectory files, and report their scores with 95% intervals.

    A training directory stands for its evaluations. Runs whose labels differ only in the seed are pooled.
    Each later method is compared with the first, task by task. Exits with 1 if a replay does not reproduce
    the logged score, or if a run is incomplete.
    """
    from fairgrid.errors import CheckError
    from fairgrid.reports.report import report_runs
    from fairgrid.reports.rows import FAILURE_TABLES, report_rows
    from fairgrid.reports.terminal import iter_report_blocks
    from fairgrid.suite.locate import load_suite

    if table_format and as_json:
        raise click.UsageError(f"pass --format or --json, not both; got --format {table_format} and --json")
    if engine:
        if not options["suite"]:
            raise click.UsageError(f"--engine {engine} requires --suite")
        options["suite"] = load_suite(options["suite"], engine=engine)
    report = report_runs(*paths, failures=table in FAILURE_TABLES or None, **options)
    if as_json:
        common.print_json(report_rows(report, table=table) if table else report)
    elif table_format or table:
        _print_table(report, table, table_format or "markdown")
    else:
        for block in iter_report_blocks(report):
            click.secho(block.heading, bold=True)
            if block.warning:
                click.secho(f"INCOMPLETE: {block.warning}", fg="red")
            for rows in filter(None, block.tables):
                common.print_table(rows)
                click.echo()
            click.echo("".join(f"{note}\n" for note in block.notes), nl=bool(block.notes))
        click.echo(
            "Brackets are 95% intervals." + " Every score was reproduced by replay." * bool(report["runs"])
        )
    for output_path in filter(None, (options["html"], options["plot"])):
        click.echo(f"Wrote {output_path}", err=True)
    if incomplete := [run["folder"] for run in (*report["runs"], *report["probes"]) if not run["complete"]]:
        raise CheckError(
            f"incomplete: {', '.join(incomplete)}; run its command again with that --out and --resume"
        )


def _print_table(report: dict[str, Any], table: str | None, table_format: str) -> None:
    """Print the table to stdout and its notes to stderr, so that stdout can be redirected to a file."""
    from fairgrid.errors import InputError
    from fairgrid.reports import formatting
    from fairgrid.reports.pools import list_main_entries
    from fairgrid.reports.rows import FAILURE_TABLES, report_rows
    from fairgrid.reports.tables import FORMATS

    analyses = [run["failures"] for run in report["runs"] if run["failures"] and table in FAILURE_TABLES]
    if rows := report_rows(report, table=table):
        click.echo(FORMATS[table_format](rows).encode(), nl=False)
    elif table == "regret" and any(analysis["regret"] for analysis in analyses):
        click.echo("There is no regret: every step was optimal.", err=True)
    elif table != "regret" and analyses:
        if table_format == "csv":
            click.echo("run,cause,episodes" if table == "failures" else "run,task_id")
        click.echo("No episode was lost.", err=True)
    else:
        hints = _EMPTY_TABLE_HINTS | {"comparisons": formatting.describe_missing_comparisons(report)}
        reasons = (run["no_failures_reason"] for run in report["runs"] if table in FAILURE_TABLES)
        hint = next(filter(None, reasons), None) or hints.get(table or "", "these runs have no rows for it")
        raise InputError(f"the {table} table is empty: {hint}")
    lines = [
        f"Setting: {run['setting']}"
        for run in (*list_main_entries(report), *report["probes"])
        if table_format != "csv"
    ]
    lines += [note for run in report["runs"] for note in formatting.list_run_notes(run)]
    lines += [note for analysis in analyses for note in analysis["notes"]]
    if not table and any(method["seeds"] > 1 for method in report["methods"]):
        lines.append("This is a row for each run. --table methods pools the seeds.")
    for line in dict.fromkeys(lines):
        click.echo(formatting.strip_control_characters(line), err=True)
