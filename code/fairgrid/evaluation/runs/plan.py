"""A validated run that has not started: its tasks, its open policy and its settings."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from fairgrid.errors import InputError, LimitError
from fairgrid.evaluation.policies.base import Policy
from fairgrid.evaluation.policies.resolution import PolicyLike, configure_endpoint, open_policy
from fairgrid.evaluation.runs.log import MAX_EPISODES, RunSettings, SuiteSource
from fairgrid.evaluation.runs.settings import build_settings
from fairgrid.evaluation.runs.task_ids import TaskIdsLike, resolve_task_ids
from fairgrid.evaluation.runs.tasks import select_task_ids
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.prompter import get_prompter
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.suite.store import Suite
from fairgrid.validation import validate_int
from fairgrid.worlds.solver import require_solver


class RunPlan(NamedTuple):
    """Everything that determines the results of a sampled or exact run."""

    suite: Suite
    policy: Policy
    settings: RunSettings
    task_ids: list[str]  # in the order of play


@contextmanager
def open_plan(
    suite: Suite,
    source: SuiteSource,
    policy: PolicyLike,
    prompting: Prompting,
    *,
    exact: bool,
    split: str,
    tasks: int | None,
    task_ids: TaskIdsLike | None,
    rollouts: int,
    seed: int,
    labels: Mapping[str, Any] | None,
) -> Iterator[RunPlan]:
    """Validate the arguments of `run_eval`, and open the policy without sending a request."""
    rollouts = validate_int("rollouts", rollouts, MAX_EPISODES + 1, 1)
    seed = validate_int("seed", seed, 2**63)
    if tasks is not None:
        tasks = validate_int("tasks", tasks, MAX_EPISODES + 1, 1)
    selected_ids = resolve_task_ids(suite[split], task_ids)
    played_ids = select_task_ids(suite[split], tasks, selected_ids)
    if (episode_count := len(played_ids) * rollouts) > MAX_EPISODES:
        raise LimitError(f"tasks * rollouts must be at most {MAX_EPISODES:,}, got {episode_count:,}")
    if exact:
        _validate_exact_options(suite, prompting, rollouts)
        prompting = prompting.replace(stateless=True)

    with open_policy(configure_endpoint(policy, prompting.choose, greedy=exact), suite, seed) as policy:
        if exact and policy.samples_text:
            raise InputError("--exact cannot score a policy that samples text; add --choose, or give -T 0")
        if policy.scores_choices:
            prompting = prompting.replace(choose=True)
        first_prompt = None
        if policy.input_kind != "state":
            with Dialogue(suite, split, prompting=prompting) as dialogue:
                dialogue.reset(task_id=played_ids[0])
                first_prompt = dialogue.prompt()
        settings = build_settings(
            "exact" if exact else "episodes",
            source,
            suite,
            split,
            policy,
            prompting,
            seed=seed,
            tasks=len(played_ids),
            rollouts=rollouts,
            labels=labels,
            system_prompt=get_prompter(suite, prompting).system,
            first_prompt=first_prompt,
        )
        settings.task_ids = selected_ids
        yield RunPlan(suite, policy, settings, played_ids)


def _validate_exact_options(suite: Suite, prompting: Prompting, rollouts: int) -> None:
    require_solver(suite.world)
    if rollouts > 1:
        raise InputError(f"--exact averages over all rollouts, so it takes no -r; got {rollouts}")
    if (count := prompting.actions_per_reply) > 1:
        raise InputError(f"--exact needs one action a reply, so it takes no --actions-per-reply; got {count}")
    if prompting.history:
        raise InputError(
            f"--exact needs a stateless prompt, so it takes no --history; got {prompting.history}"
        )
