"""A trajectory file, replayed for a report. It stores no scores, so all metrics are computed here."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fairgrid.errors import InputError
from fairgrid.evaluation.trajectories.files import load_trajectories
from fairgrid.oracle.trajectories import Numbers, Trajectories, join_trajectories
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.progress import make_progress_bar
from fairgrid.reports.conditions import DEFAULT_CONDITIONS
from fairgrid.reports.episodes import EpisodeActions, EpisodeOutcome, EpisodeView, EvaluationResult
from fairgrid.reports.grades import compute_grades
from fairgrid.suite.locate import SuiteLike
from fairgrid.worlds.base import SUCCESS, EnvLike, Simulator, start_task
from fairgrid.worlds.replay import MilestoneTracker, iter_steps


class _Replay(NamedTuple):
    episode: int  # its index in the file
    outcome: EpisodeOutcome
    rewards: list[float]
    ended: bool


def load_split_results(
    source: Any, suite: SuiteLike | None, env: EnvLike | None, numbers: Numbers | None
) -> list[EvaluationResult]:
    """Load `source` as one result per split, so that train and validation tasks never share a score."""
    episodes = load_trajectories(source, suite, env=env, numbers=numbers)
    path = source if isinstance(source, Path) else Path("trajectories")
    episodes_by_task = defaultdict[int, list[int]](list)
    for episode, task in enumerate(episodes.tasks.tolist()):
        episodes_by_task[task].append(episode)
    splits = defaultdict[str, dict[int, list[int]]](dict)
    for task in sorted(episodes_by_task, key=episodes.suite.candidates.task_ids.__getitem__):
        splits[episodes.suite.candidates[task].metadata["split"]][task] = episodes_by_task[task]
    return [TrajectoryFileResult(path, episodes, split, splits[split]) for split in sorted(splits)]


class TrajectoryFileResult(EvaluationResult):
    """The episodes of `split`. `episodes_by_task` maps a candidate index to episode indices."""

    def __init__(
        self, path: Path, episodes: Trajectories, split: str, episodes_by_task: dict[int, list[int]]
    ) -> None:
        self.path, self.suite, self.split, self._episodes = path, episodes.suite, split, episodes
        self.tasks = [self.suite.candidates[task] for task in episodes_by_task]
        self._replays = []
        simulator = self._make_simulator()
        with make_progress_bar("Playing", len(episodes_by_task), "task") as bar:
            for indices in episodes_by_task.values():
                tracker = MilestoneTracker(simulator)
                self._replays.append([self._score_episode(simulator, index, tracker) for index in indices])
                bar.update()
        self.outcomes = [[replay.outcome for replay in task_replays] for task_replays in self._replays]
        self.metadata = self._build_metadata()

    def _make_simulator(self) -> Simulator:
        world = self.suite.world
        return world.make_simulator(self.suite.candidates.states, 1, world.spec.cheapest_observation)

    def _get_step_slice(self, episode: int) -> slice:
        return slice(*self._episodes.offsets[episode : episode + 2])

    def _get_actions(self, episode: int) -> list[int]:
        return self._episodes.actions[self._get_step_slice(episode)].tolist()

    def _score_episode(self, simulator: Simulator, episode: int, tracker: MilestoneTracker) -> _Replay:

        world, actions = self.suite.world, self._get_actions(episode)
        rewards, ending = [], 0
        start_task(simulator, int(self._episodes.tasks[episode]))
        for step in iter_steps(simulator, actions):
            tracker.record_state()
            if step.action_count:
                rewards.append(step.reward)
                ending = step.outcome
        if len(rewards) < len(actions):
            where = self._episodes.where(episode)
            raise InputError(f"{where}: the episode ends after {len(rewards)} of its {len(actions)} actions")
        reached = dict.fromkeys(tracker.pop_milestones(), 1.0)
        counts = len(actions), len(actions), actions.count(len(world.actions))
        last_state = simulator.get_state(0)
        # Where steps have a cost, stopping early must not score higher than playing on.
        total_reward = sum(rewards) + (0.0 if ending else world.scorer.get_lowest_return(last_state))
        metrics = world.scorer.get_metrics(last_state)
        outcome = EpisodeOutcome(bool(ending & SUCCESS), total_reward, *counts, metrics, reached)
        return _Replay(episode, outcome, rewards, bool(ending))

    def _build_metadata(self) -> dict[str, Any]:
        all_replays = [replay for task_replays in self._replays for replay in task_replays]
        statistics = [replay.outcome[:5] for replay in all_replays]
        success, reward, steps, _, invalid = np.mean(statistics, 0).tolist()
        return DEFAULT_CONDITIONS | {
            "kind": "trajectories",
            "suite": self.suite.name,
            "suite_digest": self.suite.digest,
            "world_sha256": self.suite.world.code_sha256,
            "policy": self.path.name,
            "labels": {},
            "complete": True,
            "planned_episodes": len(all_replays),
            "episodes": len(all_replays),
            "unfinished_episodes": sum(not replay.ended for replay in all_replays),
            "rollouts": max(map(len, self._replays)),
            "success_rate": success,
            "mean_reward": reward,
            "mean_steps": steps,
            "invalid_rate": invalid / steps if steps else None,
        }

    def iter_episodes(self) -> Iterator[EpisodeActions]:
        names = (*self.suite.world.actions, None)
        for task, replays in zip(self.tasks, self._replays, strict=True):
            for rollout, (episode, outcome, *_) in enumerate(replays):
                actions = [names[action] for action in self._get_actions(episode)]
                yield EpisodeActions(task.task_id, rollout, actions, bool(outcome.success), outcome.reached)

    def get_episode_views(self, task_index: int) -> list[EpisodeView]:
        names, credit = (*self.suite.world.actions, None), self._episodes.credit
        return [
            EpisodeView(
                rollout,
                "won" if outcome.success else "lost" if ended else "stopped",
                [names[action] for action in self._get_actions(episode)],
                rewards,
                [],
                functools.partial(self._replay_episode, episode),
                None if credit is None else credit[self._get_step_slice(episode)].tolist(),
            )
            for rollout, (episode, outcome, rewards, ended) in enumerate(self._replays[task_index])
        ]

    def _replay_episode(self, episode: int, on_state: Callable[[Simulator], None]) -> Iterator[Prompt]:
        simulator = self._make_simulator()
        start_task(simulator, int(self._episodes.tasks[episode]))
        for _ in iter_steps(simulator, self._get_actions(episode)):
            on_state(simulator)
        return iter(())

    def grade_credit(self, baselines: Sequence[str]) -> dict[str, Any] | None:
        episodes = self._episodes
        if not baselines and (episodes.credit is None or not self.suite.world.solver):
            return None
        indices = sorted(replay.episode for task_replays in self._replays for replay in task_replays)
        split_episodes = join_trajectories(
            self.suite,
            episodes.tasks[indices].tolist(),
            [bytes(self._get_actions(episode)) for episode in indices],
            groups=None if episodes.groups is None else episodes.groups[indices],
            where=lambda index: episodes.where(indices[index]),
        )
        if episodes.credit is not None:
            credit = [episodes.credit[self._get_step_slice(episode)] for episode in indices]
            split_episodes = split_episodes.with_credit(np.concatenate(credit))
        return compute_grades(split_episodes, self.suite, baselines)
