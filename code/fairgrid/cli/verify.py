"""The `verify` command."""

import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from fairgrid.cli import common

if TYPE_CHECKING:
    from fairgrid.hub.verify import ReleaseVerificationResult


def _describe_checks(result: "ReleaseVerificationResult", bfs: bool) -> Iterator[str]:
    for name, suite in result.suites.items():
        yield f"{name} ({suite.folder})"
        if suite.row_files:
            yield f"  rows     {', '.join(suite.row_files)} contain exactly the published rows"
        else:
            yield "  files    match the suite's checksums"
        yield f"  states   {suite.counts['candidates']:,} fit their schema and hash to their ids"
        yield "  pixels   each frame, rendered again, has its recorded hash"
        if suite.upstream:
            yield f"  upstream {suite.upstream}"
        if suite.boundaries:
            description = (
                "equal a new search, and each solution wins"
                if bfs
                else "are those of the reference solutions"
            )
            yield f"  lengths  {description}; quartile boundaries {suite.boundaries}"
        if suite.inexact:
            yield f"  bounds   {suite.inexact:,} tasks are not exact: each has a lower bound and a longer win"
        yield "  split    follows from the candidates; no task or split group is on both sides"
        if suite.unchecked:
            yield f"  not checked, as their formats are not known: {', '.join(suite.unchecked)}"
        yield from (f"  note: {warning}" for warning in suite.warnings)
        yield f"  OK: {common.format_split_counts(suite.counts)}"
    if result.root:
        yield f"OK: the release's files match the root checksums ({result.root})"
    if result.revision:
        extent = (
            "complete and unmixed" if result.whole else "unmixed; its metadata does not show completeness"
        )
        yield f"OK: the directory is commit {result.revision}, {extent}"


@click.command("verify")
@click.argument("suite", required=False)
@click.option(
    "--all", "all_suites", is_flag=True, help="Check every suite of the release, not only the default."
)
@click.option("--bfs", is_flag=True, help="Also solve every task again and replay its solution upstream.")
@click.option("--native", is_flag=True, help="Render every frame with the upstream renderer.")
@click.option("--revision", metavar="SHA", help="Also check that the directory is a download of this commit.")
@common.env_option
@common.workers_option
@common.json_option
def command(suite: str | None, as_json: bool, **options: Any) -> None:
    """Check hashes, states, pixels and split, offline.

    SUITE may also be a checkout, export or download. Without it, the release that this code is part of
    is checked.
    """
    from fairgrid.suite.processes import prepare_process_context

    if (options["workers"] or os.cpu_count()) != 1:
        prepare_process_context()  # the fork server's imports then run in parallel with those below
    from fairgrid.hub.verify import verify_release

    result = verify_release(suite, **options)
    default_suite = next(iter(result.suites.values()))
    if as_json:
        common.print_json({"ok": not result.problems, **asdict(default_suite), **asdict(result)})
    elif result.problems:
        click.echo("\n".join([*result.problems, f"FAILED: {result.root or default_suite.folder}"]), err=True)
    else:
        click.echo("\n".join(_describe_checks(result, options["bfs"])))
    sys.exit(1 if result.problems else 0)
