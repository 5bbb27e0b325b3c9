"""A run directory, replayed for a report."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fairgrid.evaluation.policies.credentials import MASK, Redactor, mask_credentials
from fairgrid.evaluation.runs.log import SETTINGS_FILE
from fairgrid.evaluation.runs.replay import ReplayedEpisode, TaskResults, replay_run
from fairgrid.files import read_json
from fairgrid.play.dialogue.grammar import CAUSES
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.reports.conditions import get_conditions
from fairgrid.reports.episodes import EpisodeActions, EpisodeOutcome, EpisodeView, EvaluationResult, ReplyTurn
from fairgrid.reports.grades import compute_grades
from fairgrid.suite.locate import SuiteLike
from fairgrid.worlds.base import EnvLike, Simulator

_MIN_SECRET_LENGTH = 8


class RunDirectoryResult(EvaluationResult):
    """The result of a sampled or exact run. `suite` replaces a suite that has moved."""

    def __init__(self, directory: Path, suite: SuiteLike | None, env: EnvLike | None) -> None:
        self._run = run = replay_run(directory, suite, env=env)
        self.path, self.suite, self.split = directory, run.suite, run.settings.conditions.split
        self.tasks = [results.task for results in run.results]
        self.outcomes = list(map(_get_outcomes, run.results))
        replays = [replayed for results in run.results for replayed in results.rollouts]
        self.metadata = {**run.summary, **get_conditions(run.settings)}
        self.metadata["cut_off_replies"] = sum(len(replayed.episode.cut_off) for replayed in replays)

    @cached_property
    def _redactor(self) -> Redactor:
        stored_sampling = read_json(self.path / SETTINGS_FILE)["conditions"]["sampling"]
        return Redactor(_iter_masked_values(stored_sampling, mask_credentials(stored_sampling)))

    def redact_text(self, text: str) -> str:
        return self._redactor.redact_text(text)

    @cached_property
    def _replays(self) -> list[list[ReplayedEpisode]]:
        """Each task's rollouts, or its greedy episode in an exact run."""
        run = self._run
        return [
            results.rollouts or [run.build_greedy_episode(results.task.task_id)] for results in run.results
        ]

    def iter_episodes(self) -> Iterator[EpisodeActions]:
        for replayed in itertools.chain.from_iterable(self._replays):
            episode = replayed.episode
            yield EpisodeActions(
                episode.task_id, episode.rollout, episode.actions, episode.success, replayed.reached
            )

    def get_stochastic_policy(self) -> Mapping[str, Sequence[float]] | None:
        probabilities = {key: answer.probabilities for key, answer in self._run.answers.items()}
        if all(sum(map(bool, row)) == 1 for row in probabilities.values()):
            return None
        return probabilities

    def get_episode_views(self, task_index: int) -> list[EpisodeView]:
        return list(map(self._make_view, self._replays[task_index]))

    def _make_view(self, replayed: ReplayedEpisode) -> EpisodeView:
        episode = replayed.episode

        def replay(on_state: Callable[[Simulator], None]) -> Iterator[Prompt]:
            for dialogue in self._run.iter_turns(
                episode, watch=lambda dialogue: on_state(dialogue.env.simulator)
            ):
                if not dialogue.steps:
                    on_state(dialogue.env.simulator)
                if not dialogue.done:
                    yield dialogue.prompt()

        count = len(episode.replies)
        turns = map(
            ReplyTurn,
            episode.steps_by_turn,
            map(self.redact_text, episode.replies),
            map(self.redact_text, episode.reasoning or [""] * count),
            [cause and CAUSES[cause] for cause in replayed.causes],
            episode.probabilities or [None] * count,
        )
        ending = "won" if episode.success else "lost"
        return EpisodeView(episode.rollout, ending, episode.actions, replayed.rewards, list(turns), replay)

    def compute_success_by_step(self) -> np.ndarray | None:
        return self._run.wins_by_step if self.exact else super().compute_success_by_step()

    def grade_credit(self, baselines: Sequence[str]) -> dict[str, Any] | None:
        is_graded = baselines and self.metadata["complete"]
        return compute_grades(self.path, self.suite, baselines) if is_graded else None


def _iter_masked_values(value: Any, masked: Any) -> Iterator[str]:
    """Yield the strings in the JSON `value` that are replaced in `masked`, except short placeholders."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _iter_masked_values(value[key], MASK if masked == MASK else masked[key])
    elif isinstance(value, str) and masked == MASK and len(value) >= _MIN_SECRET_LENGTH:
        yield value


def _get_outcomes(results: TaskResults) -> list[EpisodeOutcome]:
    if score := results.exact:
        counts = score.steps, score.steps, score.invalid
        return [EpisodeOutcome(score.success, score.reward, *counts, score.metrics, score.reached)]
    outcomes = []
    for replayed in results.rollouts:
        episode, reached = replayed.episode, dict.fromkeys(replayed.reached, 1.0)
        counts = episode.steps, episode.turns, episode.invalid
        outcomes.append(EpisodeOutcome(episode.success, episode.reward, *counts, episode.metrics, reached))
    return outcomes
