"""Trains one small policy with each credit method, and measures which scores predict its final return."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fairgrid.credit.aim import AimEstimate, AimEstimator
from fairgrid.credit.grades import to_builtins
from fairgrid.credit.methods import CONTROLS, METHODS, Method, checked_credit, chosen_baselines
from fairgrid.credit.scores import RankedValues, StepScorer
from fairgrid.credit.study_trainer import MIN_GROUP_COUNT, StudyTrainer, TrainingRun
from fairgrid.errors import InputError, LimitError
from fairgrid.evaluation.stats.intervals import estimate_mean
from fairgrid.oracle.oracle import Oracle
from fairgrid.progress import make_progress_bar
from fairgrid.suite.locate import SuiteLike
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.suite.store import Suite
from fairgrid.validation import validate_int
from fairgrid.worlds.base import EnvLike

FORMAT = 1
GRADED_EPISODE_COUNT = 3072  # of the first policy, for each seed
MAX_EPISODES = 10**8
MAX_BATCH_STEPS = 2**21  # a batch is held in memory, with the critic's features for every step
SCORES = ("forecast", "aim", "noise", "network_cosine", "sign_agreement", "rank_correlation")
MIN_UNBIASED_AIM = 0.98  # the aim from which a method counts as unbiased


def compute_forecast(aim: float, noise: float) -> float:
    """Combine `aim` and `noise` into the cosine of a one-episode update with the exact gradient."""
    return aim / math.sqrt(1 + noise)


class SeedResult(NamedTuple):
    """One method with one seed. The scores are of its credit for the first policy's episodes."""

    run: TrainingRun
    aim: AimEstimate
    network_cosine: float
    sign_agreement: float | None
    rank_correlation: float | None


@dataclass(frozen=True)
class Study:
    """The result of `run_study`."""

    settings: dict[str, Any]
    best_return: float  # the optimal return of a seed's tasks, averaged over seeds
    results: dict[str, list[SeedResult]]  # by method, one for each seed

    def summary(self) -> dict[str, Any]:
        """Return the data that `fairgrid study --json` prints.

        Returns:
            A dict whose `methods` are sorted by final return. Each has its `curves` of exact returns (one per
            seed), its `final_return` with an interval over seeds, and the mean of each score. `spearman` has
            each score's rank correlation with the final return across methods, and `unbiased` has that of
            noise among the methods whose aim is at least 0.98.
        """
        methods = {name: self._summarize_method(name, results) for name, results in self.results.items()}
        methods = dict(sorted(methods.items(), key=lambda item: -item[1]["final_return"]["mean"]))
        spearman = {score: _compute_spearman(score, methods.values()) for score in SCORES}
        unbiased_methods = [method for method in methods.values() if (method["aim"] or 0) >= MIN_UNBIASED_AIM]
        unbiased = {
            "methods": len(unbiased_methods),
            "spearman": _compute_spearman("noise", unbiased_methods),
        }
        results = {"best_return": self.best_return, "methods": methods, "spearman": spearman}
        return {"format": FORMAT, **self.settings, **results, "unbiased": unbiased}

    def plot(self) -> str:
        """Return an SVG figure of the learning curves, and of the final returns against the forecasts."""
        from fairgrid.credit.plot import render_study_svg

        return render_study_svg(self.summary())

    def _summarize_method(self, name: str, results: list[SeedResult]) -> dict[str, Any]:
        curves = np.array([result.run.returns for result in results])
        scored = [(aim.mean, noise.mean) for aim, noise, _, _ in (r.aim for r in results) if aim and noise]
        return {
            "control": name in CONTROLS,
            "final_return": to_builtins(estimate_mean(curves[:, -1], np.arange(len(curves)))),
            # A seed in which no expected update shows counts as 0.
            "forecast": sum(compute_forecast(*pair) for pair in scored) / len(results),
            "aim": _compute_mean(aim for aim, _ in scored),
            "noise": _compute_mean(noise for _, noise in scored),
            "network_cosine": _compute_mean(result.network_cosine for result in results),
            "scored_seeds": len(scored),
            "sign_agreement": _compute_mean(result.sign_agreement for result in results),
            "rank_correlation": _compute_mean(result.rank_correlation for result in results),
            "steps": _compute_mean(result.run.step_count for result in results),
            "extra_rollouts": _compute_mean(result.run.branch_cost.rollouts for result in results),
            "extra_steps": _compute_mean(result.run.branch_cost.steps for result in results),
            "curves": curves.tolist(),
        }


def _compute_mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def _orient_score(score: str, value: float | None) -> float:
    """Map a score to a number for which higher is better. None means no signal."""
    if score == "noise":
        return 0.0 if value is None else 1 / (1 + value)
    return value or 0.0


def _compute_spearman(score: str, methods: Iterable[dict[str, Any]]) -> float | None:
    pairs = [(_orient_score(score, method[score]), method["final_return"]["mean"]) for method in methods]
    if not pairs:
        return None
    x, y = map(RankedValues, np.array(pairs).T.copy())
    scale = math.sqrt(x.variance * y.variance)
    return float((x.ranks * y.ranks).mean() / scale) if scale else None


def _check_batch_size(suite: Suite, task_indices: Sequence[int], group_size: int) -> None:
    step_count = 0
    for task_count, index in enumerate(task_indices):
        step_count += MIN_GROUP_COUNT * group_size * suite.candidates[index].initial_state["max_steps"]
        if step_count > MAX_BATCH_STEPS:
            raise LimitError(
                f"tasks={len(task_indices):,} with group_size={group_size:,} exceeds the limit of "
                f"{MAX_BATCH_STEPS:,} steps in a batch; lower group_size"
                + (f", or lower tasks to at most {task_count:,}" if task_count else "")
            )


def run_study(
    suite: SuiteLike = DEFAULT_SUITE,
    *,
    methods: Mapping[str, Method] | None = None,
    baselines: Sequence[str] = tuple(METHODS),
    seeds: int = 5,
    tasks: int = 16,
    group_size: int = 8,
    updates: int = 30,
    revision: str | None = None,
    env: EnvLike | None = None,
) -> Study:
    """Train the same small network with each credit method and each control, scoring every update exactly.

    A seed fixes the tasks, the first policy and the random draws, which all methods share.

    Args:
        suite: A suite whose tasks' state graphs are within the oracle's limits.
        methods: Further methods by name, each a function from `ExactRollouts` to one number per step.
        baselines: Names from `fairgrid.credit.methods.METHODS`; all of them by default.
        seeds: The number of training runs per method.
        tasks: The number of training tasks per seed. Returns are averaged over them.
        group_size: Rollouts of each task in an update.
        updates: Steps of the optimiser, each on new episodes.
        revision: The commit, branch or tag, when the suite is a Hub id.
        env: The user's class, for a hosted world.

    Returns:
        The learning curves and scores; see `Study.summary`.

    Raises:
        InputError: An argument is invalid, a method fails, or the suite has no training tasks.
        LimitError: 4 * tasks * group_size * the step budget exceeds 2**21, or the state graphs are too large.
    """
    counts = {"seeds": seeds, "tasks": tasks, "group_size": group_size, "updates": updates}
    for name, count in counts.items():
        counts[name] = validate_int(name, count, start=2 if name == "group_size" else 1)
    if (episode_count := math.prod(counts.values())) > MAX_EPISODES:
        raise LimitError(
            f"seeds * tasks * group_size * updates must be at most {MAX_EPISODES:,}, got {episode_count:,}"
        )
    selected = chosen_baselines(baselines, methods or {})
    all_methods = {**(methods or {}), **selected, **CONTROLS}
    oracle = Oracle(suite, revision=revision, env=env)
    train_indexes = list(map(oracle.suite.candidates.get_index, oracle.suite["train"].task_ids))
    if not train_indexes:
        raise InputError(f"{oracle.suite.name} has no training tasks")
    counts["tasks"] = tasks = min(tasks, len(train_indexes))
    task_samples = [
        np.random.default_rng(seed).choice(train_indexes, tasks, replace=False).tolist()
        for seed in range(seeds)
    ]
    for task_indices in task_samples:
        _check_batch_size(oracle.suite, task_indices, group_size)
    results: dict[str, list[SeedResult]] = {name: [] for name in all_methods}
    best_returns = []
    with make_progress_bar("Training", seeds * len(all_methods), "run") as progress_bar:
        for seed, task_indices in enumerate(task_samples):
            trainer = StudyTrainer(oracle, task_indices, group_size, seed)
            best_returns.append(trainer.best_return)
            batch = trainer.sample_initial_batch(
                max(MIN_GROUP_COUNT, GRADED_EPISODE_COUNT // (tasks * group_size))
            )
            rollouts = batch.rollouts
            aimer = AimEstimator(batch.on_policy, rollouts.groups)
            scorer = StepScorer(batch.on_policy.labels, rollouts.each_step(rollouts.groups))
            for name, method in all_methods.items():
                credit = checked_credit(name, method, rollouts)
                signs, ranks, _, _ = scorer.score(RankedValues(credit))
                result = SeedResult(
                    trainer.train(name, method, updates),
                    aimer.score(credit),
                    trainer.compute_network_cosine(batch, credit),
                    signs.mean if signs else None,
                    ranks.mean if ranks else None,
                )
                results[name].append(result)
                progress_bar.update()
    settings = {"suite": {"name": oracle.suite.name, "digest": oracle.suite.digest}, **counts}
    return Study(settings, float(np.mean(best_returns)), results)
