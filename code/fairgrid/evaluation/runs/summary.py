"""The contents of summary.json."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from fairgrid.evaluation.policies.base import Reply, sum_usage
from fairgrid.evaluation.runs.log import FORMAT, EpisodeRecord, ExactScore, RunSettings, StateAnswer

TOKEN_LIMIT_STOP = "max_tokens_total"


def build_summary_header(settings: RunSettings) -> dict[str, Any]:
    """Return the fields that start the summary of every kind of run."""
    conditions = settings.conditions
    header = {
        "format": FORMAT,
        "kind": settings.kind,
        "suite": settings.suite.name,
        "suite_digest": conditions.suite_digest,
        "policy": settings.policy_name,
        "policy_input": conditions.policy_input,
        "labels": settings.labels,
    }
    if conditions.prompting.choose and conditions.model:
        header["temperature"] = conditions.sampling.get("temperature", 1)
    return header


def summarize_episodes(
    settings: RunSettings, episodes: Sequence[EpisodeRecord], unfinished_replies: Sequence[Reply]
) -> dict[str, Any]:
    """Summarize a sampled run. Only the token counts include `unfinished_replies`."""
    causes = Counter[str]()
    for episode in episodes:
        causes.update(episode.invalid_causes)
    turn_count, usage = sum(each.turns for each in episodes), sum_usage([*episodes, *unfinished_replies])
    return _summarize_results(settings, episodes, turn_count, causes) | usage | {"turns": turn_count}


def summarize_stopped_run(
    settings: RunSettings,
    episodes: Sequence[EpisodeRecord],
    unfinished_replies: Sequence[Reply],
    scored_task_ids: Collection[str],
) -> dict[str, Any]:
    """Summarize a sampled run that reached its token limit. Its scores cover only `scored_task_ids`."""
    scored_episodes = [episode for episode in episodes if episode.task_id in scored_task_ids]
    return {
        **summarize_episodes(settings, scored_episodes, ()),
        **sum_usage([*episodes, *unfinished_replies]),
        "stopped_by": TOKEN_LIMIT_STOP,
        "episodes": len(episodes),
        "scored_episodes": len(scored_episodes),
    }


def summarize_exact(
    settings: RunSettings, scores: Sequence[ExactScore], answers: Collection[StateAnswer]
) -> dict[str, Any]:
    """Summarize an exact run. A task counts as one episode, and `invalid_causes` counts distinct states."""
    causes = Counter(answer.cause for answer in answers if answer.cause)
    summary = _summarize_results(settings, scores, math.fsum(score.steps for score in scores), causes)
    return summary | sum_usage(answers) | {"states": len(answers)}


def _summarize_results(
    settings: RunSettings, results: Sequence[EpisodeRecord | ExactScore], turns: float, causes: Counter[str]
) -> dict[str, Any]:
    def compute_mean(values: list[float]) -> float | None:
        return math.fsum(values) / len(values) if values else None  # `fsum` is independent of the order

    planned_count = settings.tasks * settings.rollouts
    return build_summary_header(settings) | {
        "task_selection": settings.task_selection,
        "complete": len(results) == planned_count,
        "planned_episodes": planned_count,
        "episodes": len(results),
        "success_rate": compute_mean([result.success for result in results]),
        "mean_reward": compute_mean([result.reward for result in results]),
        "mean_steps": compute_mean([result.steps for result in results]),
        "invalid_rate": math.fsum(result.invalid for result in results) / turns if turns else None,
        "metrics": {
            name: compute_mean([result.metrics[name] for result in results if name in result.metrics])
            for name in sorted({name for result in results for name in result.metrics})
        },
        "invalid_causes": dict(sorted(causes.items())),
    }
