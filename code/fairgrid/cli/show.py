"""The `fairgrid show` command."""

from pathlib import Path

import click

from fairgrid.cli import common
from fairgrid.suite.shipped import DEFAULT_SUITE, list_shipped_suites


@click.command("show")
@click.argument("task", required=False)
@common.suite_option
@common.revision_option
@common.env_option
@click.option("--engine", metavar="NAME", help="The Memory Maze engine that plays the GIF: mujoco or fast.")
@click.option("--out", "-o", type=common.PATH, help="A .png or .gif file.  [default: named after the task]")
@click.option("--gif", "--solution", is_flag=True, help="Animate the solution. Implied by a .gif output.")
def command(
    task: str | None,
    suite: str,
    revision: str | None,
    env: str | None,
    engine: str | None,
    out: Path | None,
    gif: bool,
) -> None:
    """Render a task's first frame as a PNG, or its solution as a GIF.

    TASK is a task id or id prefix. The default is the first task of the suite. An id that is not in the
    default suite is searched for in the other shipped suites.
    """
    from fairgrid.files import write_new_file
    from fairgrid.suite.locate import load_suite

    source = load_suite(suite, revision=revision, env=env)
    if task and suite == DEFAULT_SUITE and not source.candidates.find_by_prefix(task):
        others = map(load_suite, list_shipped_suites())
        source = next((other for other in others if other.candidates.find_by_prefix(task)), source)
    source = load_suite(source, engine=engine)
    selected = source.candidates[0] if task is None else source.task(task)
    out = out or Path(selected.task_id[:12] + (".gif" if gif else ".png"))
    if out.suffix.lower() == ".gif":
        from fairgrid.play.animation import render_solution_gif

        write_new_file(out, render_solution_gif(source, selected.task_id))
    elif out.suffix.lower() == ".png" and not gif:
        write_new_file(out, source.world.encode_png(selected.initial_state))
    else:
        suffixes = ".gif" if gif else ".png or .gif"
        raise click.BadParameter(f"must end in {suffixes}, got {out.name!r}", param_hint="--out")
    click.echo(f"Wrote {out} ({source.name}, {selected.metadata['split']} task {selected.task_id})")
