"""Paired comparisons between methods, and generalisation gaps between task sets."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fairgrid.evaluation.stats.samples import MetricSample, average_samples
from fairgrid.evaluation.stats.seeds import estimate_gap, estimate_paired_difference, restrict_to_shared_tasks
from fairgrid.reports.conditions import get_evaluation_settings
from fairgrid.reports.estimates import encode_estimate
from fairgrid.reports.pools import ScoredRun, SeedPool, group_pools
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import compute_scene_id

_COMPARED_METRICS = ("success", "reward")
_SATURATION_MARGIN = 0.02  # a success probability this close to 0 or 1 counts as deterministic


def _get_samples(pool: SeedPool, name: str, seeds: Iterable[Hashable] | None = None) -> list[MetricSample]:
    return [pool.seeds[seed]["estimates", name] for seed in seeds or pool.seeds]


def _get_policy_identity(entry: dict[str, Any]) -> Hashable:
    return entry["policy"], entry["policy_sha256"], frozenset(get_evaluation_settings(entry).items())


def _has_continuous_scores(member: ScoredRun) -> bool:
    """Return whether `member` is an exact run whose scores vary smoothly across tasks."""
    # A nearly deterministic policy scores about 0 or 1, so an unsampled task can differ by the whole range.
    success = member.scores.samples["estimates", "success"].values
    is_stochastic = np.mean((success > _SATURATION_MARGIN) & (success < 1 - _SATURATION_MARGIN)) > 0.5
    return member.result.exact and (member.entry["policy_input"] == "state" or bool(is_stochastic))


def _is_same_exact_policy(members: Sequence[ScoredRun]) -> bool:
    """Return whether all are exact runs of one built-in policy, or of one model identified by its hash."""
    entry = members[0].entry
    # A function's hash covers only its source code, not the weights or other state that it refers to.
    is_hashed_model = entry["policy_input"] == "prompt" and entry["policy_sha256"]
    if not (entry["policy_input"] == "state" or is_hashed_model):
        return False
    identities = {_get_policy_identity(member.entry) for member in members}
    return len(identities) == 1 and all(member.result.exact for member in members)


def compute_comparisons(pools: Sequence[SeedPool]) -> list[dict[str, Any]]:
    """Subtract each split's first method from the later ones, at the last step that both have."""
    comparisons = []
    for competitors in group_pools(pools, "dataset_key"):
        first, *others = group_pools(competitors, "method")
        if first[0] is not pools[0] and not any(pool.labelled for pool in pools):
            comparisons.append({"run": first[0].name, "baseline": pools[0].name, "tasks": 0})
        for other in others:
            pairs = [(pool, baseline) for pool in other for baseline in first if pool.step == baseline.step]
            comparisons.append(_compare_pools(*(pairs[-1] if pairs else (other[-1], first[-1]))))
    return comparisons


def _compare_pools(pool: SeedPool, baseline: SeedPool) -> dict[str, Any]:
    shared = {
        name: restrict_to_shared_tasks(_get_samples(pool, name), _get_samples(baseline, name))
        for name in _COMPARED_METRICS
    }
    comparison = {"run": pool.name, "baseline": baseline.name, "tasks": len(shared["reward"][0][0].tasks)}
    if not comparison["tasks"]:
        return comparison
    rewards, baseline_rewards = (average_samples(seeds).values for seeds in shared["reward"])
    members = [*pool.members, *baseline.members]
    continuous, same_policy = all(map(_has_continuous_scores, members)), _is_same_exact_policy(members)
    comparison |= {key: pool.first_entry[key] for key in ("suite", "split")}
    comparison |= {"seeds": len(pool.seeds), "baseline_seeds": len(baseline.seeds)}
    for name, pair in shared.items():
        difference = estimate_paired_difference(*pair, continuous=continuous, same_policy=same_policy)
        comparison[name] = encode_estimate(difference)
    comparison["better"] = int((rewards > baseline_rewards + 1e-9).sum())
    comparison["worse"] = int((rewards < baseline_rewards - 1e-9).sum())
    return comparison


def compute_gaps(pools: Sequence[SeedPool]) -> list[dict[str, Any]]:
    """Compute, per model, train minus validation in each suite, then the first suite minus others."""
    pools = [pool for pool in pools if not pool.first_entry.get("task_selection")]  # not samples of a split
    models = group_pools((pool for pool in pools if pool.labelled), "method", "step")
    get_train_scenes = functools.cache(_hash_train_scenes)  # hashing decodes the whole split
    return [
        _compute_gap(*pair) | {"overlap": _count_overlap(*pair, get_train_scenes)}
        for model in (*models, *_group_unlabelled_pools(pools))
        for pair in _iter_gap_pairs(model)
    ]


def _hash_train_scenes(suite: Suite) -> set[str]:
    return {compute_scene_id(suite.world, state) for state in suite["train"].states}


def _count_overlap(
    source: SeedPool, target: SeedPool, get_train_scenes: Callable[[Suite], set[str]]
) -> dict[str, int] | None:
    """Count `target`'s tasks whose id or scene is in `source`'s train split. None within one suite."""
    source_suite, target_suite = (pool.members[0].result.suite for pool in (source, target))
    if source_suite == target_suite:
        return None
    tasks = {task.task_id: task for member in target.members for task in member.result.tasks}
    train_scenes, world = get_train_scenes(source_suite), target_suite.world
    scene_count = sum(compute_scene_id(world, task.initial_state) in train_scenes for task in tasks.values())
    task_count = len(tasks.keys() & source_suite["train"].task_ids)
    return {"tasks": task_count, "scenes": scene_count, "total": len(tasks)}


def _group_unlabelled_pools(pools: Sequence[SeedPool]) -> Iterator[list[SeedPool]]:
    """Group runs by policy and settings, unless two on one split show that a name is reused."""
    models: dict[Any, list[SeedPool]] = {}
    for pool in (pool for pool in pools if not pool.labelled):
        identity = _get_policy_identity(pool.first_entry), frozenset(pool.first_entry["labels"].items())
        models.setdefault(identity, []).append(pool)
    return (model for model in models.values() if len(group_pools(model, "dataset_key")) == len(model))


def _iter_gap_pairs(model: Sequence[SeedPool]) -> Iterator[tuple[SeedPool, SeedPool]]:
    suites: dict[Hashable, dict[str, SeedPool]] = {}
    for pool in model:
        suites.setdefault(pool.dataset_key[0], {})[pool.dataset_key[1]] = pool
    for splits in suites.values():
        if "train" in splits and "validation" in splits:
            yield splits["train"], splits["validation"]
    first, *others = (splits.get("validation") or next(iter(splits.values())) for splits in suites.values())
    yield from ((first, other) for other in others if other.dataset_key[0][0] != first.dataset_key[0][0])


def _get_reward_scale(pool: SeedPool) -> Hashable:
    """Return a key that is equal for task sets in which the same play earns the same reward."""
    world = pool.members[0].result.suite.world
    budgets = frozenset(
        task.initial_state["max_steps"] for member in pool.members for task in member.result.tasks
    )
    has_only_win_reward = world.solver and world.solver.has_only_win_reward
    return world.kind if has_only_win_reward else (world.identity, world.code_sha256), budgets


def _compute_gap(source: SeedPool, target: SeedPool) -> dict[str, Any]:
    shared_seeds = [seed for seed in source.seeds if seed in target.seeds]  # the same models on both sides
    method = source.method if source.labelled else source.first_entry["policy"]
    gap: dict[str, Any] = {"method": method, "step": source.step}
    for side, pool in ("from", source), ("to", target):
        gap[side] = {key: pool.first_entry[key] for key in ("suite", "suite_digest", "split")}
        gap[side]["runs"] = [member.entry["name"] for member in pool.members]
        gap[side]["seeds"] = len(shared_seeds or pool.seeds)
    has_one_scale = source.dataset_key[0] == target.dataset_key[0] or _get_reward_scale(
        source
    ) == _get_reward_scale(target)
    for name in _COMPARED_METRICS if has_one_scale else ("success",):
        source_samples, target_samples = (_get_samples(pool, name, shared_seeds) for pool in (source, target))
        gap[name] = encode_estimate(estimate_gap(source_samples, target_samples, bool(shared_seeds)))
    return gap
