"""The failure analysis of a run, and its summary as JSON data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fairgrid.oracle.causes import CAUSES, Loss
from fairgrid.oracle.episode_failures import EpisodeAnalysis
from fairgrid.oracle.oracle import Oracle
from fairgrid.oracle.trajectories import parse_trajectories
from fairgrid.reports.episodes import EvaluationResult
from fairgrid.reports.formatting import format_count
from fairgrid.worlds.base import World

Row = dict[str, Any]
_ESTIMATE_NOTE = (
    "The policy is stochastic. The losses, irreversible losses, milestone totals and regret are exact "
    "expectations; the other causes, and each cause's step and milestones, are estimated by sampling."
)


@dataclass(frozen=True)
class RunFailures:
    """The losses and the regret of one run. In an exact run, each task counts as one episode."""

    world: World
    episode_count: int
    losses: list[Row]
    losses_by_milestone: list[float]
    decisive_step_total: float
    regret: np.ndarray  # totals, in the layout of `make_regret_table`
    regret_episode_count: int
    notes: list[str]
    greedy_losses: list[Row] = field(
        default_factory=list
    )  # of the paths that the viewer shows for an exact run


def needs_search(world: World) -> bool:
    """Return whether the analysis would search from each visited state, which is slow."""
    return world.solver is not None and not (world.solver.always_exact and world.solver.has_values)


def analyze_failures(result: EvaluationResult, oracle: Oracle | None) -> RunFailures:
    """Classify the losses of `result`, and split its regret.

    Args:
        result: A result with at least one task.
        oracle: The suite's oracle, or None if its world has no solver.

    Returns:
        The analysis, with notes on what it could not compute.

    Raises:
        LimitError: `result` is an exact run of a stochastic policy, and a state graph exceeds its limit.
    """
    if not (result.exact and oracle):
        return _analyze_episodes(result, oracle)
    if not (policy := result.get_stochastic_policy()):
        greedy = _analyze_episodes(result, oracle)
        return replace(
            greedy, losses=[row | {"rollout": None} for row in greedy.losses], greedy_losses=greedy.losses
        )
    from fairgrid.oracle.policy_failures import PolicyAnalysis  # imports scipy.sparse

    world, task_ids = result.suite.world, [task.task_id for task in result.tasks]
    analysis = PolicyAnalysis(oracle, list(map(result.suite.candidates.get_index, task_ids)), policy)
    return RunFailures(
        world,
        len(task_ids),
        [_encode_loss(world, loss, task_ids[loss.episode], None) for loss in analysis.losses],
        analysis.losses_by_milestone.tolist(),
        analysis.decisive_step_total,
        analysis.regret,
        len(task_ids),
        [_ESTIMATE_NOTE] * bool(analysis.losses),
        _analyze_episodes(result, oracle).losses,
    )


def _analyze_episodes(result: EvaluationResult, oracle: Oracle | None) -> RunFailures:
    world, episodes = result.suite.world, list(result.iter_episodes())
    indices = {name: index for index, name in enumerate(_list_milestones(world))}
    analysis = EpisodeAnalysis(
        parse_trajectories(result.suite, [(episode.task_id, episode.actions) for episode in episodes]),
        np.array([episode.success for episode in episodes], bool),
        np.array([max(map(indices.__getitem__, episode.reached), default=0) for episode in episodes]),
        oracle,
    )
    losses, notes = analysis.losses, []
    if count := analysis.unsolved_loss_count:
        reason = "the search exceeds its limit" if oracle else "the world has no solver"
        notes.append(
            f"For {format_count(count, 'lost episode')}, {reason}: there is no decisive step, and neither a "
            "detour nor a dead end can be detected."
        )
    if 0 < analysis.regret_episode_count < len(episodes):
        notes.append(
            f"The regret split covers the {analysis.regret_episode_count:,} episodes with exact values."
        )
    return RunFailures(
        world,
        len(episodes),
        [_encode_loss(world, loss, *episodes[loss.episode][:2]) for loss in losses],
        [sum(loss.milestone == index for loss in losses) for index in indices.values()],
        sum(loss.decisive_step or 0 for loss in losses),
        analysis.regret,
        analysis.regret_episode_count,
        notes,
    )


def _list_milestones(world: World) -> tuple[str, ...]:
    return "start", *world.spec.milestones


def _encode_loss(world: World, loss: Loss, task_id: str, rollout: int | None) -> Row:
    return {
        "task_id": task_id,
        "rollout": rollout,
        "cause": CAUSES[loss.cause],
        "milestone": _list_milestones(world)[loss.milestone],
        "decisive_step": loss.decisive_step,
        "episodes": loss.probability,
    }


def summarize_failures(runs: Sequence[RunFailures]) -> Row:
    """Sum the analyses of `runs`, which are of one world, into the `failures` of a report entry."""
    milestones, losses = _list_milestones(runs[0].world), [row for run in runs for row in run.losses]
    lost_count, cause_rows = _count_episodes(losses), []
    for cause in CAUSES:
        if rows := [row for row in losses if row["cause"] == cause]:
            step_total = sum(row["episodes"] * (row["decisive_step"] or 0) for row in rows)
            counts = {
                name: _count_episodes([row for row in rows if row["milestone"] == name])
                for name in milestones
            }
            cause_rows.append(
                {
                    "cause": cause,
                    "episodes": _count_episodes(rows),
                    "share": _count_episodes(rows) / lost_count,
                    "mean_decisive_step": _compute_mean_step(step_total, rows),
                    "milestones": counts,
                }
            )
    totals = map(sum, zip(*(run.losses_by_milestone for run in runs), strict=True))
    notes = list(dict.fromkeys(note for run in runs for note in run.notes))
    return {
        "episodes": sum(run.episode_count for run in runs),
        "lost": lost_count,
        "mean_decisive_step": _compute_mean_step(sum(run.decisive_step_total for run in runs), losses),
        "causes": sorted(cause_rows, key=lambda row: -row["episodes"]),
        "milestones": dict(zip(milestones, totals, strict=True)),
        "regret": _summarize_regret(runs),
        "is_estimated": _ESTIMATE_NOTE in notes,
        "notes": notes,
    }


def _count_episodes(losses: Sequence[Row]) -> float:
    return sum(row["episodes"] for row in losses)


def _compute_mean_step(step_total: float, losses: Sequence[Row]) -> float | None:
    count = _count_episodes([row for row in losses if row["decisive_step"]])
    return step_total / count if count else None


def _summarize_regret(runs: Sequence[RunFailures]) -> Row | None:
    if not (episode_count := sum(run.regret_episode_count for run in runs)):
        return None
    world, regret = runs[0].world, np.sum([run.regret for run in runs], 0) / episode_count
    total, chosen_actions = float(regret.sum()), (*world.actions, "invalid_reply", "stop")

    def make_row(value: float, **keys: str) -> Row:
        return {**keys, "regret": float(value), "share": float(value / total) if total else None}

    by_milestone = zip(_list_milestones(world), regret.sum((1, 2)), strict=True)
    by_action = [
        make_row(value, optimal_action=world.actions[optimal], chosen_action=chosen_actions[chosen])
        for (optimal, chosen), value in np.ndenumerate(regret.sum(0))
        if value
    ]
    return {
        "total": total,
        "by_milestone": [make_row(value, milestone=name) for name, value in by_milestone if value],
        "by_action": sorted(by_action, key=lambda row: -row["regret"]),
    }
