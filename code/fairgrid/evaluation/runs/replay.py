"""Replaying a run from its logged replies. A report shows only scores that the replay reproduces."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fairgrid.errors import CheckError, InputError
from fairgrid.evaluation.policies.base import Reply
from fairgrid.evaluation.runs import exact as exact_run
from fairgrid.evaluation.runs import log as run_log
from fairgrid.evaluation.runs.episodes import EpisodeItem, format_choice
from fairgrid.evaluation.runs.log import EpisodeRecord, ExactScore, Job, RunSettings, StateAnswer
from fairgrid.evaluation.runs.summary import summarize_episodes, summarize_exact, summarize_stopped_run
from fairgrid.evaluation.runs.tasks import get_run_task_ids, get_run_tasks, load_run_suite
from fairgrid.files import convert_to_type, read_json
from fairgrid.oracle.reach import compute_exact_scores, state_key
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.game import Game
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.play.dialogue.prompter import get_prompter
from fairgrid.progress import make_progress_bar
from fairgrid.suite.locate import SuiteLike
from fairgrid.suite.manifest import Count
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import Task
from fairgrid.worlds.base import EnvLike
from fairgrid.worlds.replay import MilestoneTracker


class ReplayedEpisode(NamedTuple):
    """A logged episode, with the values that only a replay gives."""

    episode: EpisodeRecord
    reached: set[str]  # the milestones that held at any step
    rewards: list[float]  # per step
    causes: list[str | None]  # per turn: why the reply was invalid


class TaskResults(NamedTuple):
    """The rollouts of one task in a sampled run, or its expected scores in an exact run."""

    task: Task
    rollouts: list[ReplayedEpisode]
    exact: ExactScore | None = None


@dataclass(frozen=True)
class ReplayedRun:
    """A run whose replay reproduced its logged results."""

    directory: Path
    settings: RunSettings
    suite: Suite
    results: list[TaskResults]  # sorted by task id; only tasks that have a result
    summary: dict[str, Any]
    answers: Mapping[str, StateAnswer] = field(default_factory=dict)  # of an exact run, by `state_key`
    wins_by_step: np.ndarray | None = None  # of an exact run: the success rate within 0, 1, ... steps

    @property
    def exact(self) -> bool:
        return self.settings.kind == "exact"

    def iter_turns(
        self, episode: EpisodeRecord, watch: Callable[[Game], None] | None = None
    ) -> Iterator[Dialogue]:
        """Yield one mutable dialogue before each turn and at the end. `watch` is called after each action."""
        conditions = self.settings.conditions
        with Dialogue(self.suite, conditions.split, prompting=conditions.prompting) as dialogue:
            dialogue.reset(task_id=episode.task_id)
            for turn, text in enumerate(episode.replies):
                yield dialogue
                dialogue.step(text, cut_off=turn in episode.cut_off, watch=watch)
            yield dialogue

    def iter_prompts(self, episode: EpisodeRecord) -> Iterator[Prompt]:
        """Return the prompt of each turn of `episode`."""
        return (dialogue.prompt() for dialogue in self.iter_turns(episode) if not dialogue.done)

    def build_greedy_episode(self, task_id: str) -> ReplayedEpisode:
        """Return the episode in which an exact run's policy always takes its most probable action."""
        with Game(self.suite, self.settings.conditions.split, prompting=self.settings.prompting) as game:
            item = EpisodeItem(Job(task_id, 0), game, 0, lambda game: None)
            probabilities: list[list[float] | None] = []
            while not item.done:
                answer = self.answers[state_key(game.world, game.state)]
                probabilities.append(answer.probabilities)
                greedy_text = format_choice(game, int(np.argmax(answer.probabilities)))
                text = greedy_text if answer.reply is None else answer.reply
                item.apply_reply(Reply(text, answer.cut_off, answer.reasoning))
            episode = msgspec.structs.replace(item.finish(), probabilities=probabilities)
            return _replay_episode(game, MilestoneTracker(game.env.simulator), str(self.directory), episode)


def replay_run(directory: Path, suite: SuiteLike | None = None, env: EnvLike | None = None) -> ReplayedRun:
    """Replay a run, and raise CheckError at the first record whose replies give other actions or scores."""
    settings = run_log.read_settings(directory)
    if settings.kind == "probe":
        raise InputError(f"{directory}: holds a probe, which has no episodes to replay")
    # Read before the log, to which a live run may append: a summary never counts more than is logged.
    stored = read_json(path, dict[str, Any]) if (path := directory / run_log.SUMMARY_FILE).exists() else {}
    suite = load_run_suite(directory, settings, suite, env)
    if settings.kind == "exact":
        run = _replay_exact_run(directory, settings, suite)
    else:
        scored_count = convert_to_type(
            stored.get("scored_episodes"), Count | None, f"{path}: scored_episodes"
        )
        run = _replay_sampled_run(directory, settings, suite, scored_count)
    if stored.get("complete") and stored.get("planned_episodes") == run.summary["planned_episodes"]:
        for name in ("episodes", "success_rate", "mean_reward"):
            _check_equal(str(path), name, stored.get(name), run.summary[name])
    return run


def _replay_sampled_run(
    directory: Path, settings: RunSettings, suite: Suite, scored_count: int | None
) -> ReplayedRun:
    """Replay all episodes. If the token limit stopped the run, return only the first `scored_count`."""
    task_ids = get_run_task_ids(suite, settings)
    results, split = [], suite[settings.conditions.split]
    records = run_log.read_episodes(directory, settings, task_ids)
    sorted_records = sorted(records, key=lambda record: record[1].job)
    with (
        Game(suite, settings.conditions.split, prompting=settings.prompting) as game,
        make_progress_bar("Replaying", len(sorted_records), "episode") as bar,
    ):
        for task_id, task_records in itertools.groupby(sorted_records, lambda record: record[1].task_id):
            tracker, rollouts = MilestoneTracker(game.env.simulator), []
            for location, episode in task_records:
                rollouts.append(_replay_episode(game, tracker, location, episode))
                bar.update()
            results.append(TaskResults(split[split.get_index(task_id)], rollouts))
    episodes = [rollout.episode for result in results for rollout in result.rollouts]
    finished_jobs = {episode.job for episode in episodes}
    turns = (turn for _, turn in run_log.read_records(directory / run_log.TURNS_FILE, run_log.TurnRecord))
    replies = [turn.reply for turn in turns if Job(turn.task_id, turn.rollout) not in finished_jobs]
    summary = summarize_episodes(settings, episodes, replies)
    if scored_count is not None and not summary["complete"]:
        scored_ids = set(task_ids[: scored_count // settings.rollouts])
        results = [result for result in results if result.task.task_id in scored_ids]
        summary = summarize_stopped_run(settings, episodes, replies, scored_ids)
        summary |= {"episodes": summary["scored_episodes"], "finished_episodes": len(episodes)}
    return ReplayedRun(directory, settings, suite, results, summary)


def _replay_exact_run(directory: Path, settings: RunSettings, suite: Suite) -> ReplayedRun:
    prompter, answers = get_prompter(suite, settings.prompting), dict[str, StateAnswer]()
    stored_scores = list(run_log.read_records(directory / run_log.SCORES_FILE, ExactScore))
    for location, answer in run_log.read_answers(directory, len(suite.world.actions)):
        if answer.reply is not None:
            probabilities, _ = exact_run.parse_one_hot(prompter, answer.reply, answer.cut_off)
            _check_equal(location, "probabilities", answer.probabilities, probabilities)
        answers[answer.state] = answer
    tasks = get_run_tasks(suite, settings)
    states = [task.initial_state for task in tasks]
    try:
        columns = compute_exact_scores(
            suite.world, states, lambda keys, *_: exact_run.get_probabilities(answers, keys)
        )
    except exact_run.MissingAnswerError:
        summary = summarize_exact(settings, [], answers.values())
        return ReplayedRun(directory, settings, suite, [], summary, answers)
    scores = exact_run.build_score_records([task.task_id for task in tasks], columns)
    for (location, stored), score in zip(stored_scores, scores, strict=False):
        for name in ("task_id", "success", "reward", "steps", "invalid"):
            _check_equal(location, name, getattr(stored, name), getattr(score, name))
    results = [TaskResults(task, [], score) for task, score in zip(tasks, scores, strict=True)]
    results.sort(key=lambda result: result.task.task_id)
    summary = summarize_exact(settings, scores, answers.values())
    return ReplayedRun(directory, settings, suite, results, summary, answers, columns.wins_by_step)


def _replay_episode(
    game: Game, tracker: MilestoneTracker, location: str, episode: EpisodeRecord
) -> ReplayedEpisode:
    cut_off_turns, causes, turn_steps = set(episode.cut_off), list[str | None](), list[int]()
    game.reset(task_id=episode.task_id)
    tracker.record_state()
    watch = (lambda _: tracker.record_state()) if game.world.spec.milestones else None
    for turn, text in enumerate(episode.replies):
        if game.done:
            break
        previous_steps = game.steps
        causes.append(game.step(text, cut_off=turn in cut_off_turns, watch=watch).cause)
        turn_steps.append(game.steps - previous_steps)
    _check_episode(game, location, episode, turn_steps)
    episode = msgspec.structs.replace(episode, invalid_causes=dict(Counter(filter(None, causes))))
    return ReplayedEpisode(episode, tracker.pop_milestones(), list(game.rewards), causes)


def _check_episode(game: Game, location: str, episode: EpisodeRecord, turn_steps: list[int]) -> None:
    if game.actions != episode.actions:
        for step, pair in enumerate(zip(episode.actions, game.actions, strict=False), 1):
            _check_equal(location, f"action {step}", *pair)
    if len(turn_steps) < len(episode.replies):
        raise CheckError(f"{location}: the replay ends after {game.steps} of its {episode.steps} actions")
    if not game.done:
        raise CheckError(f"{location}: the replay has not ended after its {game.steps} actions")
    _check_equal(location, "steps", episode.steps, game.steps)
    _check_equal(location, "the number of actions", len(episode.actions), game.steps)
    _check_equal(location, "turn_steps", episode.steps_by_turn, turn_steps)
    for name in ("invalid", "success", "reward"):
        _check_equal(location, name, getattr(episode, name), getattr(game, name))
    metrics = game.world.scorer.get_metrics(game.state)
    for name, value in episode.metrics.items():
        _check_equal(location, name, value, metrics.get(name))


def _check_equal(location: str, name: str, logged: Any, actual: Any) -> None:
    are_numbers = all(isinstance(value, int | float) and abs(value) < 1e300 for value in (logged, actual))
    if not (math.isclose(logged, actual, rel_tol=1e-9, abs_tol=1e-12) if are_numbers else logged == actual):
        raise CheckError(
            f"{location}: {name} is logged as {logged!r:.60}, but the replay gives {actual!r:.60}"
        )
