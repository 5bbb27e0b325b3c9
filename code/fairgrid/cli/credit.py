"""The `fairgrid credit` command, and the options and formatting that `fairgrid study` shares."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from fairgrid.cli import common

_BAR_WIDTH = 20  # characters from an aim of 0 to one of 1

method_option = click.option(
    "--method",
    "methods",
    multiple=True,
    metavar="FILE.py:FUNCTION",
    help="Your own method, a function from Rollouts to one number per step; may be repeated.",
)
plot_option = click.option("--plot", type=common.PATH, help="Also draw the results in this SVG file.")


def load_methods(targets: Iterable[str]) -> dict[str, Any]:
    """Load each target under its function's name, or under the full target if that name is not unique."""
    from fairgrid.credit.methods import CONTROLS, METHODS
    from fairgrid.user_code import load_object

    names = {target: target.rpartition(":")[2] for target in targets}
    used_names = [*names.values(), *METHODS, *CONTROLS, "yours"]
    return {
        name if used_names.count(name) == 1 else target: load_object(target).value
        for target, name in names.items()
    }


def validate_plot_path(path: Path | None) -> None:
    """Reject a `--plot` path that is not an SVG file, before any computation."""
    if path and path.suffix.lower() != ".svg":
        raise click.BadParameter(f"the file name must end in .svg, got {path}", param_hint="--plot")


def format_estimate(estimate: dict[str, Any] | None, format_spec: str) -> str:
    """Format a mean with its interval, if it has one."""
    if estimate is None:
        return "undefined"
    if estimate["low"] is None:
        return format(estimate["mean"], format_spec)
    return "{mean:{0}} [{low:{0}}, {high:{0}}]".format(format_spec, **estimate)


def format_method_name(name: str, scores: Mapping[str, Any]) -> str:
    """Return a method's name, marked if it is a control."""
    return f"{name} (control)" if scores["control"] else name


@click.command("credit")
@click.argument("source", metavar="TRAJECTORIES", type=common.PATH)
@click.option("--suite", help="The suite.  [default: a run's own, else doorkey-8x8]")
@common.revision_option
@common.env_option
@click.option(
    "--policy",
    metavar="random|epsilon:E|FILE.py:NAME|RUN",
    help="The policy that generated the episodes: a name, a function of the state, an ArrayPolicy "
    "or an --exact run.",
)
@click.option("--gamma", default=1.0, show_default=True, help="The discount factor of the exact advantages.")
@click.option("--field", help="The field that holds your per-step credit.  [default: credit]")
@click.option("--values", metavar="FIELD", help="The field that holds a critic's values, for gae.")
@click.option(
    "--numbers",
    type=click.Choice(["index", "native"], case_sensitive=False),
    help="Whether a numeric action is an index or a native id.",
)
@click.option(
    "--baseline",
    "baselines",
    multiple=True,
    metavar="NAME",
    help="A built-in method, such as dr-grpo, hgpo, gae, vineppo, graphgpo, rewardflow, beacon, proxmo or "
    "tree-grpo; may be repeated.  [default: grpo, rloo, gigpo]",
)
@method_option
@click.option(
    "--group-size",
    type=click.IntRange(1),
    help="The number of rollouts of a task in a group.  [default: all]",
)
@click.option("--labels", type=common.PATH, help="Also write each step's exact values to this JSONL file.")
@click.option(
    "--step-scores",
    is_flag=True,
    help="Also print the sign agreement and rank correlation of single steps with the exact advantages.",
)
@plot_option
@common.json_option
def command(
    source: Path,
    policy: str | None,
    baselines: tuple[str, ...],
    methods: tuple[str, ...],
    labels: Path | None,
    step_scores: bool,
    plot: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Grade per-step credit against the exact policy gradient.

    TRAJECTORIES is a JSONL, JSON or Parquet file with `task_id`, `actions` and `credit` for each episode, a
    directory of such files, or a run directory. Baselines and controls are graded beside it.
    """
    import warnings

    import msgspec

    from fairgrid.credit.grades import PolicyWarning
    from fairgrid.credit.grading import DEFAULT_BASELINES, grade_credit
    from fairgrid.files import write_new_file

    validate_plot_path(plot)
    options |= {"baselines": baselines or DEFAULT_BASELINES, "methods": load_methods(methods)}
    with warnings.catch_warnings(action="ignore", category=PolicyWarning):
        grades = grade_credit(source, policy=_load_policy(policy), **options)
    if grades.warning:
        click.echo(f"warning: {grades.warning}", err=True)
    if as_json:
        common.print_json(grades.summary())
    else:
        _print_summary(summary := grades.summary())
        if step_scores:
            _print_step_scores(summary)
        else:
            click.echo("--step-scores adds the sign and rank tables")
    if labels:
        write_new_file(labels, msgspec.json.Encoder().encode_lines(grades.label_rows()))
    if plot:
        write_new_file(plot, grades.plot().encode())


def _load_policy(name: str | None) -> Any:
    from fairgrid.errors import InputError
    from fairgrid.evaluation.trajectories.run_directories import find_run_directory
    from fairgrid.oracle.policies import KnownPolicy
    from fairgrid.oracle.policy_names import parse_policy_name
    from fairgrid.user_code import load_object

    if (
        name is None
        or find_run_directory(Path(name).expanduser())
        or parse_policy_name(name).kind != "callable"
    ):
        return name
    if not callable(policy := load_object(name).value) and not isinstance(policy, KnownPolicy):
        raise InputError(
            f"--policy {name} must be a function of the state or an ArrayPolicy, got {policy!r:.80}"
        )
    return policy


def _format_bar(aim: dict[str, float]) -> str:
    low, mean, high = (round(max(aim[key], 0) * _BAR_WIDTH) for key in ("low", "mean", "high"))
    return "".join(
        "o" if column == mean else "-" if low <= column <= high else "." for column in range(_BAR_WIDTH + 1)
    )


def _print_aims(methods: dict[str, Any]) -> None:
    from fairgrid.credit import ranking

    click.echo("Against the exact policy gradient")
    rows = [("method", "aim", "0" + "1".rjust(_BAR_WIDTH), "noise (episodes)", "")]
    reasons: dict[str, list[str]] = {}
    for name, scores in ranking.sort_methods(methods).items():
        label = format_method_name(name, scores)
        if aim := scores["aim"]:
            noise, bias_label = format_estimate(scores["noise"], ",.0f"), ranking.get_bias_label(scores)
            rows.append((label, format_estimate(aim, "z.3f"), _format_bar(aim), noise, bias_label))
        else:
            rows.append((label, "none", "", "none", ""))
            reasons.setdefault(scores["too_few"] or scores["undefined"], []).append(name)
    common.print_table(rows)
    click.echo(f"{ranking.AIM_DESCRIPTION}\n{ranking.NOISE_DESCRIPTION}\n{ranking.BIAS_DESCRIPTION}")
    click.echo("Brackets are 95% intervals over groups.")
    for reason, names in reasons.items():
        click.echo(f"{', '.join(names)}: {reason}.")
    for name, scores in methods.items():
        if scores["extra_rollouts"]:
            click.echo(
                "{} played {extra_rollouts:,} more rollouts, of {extra_steps:,} steps.".format(name, **scores)
            )


def _print_summary(summary: dict[str, Any]) -> None:
    if "policy" in summary["targets"]:
        _print_aims(summary["targets"]["policy"]["methods"])
    elif summary["no_policy_target"]:
        click.echo(f"There is no Aπ, aim or noise: {summary['no_policy_target']}")
    else:
        click.echo("Aim and noise need the policy that generated the episodes: give --policy.")
    click.echo("\n{suite[name]}: {episodes:,} episodes of {tasks:,} tasks, {steps:,} steps".format(**summary))
    if unfinished := summary["unfinished_episodes"]:
        click.echo(
            f"{unfinished:,} episodes stop before their end; baselines add the lowest remaining return"
        )
    if summary["groups"]["largest"] == 1:
        click.echo("No baselines that compare rollouts: they need at least two of a task in a group")
    else:
        groups = summary["groups"]
        sizes = " to ".join(map(str, sorted({groups["smallest"], groups["largest"]})))
        click.echo(f"Baselines compare {groups['count']:,} groups of {sizes} rollouts")
    if "yours" not in summary["targets"]["optimal"]["methods"]:
        click.echo("The episodes have no `credit` field; name yours with --field")


def _print_step_scores(summary: dict[str, Any]) -> None:
    for grade in summary["targets"].values():
        click.echo(f"\nTarget: {grade['target']}")
        if signed := grade["signed_steps"]:
            constant = grade["constant_agreement"]
            click.echo(f"Signs count on {signed:,} steps; a constant credit would agree on {constant:.1%}")
        rows = [
            (
                format_method_name(name, scores),
                format_estimate(scores["sign_agreement"], ".1%"),
                format_estimate(scores["rank_correlation"], "z.3f"),
                format_estimate(scores["bias"], "+z.4f"),
                f"{scores['zero_credit']:.1%}",
            )
            for name, scores in grade["methods"].items()
        ]
        if rows:
            common.print_table([("method", "sign agreement", "rank correlation", "bias", "no credit"), *rows])
    click.echo("\nSigns and ranks describe the credit; they do not predict learning.")
    click.echo(f"Their brackets are 95% intervals over {summary['cluster_unit']}s.")
