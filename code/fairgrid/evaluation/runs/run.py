"""`run_eval`: evaluating a policy on a suite."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import Policy
from fairgrid.evaluation.policies.resolution import PolicyLike
from fairgrid.evaluation.runs.directory import has_results, merge_settings
from fairgrid.evaluation.runs.episodes import run_episodes
from fairgrid.evaluation.runs.log import read_settings
from fairgrid.evaluation.runs.plan import RunPlan, open_plan
from fairgrid.evaluation.runs.session import IncompleteRunError, OnStart, RunSession
from fairgrid.evaluation.runs.task_ids import TaskIdsLike
from fairgrid.evaluation.runs.tasks import (
    load_run_suite,
    load_suite_with_source,
    resolve_split,
)
from fairgrid.play.dialogue.prompting import Prompting, resolve_prompting
from fairgrid.suite.locate import SuiteLike
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.validation import validate_int
from fairgrid.worlds.base import EnvLike

__all__ = ["IncompleteRunError", "run_eval"]


def run_eval(
    suite: SuiteLike = DEFAULT_SUITE,
    *,
    policy: PolicyLike,
    prompting: Prompting | Mapping[str, Any] | str | None = None,
    exact: bool = False,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    split: str | None = None,
    tasks: int | None = None,
    task_ids: TaskIdsLike | None = None,
    rollouts: int = 1,
    seed: int = 0,
    concurrency: int | None = None,
    labels: Mapping[str, str | float] | None = None,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    engine: str | None = None,
    revision: str | None = None,
    text_only: bool | None = None,
    tag: str | None = None,
    dry_run: bool = False,
    max_tokens_total: int | None = None,
    on_start: OnStart | None = None,
) -> dict[str, Any]:
    """Evaluate a policy on a suite, and log its replies in a run directory.

    Args:
        suite: A shipped name, a directory, a Hub id or a loaded suite.
        policy: "oracle", "random", "epsilon:E", a function from a `Prompt` to a reply's text or to
            probabilities by action name (or its "MODULE:NAME"), a `Batched`, an `Endpoint` or a `LocalModel`.
        prompting: What the policy is shown. The default is `policy.prompting` if the policy has one, and
            otherwise `Prompting()`.
        exact: Compute expected scores instead of sampling episodes. The policy is queried in each state that
            it can reach, with no step counter and no history. A policy that samples its text is rejected.
        out: The run directory; by default a new one under runs/. It must hold no results unless `resume`.
        resume: Continue the run in `out`. The caller guarantees that the policy's weights are unchanged.
        split: "validation" or "train". The default is "validation", unless the suite holds out no task.
        tasks: The number of tasks, taken from the start of one fixed shuffle; all by default.
        task_ids: Play only these tasks: ids or unique prefixes, or the path of a file that lists them. The
            result is then not a score of the split, and its `task_selection` is not None.
        rollouts: The number of episodes per task.
        seed: Seeds the built-in policies and the sampling of actions from a policy's probabilities.
        concurrency: The number of requests in flight. A function is called from that many threads.
        labels: Stored with the run, for reports to pool by, such as {"method": "ppo", "seed": 1, "step": 50}.
        env: The class that a hosted world may run, or its "FILE.py:Class".
        env_args: Env arguments from which to derive another task set of the suite.
        engine: Sets `env_args["engine"]`, such as "fast" in Memory Maze.
        revision: The commit, branch or tag, when `suite` is a Hub id.
        text_only: Overrides that field of `prompting`.
        tag: Overrides that field of `prompting`.
        dry_run: Return an estimate of the cost instead, without calling the policy or writing a run.
        max_tokens_total: Stop before the run's prompt and completion tokens exceed this total, which
            includes the sessions before a resume.
        on_start: Called with the run directory and the number of results that it already holds.

    Returns:
        The contents of summary.json, and the path of the run directory under the key `folder`. With
        `dry_run`, `low` and `high` for each of `requests`, `images`, `prompt_tokens` and `completion_tokens`.

    Raises:
        InputError: An argument is invalid, or `out` holds results that this run cannot continue.
        LimitError: The run has over a million episodes, or an exact run reaches too many states.
        IncompleteRunError: A server or the function failed, or the run reached `max_tokens_total`. The
            affected episodes are not scored.
    """
    if prompting is None and isinstance(policy, Policy):
        prompting = policy.prompting
    prompting = resolve_prompting(prompting, text_only=text_only, tag=tag)
    env_args = dict(env_args or {})
    if engine is not None and env_args.setdefault("engine", engine) != engine:
        raise InputError(f"engine is given twice: as {engine!r}, and as {env_args['engine']!r} in env_args")
    suite, source = load_suite_with_source(suite, revision, env_args, env)
    if resume and out is not None and has_results(directory := Path(out).expanduser()):
        # A run keeps its original tasks and grammar, even if the defaults have changed since.
        stored = read_settings(directory)
        old, new = ((each.name, each.revision, each.arguments) for each in (stored.suite, source))
        if old == new and suite.digest != stored.conditions.suite_digest:
            with suppress(InputError):  # the session then rejects the directory, and names the digest
                suite = load_run_suite(directory, stored, env=env)
        prompting = prompting.replace(grammar=stored.prompting.grammar)
    with open_plan(
        suite,
        source,
        policy,
        prompting,
        exact=exact,
        split=resolve_split(suite, split),
        tasks=tasks,
        task_ids=task_ids,
        rollouts=rollouts,
        seed=seed,
        labels=labels,
    ) as plan:
        return execute_plan(plan, out, resume, concurrency, dry_run, max_tokens_total, on_start)


def execute_plan(
    plan: RunPlan,
    out: str | os.PathLike[str] | None,
    resume: bool,
    concurrency: int | None,
    dry_run: bool,
    max_tokens_total: int | None,
    on_start: OnStart | None,
) -> dict[str, Any]:
    """Run `plan`, or estimate its cost. The other arguments and the result are those of `run_eval`."""
    if max_tokens_total is not None:
        max_tokens_total = validate_int("max_tokens_total", max_tokens_total, start=1)
        if plan.policy.input_kind != "prompt":
            raise InputError(
                f"--max-tokens-total needs --model or --hf, which report tokens; got {plan.policy.name!r}"
            )
    heavy = plan.suite.world.spec.is_memory_heavy
    session = RunSession(out, plan.settings, plan.policy, resume, concurrency, on_start, heavy)
    if dry_run:
        from fairgrid.evaluation.runs.cost import estimate_cost

        if session.directory.exists():  # reject a directory that the real run would reject
            merge_settings(session.directory, plan.settings, resume)
        return estimate_cost(plan, session.directory if resume else None)
    with session:
        if plan.settings.kind == "episodes":
            return run_episodes(session, plan, max_tokens_total)
        from fairgrid.evaluation.runs.exact import run_exact

        return run_exact(session, plan, max_tokens_total)
