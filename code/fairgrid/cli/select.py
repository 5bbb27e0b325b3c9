"""The `select` command."""

from pathlib import Path
from typing import Any

import click

from fairgrid.cli import common
from fairgrid.cli.build import keep_out_option, print_build_summary


@click.command("select")
@common.suite_argument
@common.revision_option
@click.option("--out", type=common.PATH, required=True, metavar="DIR", help="A new or empty directory.")
@click.option("--validation", type=click.IntRange(0), help="Tasks to hold out.  [default: the suite's own]")
@click.option("--holdout", type=common.HOLDOUT, help="The unit to hold out.  [default: the suite's own]")
@keep_out_option
@common.json_option
def command(suite: str, revision: str | None, out: Path, as_json: bool, **options: Any) -> None:
    """Split a suite's frozen candidates again."""
    from fairgrid.suite.build import reselect_suite
    from fairgrid.suite.locate import load_suite

    print_build_summary(reselect_suite(load_suite(suite, revision=revision), out, **options), as_json)
