"""The `fairgrid probe` command."""

import contextlib
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fairgrid.cli import common
from fairgrid.cli.policy_options import Command, add_policy_options, add_run_options, announce_run
from fairgrid.cli.prompting_options import make_prompting_decorator
from fairgrid.cli.run_heading import format_heading

if TYPE_CHECKING:
    from fairgrid.play.dialogue.prompting import Prompting


def _add_export_option(run: Command) -> Command:
    """Add `--export`, which needs no policy and therefore bypasses `run`."""

    @click.option(
        "--export", metavar="DIR", type=common.PATH, help="Write the questions as a dataset instead."
    )
    @click.option(
        "--split", metavar="NAME", help="With --export: train or validation.  [default: validation]"
    )
    @functools.wraps(run)
    def run_or_export(export: Path | None, split: str | None, prompting: "Prompting", **options: Any) -> None:
        prompting = prompting.replace(choose=options["choose"])
        if export is None:
            if split is not None:
                raise click.UsageError(
                    f"--split {split} needs --export: a probe run always uses held-out states"
                )
            return run(prompting=prompting, **options)
        if conflicts := [name for name in ("policy", "model", "hf", "out", "resume") if options[name]]:
            raise click.UsageError(f"--export only writes the questions, so it takes no --{conflicts[0]}")
        from fairgrid.evaluation.probes.dataset import write_probes
        from fairgrid.evaluation.probes.probe_set import ProbeSet
        from fairgrid.suite.locate import load_suite

        suite = load_suite(options["suite"], revision=options["revision"], env=options["env"])
        selection = {key: options[key] for key in ("ask", "n", "modalities", "variants")}
        probe_set = ProbeSet(suite, prompting, **selection, split=split)
        path, count = write_probes(probe_set, export), len(probe_set.probes)
        if options["as_json"]:
            return common.print_json(probe_set.selection | {"file": str(path), "questions": count})
        return click.echo(f"Wrote {path}: {count:,} questions")

    return run_or_export


def _join_values(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    return ",".join(values) if values else None


_list_option = functools.partial(click.option, multiple=True, callback=_join_values, metavar="A,B")


@click.command("probe")
@common.suite_argument
@_list_option(
    "--ask",
    help="facing, front, where, door, effect, action, and the critic questions optimal, nearer, decisive.  "
    "[default: all that the suite has, except the critic questions]",
)
@click.option("-n", "--states", "n", default=100, show_default=True, help="States per question.")
@_list_option("--from", "modalities", help="picture, text.  [default: both]")
@_list_option("--variants", help="plain, recoloured, mirrored.  [default: all that the suite has]")
@make_prompting_decorator("text_only", "system_role", "tag")
@_add_export_option
@add_policy_options
@add_run_options
@common.env_option
@common.revision_option
@common.json_option
def command(suite: str, as_json: bool, **options: Any) -> None:
    """Ask a policy single-turn questions, to separate perception errors from planning errors.

    Each question has an exact answer. It is asked about a fixed, balanced sample of validation states, from
    the image and from text, and again with the board recoloured and mirrored. The critic questions
    test the policy as a judge of steps and states.
    """
    from fairgrid.evaluation.probes.run import run_probe
    from fairgrid.evaluation.runs.session import IncompleteRunError

    print_summary = common.print_json if as_json else _print_summary
    try:
        with contextlib.redirect_stdout(sys.stderr):  # keeps a policy's prints out of the result
            summary = run_probe(suite, on_start=announce_run, **options)
    except IncompleteRunError as error:
        print_summary(error.summary)
        raise
    print_summary(summary)


def _print_summary(summary: dict[str, Any]) -> None:
    from fairgrid.evaluation.probes.summary import format_probe_table

    missing = "" if summary["complete"] else f" of {summary['questions']:,} (INCOMPLETE)"
    click.echo(f"{format_heading(summary)}: {summary['answered']:,} questions{missing}")
    common.print_table(format_probe_table(summary))
    click.echo("constant: the accuracy of always giving the answer that is most often correct")
