"""The `export` command."""

from pathlib import Path

import click

from fairgrid.cli import common


@click.command("export")
@click.argument("directory", metavar="DIR", type=common.PATH)
@click.option("--suite", help="Export only this suite.  [default: every shipped suite]")
@click.option(
    "--results",
    "runs",
    multiple=True,
    type=common.PATH,
    metavar="RUN",
    help="Replay this run, and add it to a results table in the card. Repeat it for each run.",
)
@common.revision_option
@common.workers_option
@common.json_option
def command(
    directory: Path,
    suite: str | None,
    runs: tuple[Path, ...],
    revision: str | None,
    workers: int | None,
    as_json: bool,
) -> None:
    """Write a Hugging Face dataset repository to DIR."""
    from fairgrid.hub.export import export_suites

    results = None
    if runs:
        from fairgrid.reports.results_table import build_results_table
        from fairgrid.suite.locate import load_suite

        results = build_results_table(*runs, suite=load_suite(suite, revision=revision) if suite else None)
    sizes = export_suites(directory, suite, revision=revision, results=results, workers=workers)
    if as_json:
        common.print_json({"folder": str(directory), "configs": sizes})
        return
    for name, splits in sizes.items():
        click.echo(f"{name}: " + ", ".join(f"{count:,} {split}" for split, count in splits.items()))
    click.echo(f"Wrote {directory}")
