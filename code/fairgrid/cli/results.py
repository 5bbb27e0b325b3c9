"""`fairgrid results`."""

from pathlib import Path

import click

from fairgrid.cli import common


@click.command("results")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=common.PATH)
@click.option("--suite", help="The suite of the runs, if it has moved.")
@common.env_option
def command(runs: tuple[Path, ...], suite: str | None, env: str | None) -> None:
    """Replay runs, and print a Markdown table of their scores.

    It is the table that `export --results` puts in a dataset card.
    """
    from fairgrid.reports.results_table import build_results_table

    click.echo(build_results_table(*runs, suite=suite, env=env).markdown, nl=False)
