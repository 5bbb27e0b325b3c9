"""Options and output formatting that several commands share."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from fairgrid.suite.shipped import DEFAULT_SUITE

PATH = click.Path(path_type=Path)
HOLDOUT = click.Choice(["state", "layout"], case_sensitive=False)

suite_argument = click.argument("suite", default=DEFAULT_SUITE)
suite_option = click.option("--suite", default=DEFAULT_SUITE, show_default=True, help="The suite.")
revision_option = click.option("--revision", help="The commit, branch or tag, when the suite is a Hub id.")
env_option = click.option("--env", metavar="FILE.py:Class", help="The class that a hosted world may run.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
workers_option = click.option(
    "--workers", type=click.IntRange(1), help="The number of processes.  [default: all cores]"
)


def parse_json_object(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, Any]:
    """Parse the value of an option as a JSON object. This is a Click callback."""

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            raise ValueError("a key is given twice")
        return result

    try:
        value = json.loads((text or "{}").lstrip("\ufeff"), object_pairs_hook=reject_duplicate_keys)
        # Rejects NaN, 1e999 and lone surrogates.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise click.BadParameter(f'must be a JSON object such as {{"size": 8}}, got {text!r:.80}')
    return value


def print_json(value: Any) -> None:
    """Print `value` as indented JSON with sorted keys."""
    from fairgrid.files import encode_pretty_json

    click.echo(encode_pretty_json(value), nl=False)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` with the first column left-aligned and the others right-aligned."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *others in cells:
        click.echo("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip())


def format_split_counts(counts: dict[str, int]) -> str:
    """Format the number of candidates as the sum of the split sizes."""
    parts = " + ".join(f"{counts[name]:,} {name}" for name in ("train", "validation", "reserved"))
    return f"{counts['candidates']:,} candidates = {parts}"
