"""The `fairgrid verl` command."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fairgrid.cli import common
from fairgrid.cli.prompting_options import add_prompting_options
from fairgrid.suite.shipped import DEFAULT_SUITE

if TYPE_CHECKING:
    from fairgrid.play.dialogue.prompting import Prompting


@click.command("verl")
@click.argument("suites", metavar="[SUITE[=WEIGHT]]...", nargs=-1)
@click.option(
    "--out", "output_directory", required=True, metavar="DIR", type=common.PATH, help="The output directory."
)
@click.option(
    "--method",
    default="grpo",
    show_default=True,
    metavar="NAME",
    help="A credit method such as grpo or gigpo, or FILE.py:FUNCTION.",
)
@common.revision_option
@common.env_option
@add_prompting_options
def command(
    suites: tuple[str, ...],
    output_directory: Path,
    method: str,
    revision: str | None,
    env: str | None,
    prompting: "Prompting",
) -> None:
    """Write the task files and the config of a verl run.

    Several suites are a mixture. This command does not need verl, and prints the one that starts the run.
    """
    from fairgrid.adapters.verl import write_tasks

    options = {"revision": revision, "env": env, "prompting": prompting}
    *_, config_path = write_tasks(output_directory, suites or DEFAULT_SUITE, method, **options)
    click.echo(
        f"Wrote train.parquet, validation.parquet and {config_path.name}. To train, run:\n"
        f"python -m verl.trainer.main_ppo --config-dir {shlex.quote(str(config_path.parent))} "
        f"--config-name {config_path.stem} actor_rollout_ref.model.path=MODEL"
    )
