"""The `fairgrid study` command."""

from pathlib import Path
from typing import Any

import click

from fairgrid.cli import common
from fairgrid.cli.credit import (
    format_estimate,
    format_method_name,
    load_methods,
    method_option,
    plot_option,
    validate_plot_path,
)

_COLUMNS = {
    "forecast": "z.3f",
    "aim": "z.3f",
    "noise": ",.0f",
    "network_cosine": "z.2f",
    "sign_agreement": ".1%",
    "rank_correlation": "z.3f",
}


def _make_count_option(name: str, default: int, help: str, minimum: int = 1) -> Any:
    return click.option(name, type=click.IntRange(minimum), default=default, show_default=True, help=help)


@click.command("study")
@common.suite_argument
@common.revision_option
@common.env_option
@method_option
@click.option(
    "--baseline",
    "baselines",
    multiple=True,
    metavar="NAME",
    help="A built-in method; may be repeated.  [default: all of them]",
)
@_make_count_option("--seeds", 5, "The number of training runs per method.")
@_make_count_option("--tasks", 16, "Training tasks for each seed.")
@_make_count_option("--group-size", 8, "Rollouts of each task in an update.", minimum=2)
@_make_count_option("--updates", 30, "The number of optimiser steps.")
@plot_option
@common.json_option
def command(
    methods: tuple[str, ...], baselines: tuple[str, ...], plot: Path | None, as_json: bool, **options: Any
) -> None:
    """Train a small policy with each credit method.

    Prints the exact return that each method and control reaches, and how well each score predicted it.
    """
    from fairgrid.credit.methods import METHODS
    from fairgrid.credit.study import run_study
    from fairgrid.files import write_new_file

    validate_plot_path(plot)
    if plot:
        _check_new_file(plot)
    study = run_study(methods=load_methods(methods), baselines=baselines or tuple(METHODS), **options)
    if as_json:
        common.print_json(study.summary())
    else:
        _print_summary(study.summary())
    if plot:
        write_new_file(plot, study.plot().encode())


def _check_new_file(path: Path) -> None:
    """Reject, before training, a `--plot` path that could not be written afterwards."""
    if path.exists():
        raise click.BadParameter(f"{path} already exists; expected a new file", param_hint="--plot")
    if not (ancestor := next(filter(Path.exists, path.absolute().parents))).is_dir():
        raise click.BadParameter(f"cannot create {path}: {ancestor} is not a directory", param_hint="--plot")


def _format_cell(number: float | None, format_spec: str) -> str:
    return "none" if number is None else format(number, format_spec)


def _print_summary(summary: dict[str, Any]) -> None:
    methods = summary["methods"]
    start = sum(curve[0] for curve in next(iter(methods.values()))["curves"]) / summary["seeds"]
    heading = "{suite[name]}: {seeds} seeds, {updates} updates of {tasks} tasks x {group_size} rollouts"
    click.echo(heading.format(**summary))
    click.echo(
        f"The exact return starts at {start:.3f}; the optimal return is {summary['best_return']:.3f}.\n"
    )
    rows = [["method", "final return", *(score.replace("_", " ") for score in _COLUMNS)]]
    for name, method in methods.items():
        cells = (_format_cell(method[score], format_spec) for score, format_spec in _COLUMNS.items())
        rows.append(
            [format_method_name(name, method), format_estimate(method["final_return"], "z.3f"), *cells]
        )
    rows.append(
        [
            "Spearman with the return",
            "",
            *(_format_cell(summary["spearman"][score], "z.2f") for score in _COLUMNS),
        ]
    )
    common.print_table(rows)
    click.echo()
    count, spearman = summary["unbiased"]["methods"], summary["unbiased"]["spearman"]
    if spearman is not None:
        click.echo(f"Among the {count} with an aim of 0.98 or more, noise has a Spearman of {spearman:z.2f}.")
    click.echo("Brackets are 95% intervals over seeds. Scores are of the first policy's episodes.")
    for name, method in methods.items():
        if 0 < method["scored_seeds"] < summary["seeds"]:
            click.echo(f"{name}: an expected update showed in only {method['scored_seeds']} of the seeds.")
        if method["extra_rollouts"]:
            cost = (
                "{extra_rollouts:,.0f} more rollouts, of {extra_steps:,.0f} steps, to learn from {steps:,.0f}"
            )
            click.echo(f"{name} played {cost.format(**method)}.")
