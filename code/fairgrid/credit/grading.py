"""Grades per-step credit, the user's and the baselines', against the exact gradient and advantages."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from fairgrid.credit.aim import AimEstimate, AimEstimator
from fairgrid.credit.grades import YOURS, Cost, Grade, Grades, MethodScores, PolicyWarning, sum_costs
from fairgrid.credit.methods import CONTROLS, NEED_NO_GROUPS, Method, checked_credit, chosen_baselines
from fairgrid.credit.on_policy import OnPolicyBatch, detect_policy_mismatch, replay_on_policy
from fairgrid.credit.rollouts import Rollouts, factorize
from fairgrid.credit.scores import RankedValues, StepScorer
from fairgrid.credit.transitions import TransitionCache
from fairgrid.errors import InputError, LimitError
from fairgrid.evaluation.stats.clusters import get_cluster_indexes
from fairgrid.evaluation.trajectories.files import TrajectoriesLike, load_trajectories
from fairgrid.evaluation.trajectories.run_directories import load_policy
from fairgrid.oracle.labels import EpisodesByTask
from fairgrid.oracle.oracle import Oracle, validate_gamma
from fairgrid.oracle.policies import (
    EpsilonOptimal,
    KnownPolicy,
    PolicyLike,
    UnknownStateError,
    resolve_known_policy,
)
from fairgrid.oracle.probabilities import convert_to_floats
from fairgrid.oracle.trajectories import Labels, Trajectories, iter_table_rows
from fairgrid.suite.locate import SuiteLike
from fairgrid.validation import validate_int
from fairgrid.worlds.base import start_task
from fairgrid.worlds.compiled import CORE_COUNT
from fairgrid.worlds.solver import require_solver

DEFAULT_BASELINES = ("grpo", "rloo", "gigpo")
_MAX_THREADS = 4  # each holds several arrays as long as the log


def grade_credit(
    source: TrajectoriesLike,
    suite: SuiteLike | None = None,
    *,
    policy: PolicyLike | os.PathLike[str] = None,
    gamma: float = 1.0,
    baselines: Sequence[str] = DEFAULT_BASELINES,
    methods: Mapping[str, Method] | None = None,
    group_size: int | None = None,
    values: Any = None,
    **reading: Any,
) -> Grades:
    """Grade the episodes' `credit`, and some baselines on the same episodes.

    Scores against A* need no policy. A known policy adds scores against Aπ, the controls, `aim` (the cosine
    with the exact policy gradient) and `noise` (the gradient noise scale). If the episodes are very unlikely
    under that policy, a `PolicyWarning` is issued.

    Args:
        source: The episodes, as for `load_trajectories`.
        suite: As for `load_trajectories`.
        policy: The policy that generated the episodes: as for `Oracle`, or the directory of an exact run.
            It is inferred for `Oracle.sample`, exact runs, and runs of the random and ε-optimal policies.
        gamma: The discount factor of the exact advantages.
        baselines: Names from `fairgrid.credit.methods.METHODS`.
        methods: Further methods by name, each a function from `Rollouts` to one number per step.
        group_size: The number of consecutive rollouts of a task in a group. By default a group is all of a
            task's rollouts that share a `group` value, or all of them if there is no such field.
        values: A critic's value before each step, for "gae": the name of a field, or one flat array.
        **reading: Further keywords for `load_trajectories`.

    Returns:
        The grades; see `Grades.summary`.

    Raises:
        InputError: An argument or episode is invalid, or an action has probability 0 under the policy.
        LimitError: A task's state graph exceeds the oracle's limits.
        UnknownStateError: `policy` has no probabilities for a state that it can reach.
    """
    gamma, known = validate_gamma(gamma), _resolve_policy(policy)
    selected = chosen_baselines(baselines, methods or {})
    episodes, critic_values = _load_episodes(source, suite, values, reading)
    if episodes.credit is not None and YOURS in (methods or ()):
        raise InputError(f"methods must not use the name {YOURS!r}, which denotes the episodes' own credit")
    if policy is None:
        known = episodes.policy
    elif known and (actual := episodes.policy) and known.fixed and actual.fixed and known != actual:
        raise InputError(f"policy must be {actual}, which generated the episodes, got {known}")
    if not len(episodes.actions):
        raise InputError(f"{episodes.where(0)}: no episode has any action")
    oracle, by_task = Oracle(episodes.suite), EpisodesByTask(episodes)
    groups = _assign_groups(episodes, group_size)
    if groups.max() + 1 == len(groups):  # no rollout has another to be compared with
        selected = {name: method for name, method in selected.items() if name in NEED_NO_GROUPS}

    batch, no_policy_reason = None, None if known else episodes.unknown_policy_reason
    try:
        if known:
            batch = replay_on_policy(
                by_task, by_task.iter_with_progress(oracle.iter_task_graphs(by_task.tasks)), known, gamma
            )
    except (LimitError, UnknownStateError) as error:
        if policy is not None:
            raise
        no_policy_reason = str(error)
    optimal = batch.optimal if batch else oracle.label_all(episodes, gamma)
    labels = {"policy": batch.labels, "optimal": optimal} if batch else {"optimal": optimal}
    if warning := batch and detect_policy_mismatch(batch):
        warnings.warn(warning, PolicyWarning, stacklevel=2)

    costs: dict[str, list[Cost]] = {}
    lengths = np.diff(episodes.offsets)
    states = batch.states if batch else factorize(episodes.tasks.repeat(lengths), optimal.situation)
    fields = TransitionCache(episodes.suite).get_rollout_fields(episodes, optimal, states)
    fields.update(rewards=_charge_unfinished_episodes(episodes, optimal), groups=groups, values=critic_values)
    build_rollouts = batch.build_rollouts if batch else functools.partial(Rollouts, offsets=episodes.offsets)

    def compute_credit(name: str, method: Method) -> np.ndarray:
        def branch(count: int) -> np.ndarray:
            if not batch:
                raise InputError(f"{name} samples further rollouts, so it needs a known policy")
            returns, step_count = oracle.branch_returns(episodes, known, count, gamma)
            costs.setdefault(name, []).append(Cost(returns.size, step_count))
            return returns

        return checked_credit(name, method, build_rollouts(**fields, branch=branch))

    for name in {"gae", "vineppo"} & {*selected}:  # these estimate the advantage at the graded `gamma`
        selected[name] = functools.partial(selected[name], gamma=gamma)  # type: ignore[call-arg]
    credit = {} if episodes.credit is None else {YOURS: episodes.credit}
    credit |= {name: compute_credit(name, method) for name, method in (methods or {}).items()}
    built_in = selected | CONTROLS if batch else selected
    with ThreadPoolExecutor(min(CORE_COUNT, _MAX_THREADS)) as pool:
        aim_future = pool.submit(_build_aim_function, batch, groups, warning)
        clusters = _get_episode_clusters(episodes).repeat(lengths)
        scorers = dict(
            zip(labels, pool.map(StepScorer, labels.values(), [clusters] * len(labels)), strict=True)
        )

        def score_method(name: str) -> dict[str, MethodScores]:
            step_credit = credit[name] if name in credit else compute_credit(name, built_in[name])
            ranked, is_control = RankedValues(step_credit), name in CONTROLS
            return {
                key: MethodScores(
                    *(aim_future.result()[0](step_credit) if key == "policy" else AimEstimate()),
                    *scorer.score(ranked),
                    is_control,
                    *sum_costs(costs.get(name, ())),
                )
                for key, scorer in scorers.items()
                if key == "policy" or not is_control
            }

        scores = dict(zip(names := [*credit, *built_in], pool.map(score_method, names), strict=True))
    grades = {
        key: Grade(
            labels[key],
            int(scorer.is_signed.sum()),
            scorer.constant_agreement,
            {name: by_target[key] for name, by_target in scores.items() if key in by_target},
        )
        for key, scorer in scorers.items()
    }
    return Grades(episodes, groups, grades, no_policy_reason, warning or None, aim_future.result()[1])


def _charge_unfinished_episodes(episodes: Trajectories, labels: Labels) -> np.ndarray:
    """Return the step rewards, adding the lowest remaining return to each unfinished episode."""
    world, offsets = episodes.suite.world, episodes.offsets
    unfinished = np.flatnonzero((labels.outcome == 0) & (np.diff(offsets) > 0))
    if not len(unfinished) or require_solver(world).has_only_win_reward:
        return labels.reward
    rewards = labels.reward.copy()
    simulator = world.make_simulator(episodes.suite.candidates.states, 1, world.spec.cheapest_observation)
    for episode in unfinished:
        start_task(simulator, int(episodes.tasks[episode]))
        for action in episodes.actions[offsets[episode] : offsets[episode + 1]].tolist():
            simulator.step_one(action)
        rewards[offsets[episode + 1] - 1] += world.scorer.get_lowest_return(simulator.get_state(0))
    return rewards


def _build_aim_function(
    batch: OnPolicyBatch | None, groups: np.ndarray, warning: str | None
) -> tuple[Callable[[np.ndarray], AimEstimate], float | None]:
    """Return a function that estimates aim and noise, and the fraction of the gradient that it covers."""
    if not batch or warning:
        return lambda credit: AimEstimate(undefined="the episodes do not look like the policy's own"), None
    aimer = AimEstimator(batch, groups)
    return aimer.score, aimer.coverage


def _resolve_policy(policy: PolicyLike | os.PathLike[str]) -> KnownPolicy | None:
    if isinstance(policy, os.PathLike):
        return load_policy(policy)
    try:
        return None if policy is None else resolve_known_policy(policy) or EpsilonOptimal(0.0)
    except InputError:
        if isinstance(policy, str) and Path(policy).expanduser().is_dir():
            return load_policy(policy)
        raise


def _load_episodes(
    source: TrajectoriesLike, suite: SuiteLike | None, values: Any, reading: dict[str, Any]
) -> tuple[Trajectories, np.ndarray | None]:
    """Return the episodes and the critic's values."""
    if isinstance(values, str):
        if isinstance(source, Trajectories):
            raise InputError(f"values must be an array when source is a Trajectories, got {values!r}")
        source = source if isinstance(source, str | os.PathLike) else list(iter_table_rows(source))
        critic_options: dict[str, Any] = reading | {"field": values}
        values = load_trajectories(source, suite, **critic_options).credit
    episodes = load_trajectories(source, suite, **reading)
    if values is None:
        return episodes, None
    if (values := convert_to_floats(values)).shape != episodes.actions.shape or not np.isfinite(values).all():
        raise InputError(
            f"values must be {len(episodes.actions):,} finite numbers, one per step, got {values!r:.80}"
        )
    return episodes, values


def _assign_groups(episodes: Trajectories, size: int | None) -> np.ndarray:
    groups = (
        factorize(episodes.tasks) if episodes.groups is None else factorize(episodes.tasks, episodes.groups)
    )
    if size is None:
        return groups
    size = validate_int("group_size", size, start=1)
    order = groups.argsort(kind="stable")
    positions = np.empty_like(groups)
    positions[order] = np.arange(len(groups)) - groups[order].searchsorted(groups[order])
    return factorize(groups, positions // min(size, len(groups)))


def _get_episode_clusters(episodes: Trajectories) -> np.ndarray:
    tasks, inverse = np.unique(episodes.tasks, return_inverse=True)
    distinct_tasks = map(episodes.suite.candidates.__getitem__, tasks.tolist())
    return get_cluster_indexes(episodes.suite, distinct_tasks)[inverse]
