"""The `audit` command."""

import click

from fairgrid.cli import common

_LABELS = {
    "task": "Validation tasks that are training tasks",
    "picture": "Validation tasks whose image is in training",
    "group": "Validation tasks whose split group is in training",
    "scene": "Validation tasks whose scene is in training",
    "board": "Validation tasks whose board is in training",
    "layout": "Validation tasks whose layout is in training",
    "distinct_layouts": "Validation layouts that are in training",
    "solution_states": "Validation solution states on a training solution",
}


@click.command("audit")
@common.suite_argument
@common.revision_option
@click.option("--against", metavar="OTHER", help="Compare with this suite's training split, not SUITE's own.")
@click.option("--against-revision", metavar="REVISION", help="The same as --revision, for OTHER.")
@common.env_option
@common.json_option
def command(
    suite: str,
    revision: str | None,
    against: str | None,
    against_revision: str | None,
    env: str | None,
    as_json: bool,
) -> None:
    """Measure how much of validation is already in training."""
    from fairgrid.suite.audit import audit_suite
    from fairgrid.suite.locate import load_suite

    if against is None and against_revision is not None:
        raise click.UsageError("--against-revision needs --against")
    loaded = load_suite(suite, revision=revision, env=env)
    train_suite = loaded if against is None else load_suite(against, revision=against_revision, env=env)
    overlaps = audit_suite(loaded, train_suite)
    fractions = {key: shared / total if total else 0.0 for key, (shared, total) in overlaps.items()}
    if not all(
        compared.world.spec.is_runnable or not compared.world.solver for compared in (loaded, train_suite)
    ):
        click.echo("Solutions were not compared: a hosted world plays only with --env", err=True)
    if as_json:
        table = {key: overlap._asdict() | {"share": fractions[key]} for key, overlap in overlaps.items()}
        common.print_json({"suite": loaded.name, "digest": loaded.digest, "overlap": table})
    else:
        common.print_table(
            (_LABELS[key], f"{shared:,} of {total:,}", f"{fractions[key]:.1%}")
            for key, (shared, total) in overlaps.items()
        )
