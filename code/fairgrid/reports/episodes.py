"""The input of a report: replayed episodes from a run directory or a trajectory file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import Task
from fairgrid.worlds.base import Simulator


class EpisodeOutcome(NamedTuple):
    """The statistics of one episode. In an exact run, their expectations for one task."""

    success: float
    reward: float
    steps: float
    turns: float
    invalid: float
    metrics: dict[str, float]
    reached: dict[str, float]  # by milestone; absent if not reached


class EpisodeActions(NamedTuple):
    """The input of failure analysis for one episode."""

    task_id: str
    rollout: int
    actions: Sequence[str | None]
    success: bool
    reached: Collection[str]  # milestones


class ReplyTurn(NamedTuple):
    """One reply of the policy."""

    steps: int  # the number of environment steps that it took
    reply: str
    reasoning: str
    cause: str | None  # a description of why it was invalid
    probabilities: list[float] | None  # of each action, then of an invalid reply


@dataclass(frozen=True)
class EpisodeView:
    """One episode, as the viewer displays it."""

    rollout: int
    ending: str  # won, lost, or stopped before its end
    actions: list[str | None]
    rewards: list[float]
    turns: list[ReplyTurn]  # empty if no reply is on record
    # Replays the episode and yields each turn's prompt. The callback gets the simulator at the start and
    # after each step.
    replay: Callable[[Callable[[Simulator], None]], Iterator[Prompt]]
    credit: list[float] | None = None


class EvaluationResult(ABC):
    """One policy's results on some tasks of one split."""

    path: Path
    suite: Suite
    split: str
    tasks: list[Task]  # in the order of their ids
    outcomes: list[list[EpisodeOutcome]]  # for each task, one or more
    # JSON data for the report: the keys of a run's summary.json, and the conditions that it ran under.
    metadata: dict[str, Any]

    @property
    def exact(self) -> bool:
        return self.metadata["kind"] == "exact"

    @abstractmethod
    def get_episode_views(self, task_index: int) -> list[EpisodeView]:
        """Return the episodes of `tasks[task_index]`."""

    @abstractmethod
    def grade_credit(self, baselines: Sequence[str]) -> dict[str, Any] | None:
        """Return the summary of `fairgrid credit`, if there are `baselines` or the episodes have credit."""

    @abstractmethod
    def iter_episodes(self) -> Iterator[EpisodeActions]:
        """Yield all episodes in task order. For an exact run, yield each task's greedy episode."""

    def get_stochastic_policy(self) -> Mapping[str, Sequence[float]] | None:
        """Return an exact run's action probabilities by `state_key`, unless all are 0 or 1."""
        return None

    def redact_text(self, text: str) -> str:
        """Return logged `text` without the credentials that the source's settings hold."""
        return text

    def compute_success_by_step(self) -> np.ndarray | None:
        """Return the success rate within 0, 1, 2 ... actions, up to the largest budget."""
        if not self.tasks:
            return None
        all_outcomes = [outcome for outcomes in self.outcomes for outcome in outcomes]
        steps = np.array([outcome.steps for outcome in all_outcomes if outcome.success], int)
        budget = max(task.initial_state["max_steps"] for task in self.tasks)
        return np.bincount(steps, minlength=budget + 1).cumsum() / len(all_outcomes)
