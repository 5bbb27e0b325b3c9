"""The episodes of a `fairgrid eval` run, and its policy where that is known."""

import os
from collections.abc import Iterator
from pathlib import Path

from fairgrid.errors import InputError
from fairgrid.evaluation.runs import log as run_log
from fairgrid.evaluation.runs.log import EPISODES_FILE, RunSettings, read_episodes, read_records
from fairgrid.evaluation.trajectories.formats import RawEpisode, make_line_type
from fairgrid.oracle.policies import KnownPolicy, resolve_known_policy
from fairgrid.oracle.policy_names import parse_policy_name
from fairgrid.oracle.reach import state_key
from fairgrid.oracle.table_policy import TablePolicy
from fairgrid.suite.store import Suite
from fairgrid.worlds.replay import iter_steps


def find_run_directory(path: Path) -> Path | None:
    """Return the run directory if `path` is one or is its episode log, and otherwise None."""
    directory = path.parent if path.name == EPISODES_FILE else path
    return directory if (directory / run_log.SETTINGS_FILE).exists() else None


def load_policy(run: str | os.PathLike[str]) -> TablePolicy:
    """Load the tabular policy of an exact run, for the oracle and `grade_credit`.

    Args:
        run: The directory of a complete `fairgrid eval --exact` run.

    Returns:
        The action probabilities in each state that the policy can reach.

    Raises:
        InputError: `run` is not a complete exact run.
    """
    directory = Path(run).expanduser()
    settings = run_log.read_settings(directory)
    if settings.kind != "exact":
        raise InputError(f"{directory}: only a run made with --exact holds a policy's answer in every state")
    if not (directory / run_log.SCORES_FILE).exists():
        raise InputError(f"{directory}: the run is not complete; finish it with --resume")
    return TablePolicy(run_log.read_probabilities(directory), settings.policy_name)


def read_run(
    directory: Path, settings: RunSettings, task_ids: list[str], credit_field: str
) -> Iterator[RawEpisode]:
    """Yield the episodes of a complete sampled run, sorted by task id and rollout."""
    planned_count = settings.tasks * settings.rollouts
    if (count := sum(1 for _ in read_episodes(directory, settings, task_ids))) < planned_count:
        raise InputError(
            f"{directory}: the run has {count:,} of its {planned_count:,} episodes, and wins tend to finish "
            f"first; finish it with --resume, or copy {EPISODES_FILE} out of the directory to use it as it is"
        )
    # Short episodes are logged first, so groups formed in log order would be biased.
    records = read_records(directory / EPISODES_FILE, make_line_type(credit_field, ("rollout", int)))
    for location, row in sorted(records, key=lambda record: (record[1].task_id, record[1].rollout)):
        yield RawEpisode(location, row.task_id, row.actions, row.credit, row.group, {})


def infer_policy(
    directory: Path, settings: RunSettings, suite: Suite, task_ids: list[str]
) -> KnownPolicy | None:
    """Return a sampled run's policy if it is random or ε-optimal, or stateless with logged probabilities."""
    conditions, world, table = settings.conditions, suite.world, dict[str, list[float]]()
    if conditions.policy_input == "state" and parse_policy_name(conditions.policy).kind == "epsilon":
        return resolve_known_policy(conditions.policy)
    if not settings.prompting.stateless:
        return None
    simulator, names = world.make_simulator([], 1, world.spec.cheapest_observation), (*world.actions, None)
    for _, episode in read_episodes(directory, settings, task_ids):
        if len(episode.probabilities) != len(episode.actions) or None in episode.probabilities:
            return None
        simulator.set_state(0, suite.task(episode.task_id).initial_state)
        steps = iter_steps(simulator, map(names.index, episode.actions))
        for probabilities, step in zip(episode.probabilities, steps, strict=False):
            if probabilities and not step.outcome:
                table.setdefault(state_key(world, simulator.get_state(0)), probabilities)
    return TablePolicy(table, settings.policy_name)
