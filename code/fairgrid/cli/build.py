"""The `build` command."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fairgrid.cli import common

if TYPE_CHECKING:
    from fairgrid.suite.store import Suite


def _parse_seed_range(context: click.Context, option: click.Parameter, text: str) -> range:
    if not (match := re.fullmatch(r"\s*(?:(\d{1,18})\s*:)?\s*(\d{1,18})\s*", text)):
        raise click.BadParameter(f"must be START:STOP or a count, such as 0:4096, got {text!r}")
    return range(int(match[1] or 0), int(match[2]))


def _load_suites(context: click.Context, option: click.Parameter, names: Sequence[str]) -> list["Suite"]:
    from fairgrid.suite.locate import load_suite

    return [load_suite(name) for name in names]


keep_out_option = click.option(
    "--keep-out",
    multiple=True,
    metavar="SUITE",
    callback=_load_suites,
    help="Exclude this suite's validation scenes from training. May be repeated.",
)


def print_build_summary(suite: "Suite", as_json: bool, notices: Sequence[str] = ()) -> None:
    """Print the seed counts, split sizes and digest of a new suite, with any `notices`."""
    from fairgrid.suite.provenance import count_statuses
    from fairgrid.suite.tasks import has_length_bounds

    selection, seeds = suite.selection(), count_statuses(suite.provenance().fates)
    inexact_count = sum(not task.exact for task in suite.candidates) if has_length_bounds(suite.world) else 0
    if as_json:
        summary = {"folder": str(suite.directory), "digest": suite.digest, "seeds": seeds, "notes": notices}
        summary |= {key: selection[key] for key in ("counts", "boundaries")}
        common.print_json(summary | {"inexact": inexact_count})
        return
    rare_counts = "".join(
        f", {seeds[status]:,} {status}" for status in ("abandoned", "undecided") if status in seeds
    )
    click.echo(
        "{seeds:,} seeds: {duplicate:,} duplicates, {unreachable:,} unreachable".format(**seeds) + rare_counts
    )
    click.echo(
        f"{common.format_split_counts(selection['counts'])}; length boundaries {selection['boundaries']}"
    )
    if inexact_count:
        click.echo(f"{inexact_count:,} tasks are not exact: each has a lower bound and a longer win")
    for notice in notices:
        click.echo(notice)
    click.echo(f"Wrote {suite.directory} (digest {suite.digest[:12]})")


@click.command("build")
@click.option("--out", type=common.PATH, required=True, metavar="DIR", help="A new or empty directory.")
@click.option("--env", metavar="ID|FILE.py:Class", help="The world.  [default: the DoorKey release]")
@click.option("--env-args", metavar="JSON", callback=common.parse_json_object, help="Arguments for the env.")
@click.option("--seeds", default="0:4096", show_default=True, callback=_parse_seed_range, help="START:STOP.")
@click.option(
    "--max-steps", type=click.IntRange(1), help="The step limit of an episode.  [default: the env's own]"
)
@click.option(
    "--success",
    type=click.Choice(["goal", "mission", "reward"]),
    help="Which terminated episodes of a hosted world are wins.  [default: inferred, or refused]",
)
@click.option(
    "--validation", type=click.IntRange(0), help="Tasks to hold out.  [default: 256, or a tenth if fewer]"
)
@click.option(
    "--holdout", type=common.HOLDOUT, default="state", show_default=True, help="The unit to hold out."
)
@keep_out_option
@click.option("--compress", is_flag=True, help="Gzip the row files.")
@common.workers_option
@click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
@common.json_option
def command(out: Path, as_json: bool, **options: Any) -> None:
    """Generate, solve, check and split a suite.

    An env with rules of its own becomes a hosted world. An interrupted build resumes from its journal
    when run again.
    """
    from fairgrid.suite.build import build_suite

    notices: list[str] = []
    print_build_summary(build_suite(out, tell=notices.append, **options), as_json, notices)
