"""The `fairgrid play` command."""

import click

from fairgrid.cli import common


@click.command("play")
@common.suite_argument
@common.revision_option
@common.env_option
@click.option("--engine", help="The Memory Maze engine: mujoco or fast.")
@click.option(
    "--split",
    type=click.Choice(["train", "validation"], False),
    help="The split to sample tasks from.  [default: train]",
)
@click.option("--task", help="The id or id prefix of the first task.")
@click.option("--seed", type=click.IntRange(0), help="The seed of the task sequence.")
def command(suite: str, split: str | None, task: str | None, seed: int | None, **options: str | None) -> None:
    """Play tasks with the keyboard in a window."""
    from fairgrid.play.env import make
    from fairgrid.play.window import play_in_window

    with make(suite, split, "rgb", **options) as env:
        play_in_window(env, task, seed)
