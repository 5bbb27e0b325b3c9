"""The `fairgrid demos` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fairgrid.cli import common
from fairgrid.cli.prompting_options import add_prompting_options
from fairgrid.suite.shipped import DEFAULT_SUITE

if TYPE_CHECKING:
    from fairgrid.play.dialogue.prompting import Prompting


@click.command("demos")
@click.argument("output_directory", metavar="DIR", type=common.PATH)
@click.option(
    "--suite",
    "suites",
    multiple=True,
    default=[DEFAULT_SUITE],
    show_default=True,
    metavar="SUITE[=WEIGHT]",
    help="The suite. Repeat the option for a mixture.",
)
@common.revision_option
@common.env_option
@click.option(
    "--split",
    type=click.Choice(["train", "validation"], case_sensitive=False),
    default="train",
    show_default=True,
    help="The tasks to demonstrate.",
)
@add_prompting_options
@click.option(
    "--choose", is_flag=True, help="Use the prompt of `eval --choose`, whose replies are bare names."
)
@click.option(
    "--exact",
    is_flag=True,
    help="Use the prompt of `eval --exact`, without the step budget or recent actions.",
)
@click.option("--noise", default=0.0, show_default=True, help="The probability of a random action per turn.")
@click.option("--rollouts", default=1, show_default=True, help="The number of noisy episodes per task.")
@click.option("--seed", default=0, show_default=True, help="The seed of the action noise.")
@click.option("--gamma", default=1.0, show_default=True, help="The discount factor of the values.")
@common.workers_option
@common.json_option
def command(
    output_directory: Path,
    suites: tuple[str, ...],
    revision: str | None,
    env: str | None,
    split: str,
    prompting: "Prompting",
    choose: bool,
    exact: bool,
    noise: float,
    rollouts: int,
    seed: int,
    gamma: float,
    workers: int | None,
    as_json: bool,
) -> None:
    """Write oracle demonstrations to DIR, for fine-tuning.

    Each row is one turn: image, prompt, reply, state and values. `datasets.load_dataset(DIR)` loads them.
    """
    from fairgrid.suite.mixture import load_suites
    from fairgrid.training.demonstrations.rows import DemonstrationConfig
    from fairgrid.training.demonstrations.tables import write_demonstrations

    loaded_suite = load_suites(suites, revision=revision, env=env)
    prompting = prompting.replace(choose=choose, stateless=exact)
    config = DemonstrationConfig(loaded_suite, split, prompting, noise, rollouts, seed, gamma, lazy=False)
    path, row_count = write_demonstrations(config, output_directory, workers)
    task_count = len(loaded_suite[split])
    if as_json:
        common.print_json(config.metadata | {"file": str(path), "tasks": task_count, "steps": row_count})
    else:
        click.echo(f"Wrote {path}: {row_count:,} turns from the {task_count:,} {split} tasks")
