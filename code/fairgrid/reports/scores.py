"""Computes one run's `MetricSample` for each metric, from which all intervals and differences follow."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.evaluation.stats.clusters import get_cluster_ids, get_cluster_unit
from fairgrid.evaluation.stats.intervals import UNLIMITED, Range
from fairgrid.evaluation.stats.samples import MetricSample
from fairgrid.oracle.oracle import Oracle
from fairgrid.reports.episodes import EvaluationResult
from fairgrid.reports.failures import RunFailures
from fairgrid.reports.strata import Stratum, iter_strata
from fairgrid.suite.tasks import Task, get_solution_length
from fairgrid.worlds.solver import Solver, require_solver

MAIN_METRICS = ("success", "reward", "regret")  # the metrics that strata and curves report
_UNIT_INTERVAL = (0.0, 1.0)
_EXACT_KS = (1, 2, 4, 8, 16)

# ("estimates", name), ("pass_at_k", k), ("funnel", stage), ("factor", name), ("drop", factor),
# or (a Stratum, name)
Key = tuple[str | Stratum, Any]


@dataclass(frozen=True)
class RunScores:
    """The per-task samples and the totals of one run."""

    samples: dict[Key, MetricSample]
    totals: dict[str, Any]  # the statistics that have no interval
    failures: RunFailures | None = None


def estimate_pass_at_k(rollouts: int, wins: int, k: int) -> float:
    """Return the unbiased pass@k: the probability of a success among `k` draws without replacement."""
    return 1 - float(np.prod(np.maximum(rollouts - wins - np.arange(k), 0) / (rollouts - np.arange(k))))


def compute_scores(result: EvaluationResult, oracle: Oracle | None) -> RunScores:
    """Compute the samples of all metrics, overall and per stratum."""
    if not result.tasks:
        totals = {"tasks": 0, "optimal_reward": None, "optimal_reward_range": None, "unproved_tasks": 0}
        return RunScores({}, totals)
    scorer = _SampleBuilder(result, oracle)
    estimates = {name: sample for name, sample in scorer.iter_metric_samples() if len(sample.tasks)}
    samples: dict[Key, MetricSample] = {("estimates", name): sample for name, sample in estimates.items()}
    samples |= {("pass_at_k", k): sample for k, sample in scorer.iter_pass_at_k_samples()}
    samples |= {("funnel", stage): sample for stage, sample in scorer.iter_milestone_samples()}
    for stratum, in_stratum in iter_strata(result.suite, result.tasks):
        for name in (name for name in MAIN_METRICS if name in estimates):
            if (mask := np.isin(estimates[name].tasks, scorer.ids[in_stratum])).any():
                samples[stratum, name] = estimates[name].select(mask)
    samples |= dict(_iter_factor_samples(result, estimates["success"]))
    return RunScores(samples, scorer.get_totals())


def _iter_factor_samples(
    result: EvaluationResult, success: MetricSample
) -> Iterator[tuple[Key, MetricSample]]:
    """Yield each factor's success, and its drop from the base tasks that the run also played."""
    indices = {task.task_id: index for index, task in enumerate(result.tasks)}
    for factor in result.suite.world.columns.factors:
        rows = np.flatnonzero([task.metadata["factor"] == factor for task in result.tasks])
        base_rows = np.array(
            [indices.get(result.tasks[row].metadata["base_task_id"], -1) for row in rows], int
        )
        if len(rows):
            yield ("factor", factor), success.select(rows)
        if (is_paired := (base_rows >= 0) & (base_rows != rows)).any():
            shifted = success.select(rows[is_paired])
            drops = success.values[base_rows[is_paired]] - shifted.values
            yield (
                ("drop", factor),
                replace(shifted, values=drops, weights=np.ones(len(drops)), bounds=(-1.0, 1.0)),
            )


class _RewardBounds(NamedTuple):
    """Bounds on each task's optimal reward. They differ where no win is proved shortest."""

    lower: np.ndarray
    upper: np.ndarray
    minimum: float  # a lower bound on any episode's return


def _get_shortest_lengths(tasks: Sequence[Task]) -> np.ndarray:
    """Return each task's shortest win length, or NaN where none is proved."""
    return np.array([task.metadata["shortest_length"] for task in tasks], float)


def _compute_reward_bounds(oracle: Oracle, tasks: Sequence[Task]) -> _RewardBounds | None:
    """Return the bounds, or None if the search for them exceeds its limit."""
    solver = require_solver(oracle.world)
    budgets = np.array([task.initial_state["max_steps"] for task in tasks])
    if solver.has_only_win_reward:  # the suite's stored lengths suffice, with no search
        solution_lengths = np.array([get_solution_length(task.metadata) for task in tasks])
        bound = np.array([task.metadata.get("lower_bound") for task in tasks], float)
        lengths = solution_lengths, np.where(np.isnan(_get_shortest_lengths(tasks)), bound, solution_lengths)
        lower, upper = (solver.compute_win_reward(steps, budgets) * (steps <= budgets) for steps in lengths)
        return _RewardBounds(lower, upper, 0.0)
    try:
        best = oracle.batch(task.initial_state for task in tasks).value
        return _RewardBounds(best, best, _compute_minimum_return(solver, tasks[0], budgets.max()))
    except LimitError:
        return None


def _compute_minimum_return(solver: Solver, task: Task, budget: int) -> float:
    """Return the lowest step reward times `budget`, plus the lowest terminal reward."""
    graph = solver.build_graph([task.initial_state])
    is_terminal = graph.outcome[graph.successor] != 0
    step_reward, terminal_reward = (graph.reward[mask].min(initial=0) for mask in (~is_terminal, is_terminal))
    return float(step_reward * budget + terminal_reward)


class _SampleBuilder:
    """Builds samples from columns that have one entry per episode, or per task in an exact run."""

    def __init__(self, result: EvaluationResult, oracle: Oracle | None) -> None:
        self._result, self._world, tasks = result, result.suite.world, result.tasks
        self._outcomes = [outcome for outcomes in result.outcomes for outcome in outcomes]
        self._rollout_counts = np.array(list(map(len, result.outcomes)))
        self._task_indices = np.repeat(np.arange(len(tasks)), self._rollout_counts)
        self.ids = np.array([int(task.task_id[:15], 16) for task in tasks], np.int64)
        self._clusters = get_cluster_ids(result.suite, tasks)
        self._reward_bounds = _compute_reward_bounds(oracle, tasks) if oracle else None
        self._shortest_lengths = _get_shortest_lengths(tasks)

    def _get_column(self, name: str) -> np.ndarray:
        return np.array([getattr(outcome, name) for outcome in self._outcomes], float)

    def _make_sample(
        self, values: Any, bounds: Range | None = None, limits: Range = UNLIMITED, weights: Any = 1.0
    ) -> MetricSample:
        """Average the column `values` per task, skipping entries that are NaN or have zero weight."""
        values = np.asarray(values, float)
        weights = np.where(np.isnan(values), 0.0, weights)
        sizes = np.bincount(self._task_indices, weights)
        totals, mask = np.bincount(self._task_indices, np.nan_to_num(values) * weights), sizes > 0
        means = totals[mask] / sizes[mask]
        return MetricSample(self.ids[mask], self._clusters[mask], means, sizes[mask], bounds, limits)

    def iter_metric_samples(self) -> Iterator[tuple[str, MetricSample]]:
        success, reward, steps, turns = map(self._get_column, ("success", "reward", "steps", "turns"))
        budget = max(task.initial_state["max_steps"] for task in self._result.tasks)
        optimum, bounds, limits = self._reward_bounds, None, self._world.spec.limits
        if optimum:
            bounds = float(min(optimum.minimum, reward.min())), float(max(optimum.upper.max(), reward.max()))
        yield "success", self._make_sample(success, _UNIT_INTERVAL)
        yield "reward", self._make_sample(reward, bounds, limits.get("reward", UNLIMITED))
        if optimum and bounds:
            proved = np.where(optimum.lower == optimum.upper, optimum.upper, math.nan)[self._task_indices]
            yield "regret", self._make_sample(np.maximum(proved - reward, 0), (0.0, bounds[1] - bounds[0]))
        yield "steps", self._make_sample(steps, limits=(1, budget))
        invalid_rate = self._get_column("invalid") / np.maximum(turns, 1)
        yield "invalid_rate", self._make_sample(invalid_rate, _UNIT_INTERVAL, weights=turns)
        if not self._result.exact:  # an exact run's expected steps include failed episodes
            extra_steps = steps - self._shortest_lengths[self._task_indices]
            yield "steps_over_optimal", self._make_sample(extra_steps, (0.0, budget), weights=success)
        for name in dict.fromkeys(name for outcome in self._outcomes for name in outcome.metrics):
            values = [outcome.metrics.get(name, math.nan) for outcome in self._outcomes]
            yield name, self._make_sample(values, limits=limits.get(name, UNLIMITED))

    def iter_pass_at_k_samples(self) -> Iterator[tuple[int, MetricSample]]:
        sizes, wins = self._rollout_counts, np.bincount(self._task_indices, self._get_column("success"))
        max_k, exact = int(sizes.max()), self._result.exact
        for k in _EXACT_KS if exact else sorted({2**power for power in range(max_k.bit_length())} | {max_k}):
            mask = exact | (sizes >= k)
            probabilities = [
                1 - (1 - won) ** k if exact else estimate_pass_at_k(size, round(won), k)
                for size, won in zip(sizes[mask], wins[mask], strict=True)
            ]
            values, weights = np.array(probabilities), np.ones(len(probabilities))
            yield k, MetricSample(self.ids[mask], self._clusters[mask], values, weights, _UNIT_INTERVAL)

    def iter_milestone_samples(self) -> Iterator[tuple[str, MetricSample]]:
        for stage in self._world.spec.milestones:
            reached = [outcome.reached.get(stage, 0) for outcome in self._outcomes]
            yield stage, self._make_sample(reached, _UNIT_INTERVAL)

    def get_totals(self) -> dict[str, Any]:
        bounds = self._reward_bounds
        optimal_range = bounds and [float(bound[self._task_indices].mean()) for bound in bounds[:2]]
        return {
            "tasks": len(self.ids),
            "clusters": len(np.unique(self._clusters)),
            "cluster_unit": get_cluster_unit(self._result.suite),
            "optimal_reward": optimal_range[0] if optimal_range and len(set(optimal_range)) == 1 else None,
            "optimal_reward_range": optimal_range,
            "unproved_tasks": int(np.isnan(self._shortest_lengths).sum()) if self._world.solver else 0,
        }
