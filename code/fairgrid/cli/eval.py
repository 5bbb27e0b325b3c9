"""`fairgrid eval`."""

import contextlib
import functools
import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from fairgrid.cli import common
from fairgrid.cli.policy_options import Command, add_policy_options, add_run_options, announce_run
from fairgrid.cli.prompting_options import add_prompting_options
from fairgrid.cli.run_heading import format_heading

if TYPE_CHECKING:
    from fairgrid.play.dialogue.prompting import Prompting


def add_cost_options(command: Command) -> Command:
    """Add the arguments `dry_run` and `max_tokens_total`."""
    add_dry_run = click.option(
        "--dry-run", is_flag=True, help="Print bounds on requests and estimated tokens, and send nothing."
    )
    add_token_limit = click.option(
        "--max-tokens-total",
        type=click.IntRange(1),
        metavar="N",
        help="Stop, resumably, before the run's prompt and completion tokens exceed N.",
    )
    return add_dry_run(add_token_limit(command))


@click.command("eval")
@common.suite_argument
@add_policy_options
@click.option("--exact", is_flag=True, help="Query each state once, and compute the expected score.")
@click.option("--tasks", "--num-examples", "-n", type=int, help="Play a fixed subset.  [default: all]")
@click.option(
    "--task-ids", type=common.PATH, metavar="FILE", help="Play only these tasks: an id on each line."
)
@click.option("--rollouts", "--rollouts-per-example", "-r", default=1, show_default=True, help="Per task.")
@click.option(
    "--split",
    type=click.Choice(["validation", "train"], case_sensitive=False),
    help="[default: validation, unless the suite holds nothing out]",
)
@click.option(
    "--env-args", "-a", callback=common.parse_json_object, metavar="JSON", help="Derive tasks with these."
)
@click.option("--engine", metavar="NAME", help="Memory Maze's engine: fast, in place of MuJoCo.")
@add_prompting_options
@add_run_options
@add_cost_options
@common.env_option
@common.revision_option
@common.json_option
def command(suite: str, prompting: "Prompting", as_json: bool, **options: Any) -> None:
    """Evaluate a model or a policy, and log every reply.

    By default each validation task is played once. Give the same --out with --resume to continue a run,
    or to add tasks or rollouts. A run that a server failure or the token limit left incomplete exits with 1.
    """
    from fairgrid.evaluation.runs.run import run_eval

    if click.get_current_context().params["choose"]:  # a callable is then asked for a name alone too
        prompting = prompting.replace(choose=True)
    run_and_print(functools.partial(run_eval, suite, prompting=prompting, **options), as_json)


def run_and_print(run: Callable[..., dict[str, Any]], as_json: bool) -> None:
    """Call `run`, which takes `on_start`, and print its summary even if the run is incomplete."""
    from fairgrid.evaluation.runs.session import IncompleteRunError

    def print_result(result: dict[str, Any]) -> None:
        print_text = _print_cost if result.get("dry_run") else _print_summary
        (common.print_json if as_json else print_text)(result)

    try:
        with contextlib.redirect_stdout(sys.stderr):  # what a user's policy prints is not our result
            summary = run(on_start=announce_run)
    except IncompleteRunError as error:
        print_result(error.summary)
        raise
    print_result(summary)


def _print_cost(cost: dict[str, Any]) -> None:
    from fairgrid.evaluation.runs.cost import IMAGE_PATCH_SIZE

    exact = cost["kind"] == "exact"
    planned = "tasks, exactly" if exact else "episodes"
    click.echo(
        f"Dry run of {format_heading(cost)}: {cost['planned_episodes']:,} {planned}. Nothing was sent."
    )
    rows = [("", "low", "high")]
    for name in ("requests", "images", "prompt_tokens", "completion_tokens"):
        values = ("unknown" if value is None else f"{value:,}" for value in cost[name].values())
        rows.append((name.replace("_", " "), next(values), next(values)))
    common.print_table(rows)
    click.echo(
        "low: the policy stays in the initial states. high: it reaches every state."
        if exact
        else "low: each episode is a shortest win; an early loss costs less. high: each times out."
    )
    click.echo(
        f"Tokens are estimates, with one per {IMAGE_PATCH_SIZE}x{IMAGE_PATCH_SIZE} pixels of an image. "
        "Retries and the extra samples of --choose are not counted."
    )
    if (
        cost["policy_input"] == "prompt"
        and cost["requests"]["high"]
        and cost["completion_tokens"]["high"] is None
    ):
        click.echo("Give -t to bound the completion tokens.")


def _print_summary(summary: dict[str, Any]) -> None:
    exact = summary["kind"] == "exact"
    missing = "" if summary["complete"] else f" of {summary['planned_episodes']:,} (INCOMPLETE)"
    played = f"tasks{missing}, exactly, from {summary['states']:,} states" if exact else f"episodes{missing}"
    click.echo(f"{format_heading(summary)}: {summary['episodes']:,} {played}")
    if summary["task_selection"]:
        click.echo("The tasks were selected with --task-ids, so this is not a score of the split.")
    if (scored_count := summary.get("scored_episodes", summary["episodes"])) < summary["episodes"]:
        click.echo(f"{scored_count:,} are scored. The others would bias the score towards short episodes.")
    if not scored_count:
        return
    causes = sorted(summary["invalid_causes"].items(), key=lambda pair: -pair[1])
    rows = [
        ("success", f"{summary['success_rate']:.1%}"),
        ("reward", f"{summary['mean_reward']:.3f}"),
        ("steps", f"{summary['mean_steps']:.1f}"),
        *((name.replace("_", " "), f"{value:.3f}") for name, value in summary["metrics"].items()),
        ("invalid replies", f"{summary['invalid_rate']:.1%}"),
        *((f"  {cause}", f"{count:,}{' states' * exact}") for cause, count in causes),
        *(
            (f"{kind} tokens", f"{used:,}")
            for kind in ("prompt", "cached", "completion", "reasoning")
            if (used := summary[f"{kind}_tokens"])
        ),
    ]
    common.print_table(rows)
    if summary["policy_input"] == "own":
        click.echo("The log holds the prompts that the callable was given; it may have built its own.")
    directory = shlex.quote(summary["folder"])
    click.echo(f"For intervals and a step-through page: fairgrid report {directory} --html report.html")
