"""`fairgrid train`."""

import contextlib
import shlex
import sys
from collections.abc import Callable
from typing import Any

import click

from fairgrid.cli import common
from fairgrid.cli.prompting_options import make_prompting_decorator
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.training.config import OPTIONS, TrainingConfig

_SUMMARY_ROWS = (
    ("validation success", "eval/success_rate", ".1%"),
    ("validation reward", "eval/mean_reward", ".3f"),
    ("invalid replies", "eval/invalid_rate", ".1%"),
    ("exact expected return", "eval/exact_return", ".3f"),
    ("cosine of the last update with the exact gradient", "update_cosine", ".3f"),
)


def _add_config_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add an option for each field of `TrainingConfig`. None stands for an option that is not given."""
    for name, option in reversed(OPTIONS.items()):
        default = getattr(TrainingConfig, name)
        kind = click.Choice(option.choices, case_sensitive=False) if option.choices else option.type
        command = click.option(
            f"--{name.replace('_', '-')}",
            type=kind,
            is_flag=option.type is bool or None,
            default=None,
            help=option.help + ("" if default is None or default is False else f"  [default: {default}]"),
        )(command)
    return command


def _get_base_prompting(options: dict[str, Any]) -> Any:
    from fairgrid.training.run import get_default_prompting

    if (options["hf"] is None) != options["new_model"]:
        raise click.UsageError("give one of --hf and --new-model")
    return get_default_prompting(options["hf"])


@click.command("train")
@click.argument("suites", nargs=-1, metavar="[SUITE[=WEIGHT]]...")
@click.option("--hf", metavar="MODEL", help="The transformers model to start from: a Hub id or a directory.")
@click.option("--new-model", is_flag=True, help="Start a small model from random weights.")
@click.option(
    "--method",
    required=True,
    metavar="NAME",
    help="sft, a credit method such as grpo or gigpo, exact, optimal, or FILE.py:FUNCTION.",
)
@click.option("--out", "-o", required=True, type=common.PATH, help="The output directory.")
@click.option("--resume", is_flag=True, help="Continue from the last checkpoint in --out.")
@_add_config_options
@make_prompting_decorator(extra_fields=("choose", "stateless"), get_base=_get_base_prompting)
@click.option(
    "--sampling-args",
    "-S",
    "processor_options",
    callback=common.parse_json_object,
    metavar="JSON",
    help="Image processor options and chat template variables.",
)
@click.option(
    "--tracker",
    "trackers",
    multiple=True,
    type=click.Choice(["tensorboard", "wandb"], case_sensitive=False),
    help="Log the metrics there too.",
)
@click.option("--engine", metavar="NAME", help="Memory Maze's engine: fast, in place of MuJoCo.")
@common.env_option
@common.revision_option
@common.json_option
def command(suites: tuple[str, ...], hf: str | None, new_model: bool, as_json: bool, **options: Any) -> None:
    """Fine-tune a model on the oracle's play, or train it by RL with any credit method.

    Only training splits are trained on. The defaults that are not shown depend on the method and on the
    model's size, and training.json records them.
    """
    from fairgrid.training.run import run_training

    with contextlib.redirect_stdout(sys.stderr):  # what a user's function prints is not our result
        result = run_training(suites or DEFAULT_SUITE, model=hf, **options)
    if not result["is_main_process"]:
        return
    if as_json:
        common.print_json(result)
        return
    click.echo(f"Wrote {result['model']} after {result['update']:,} updates")
    common.print_table(
        (label, format(result[key], spec)) for label, key, spec in _SUMMARY_ROWS if key in result
    )
    click.echo(f"For learning curves: fairgrid report {shlex.quote(result['directory'])} --html report.html")
