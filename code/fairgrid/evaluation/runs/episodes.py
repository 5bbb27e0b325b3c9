"""A sampled run: each item is an episode, which is scored by playing it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import Item, NoReplyError, Reply, sample_index, sum_usage
from fairgrid.evaluation.policies.truncation import detect_truncation
from fairgrid.evaluation.runs import log as run_log
from fairgrid.evaluation.runs.budget import TokenBudget
from fairgrid.evaluation.runs.directory import JsonLinesWriter
from fairgrid.evaluation.runs.log import FORMAT, TURNS_FILE, EpisodeRecord, Job, TurnRecord, read_episodes
from fairgrid.evaluation.runs.plan import RunPlan
from fairgrid.evaluation.runs.session import RunSession
from fairgrid.evaluation.runs.summary import summarize_episodes, summarize_stopped_run
from fairgrid.evaluation.runs.tasks import get_run_tasks
from fairgrid.play.dialogue.dialogue import Dialogue
from fairgrid.play.dialogue.game import Game
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.play.dialogue.prompter import Prompter, get_prompter
from fairgrid.worlds.base import State


def resolve_reply_text(game: Game, reply: Reply, seed: int, key: str) -> str:
    """Return `reply.text`, or the text of an action sampled from `reply.probabilities`."""
    if not reply.probabilities:
        return reply.text
    return format_choice(game, sample_index(reply.probabilities, seed, key), reply.text)


def format_choice(game: Game, index: int, completion: str = "") -> str:
    """Return a reply that plays action `index`. For the invalid index, keep `completion` if it is invalid."""
    if index < len(game.world.actions):
        return game.prompter.format_reply(game.world.actions[index])
    return completion if game.prompter.parse_reply(completion).cause else ""


class EpisodeItem(Item):
    """An episode in progress. `game` is a `Dialogue` unless the policy reads the state."""

    turn_log: JsonLinesWriter | None = None

    def __init__(self, job: Job, game: Game, seed: int, release_game: Callable[[Game], None]) -> None:
        game.reset(task_id=job.task_id)
        self.job, self.game, self.choices = job, game, game.prompter.actions
        self.past_actions, self._seed, self._release_game = game.actions, seed, release_game
        self.replies, self._texts = list[Reply](), list[str]()
        self._turn_steps, self._cause_counts = list[int](), Counter[str]()

    @property
    def key(self) -> str:
        return f"{self.job.task_id}:{self.job.rollout}:{self.game.steps}"

    @property
    def state(self) -> State:
        return self.game.state

    def prompt(self) -> Prompt:
        assert isinstance(self.game, Dialogue)
        return self.game.prompt()

    def detect_failure(self, reply: Reply) -> NoReplyError | None:
        # Until the history is full, each request extends the previous one.
        if not (reply.prompt_tokens and 0 < len(self.replies) <= self.game.prompter.prompting.history):
            return None
        token_counts = (each.prompt_tokens // each.request_count for each in (reply, self.replies[-1]))
        return detect_truncation(self.prompt(), *token_counts)

    def apply_reply(self, reply: Reply) -> str | None:
        if self.turn_log:
            self.turn_log.append(TurnRecord(FORMAT, *self.job, len(self.replies), reply))
        game, text = self.game, resolve_reply_text(self.game, reply, self._seed, self.key)
        previous_steps = game.steps
        cause = game.step(text, cut_off=reply.cut_off).cause
        self.replies.append(reply)
        self._texts.append(text)
        self._turn_steps.append(game.steps - previous_steps)
        if cause:
            self._cause_counts[cause] += 1
        self.done = game.done
        return cause

    def abandon(self) -> None:
        self._release_game(self.game)

    def finish(self) -> EpisodeRecord:
        """Release the game for the next episode, and return the record of this one."""
        game, replies = self.game, self.replies
        reasoning = [reply.reasoning for reply in replies]
        probabilities = [reply.probabilities for reply in replies]
        completions = [reply.text for reply in replies]
        episode = EpisodeRecord(
            FORMAT,
            game.env.suite.digest,
            *self.job,
            success=game.success,
            reward=game.reward,
            steps=game.steps,
            invalid=game.invalid,
            metrics=game.world.scorer.get_metrics(game.state),
            actions=list(game.actions),
            replies=self._texts,
            cut_off=[turn for turn, reply in enumerate(replies) if reply.cut_off],
            reasoning=reasoning if any(reasoning) else [],
            turn_steps=self._turn_steps if len(replies) < game.steps else [],
            invalid_causes=dict(self._cause_counts),
            probabilities=probabilities if any(probabilities) else [],
            completions=completions if any(probabilities) and any(completions) else [],
            **sum_usage(replies),
        )
        self._release_game(game)
        return episode


class RunProgress(NamedTuple):
    """The logged part of a sampled run, and the remaining part."""

    episodes: list[EpisodeRecord]  # only their totals
    pending_jobs: list[Job]  # in the order of play
    unfinished: dict[Job, list[Reply]]  # the replies so far of those that have started


def read_progress(plan: RunPlan, directory: Path | None) -> RunProgress:
    """Read the progress of `plan` from its run directory, or return that of a new run."""
    settings, prompter = plan.settings, get_prompter(plan.suite, plan.settings.prompting)
    records = read_episodes(directory, settings, plan.task_ids) if directory else ()
    episodes = [_compact_episode(episode, prompter) for _, episode in records]
    finished_jobs = {episode.job for episode in episodes}
    all_jobs = (Job(task_id, rollout) for task_id in plan.task_ids for rollout in range(settings.rollouts))
    jobs = [job for job in all_jobs if job not in finished_jobs]
    return RunProgress(episodes, jobs, _read_unfinished_replies(directory, set(jobs)) if directory else {})


def _make_budget(plan: RunPlan, progress: RunProgress, limit: int) -> TokenBudget:
    usage = [(each.prompt_tokens + each.completion_tokens, each.turns) for each in progress.episodes]
    replies = itertools.chain(*progress.unfinished.values())
    usage += ((reply.prompt_tokens + reply.completion_tokens, 1) for reply in replies)
    return TokenBudget(
        limit,
        used_tokens=sum(tokens for tokens, _ in usage),
        request_tokens=max((tokens // max(turns, 1) for tokens, turns in usage), default=0),
        max_item_requests=max(
            each.initial_state["max_steps"] for each in get_run_tasks(plan.suite, plan.settings)
        ),
        has_growing_prompts=plan.settings.prompting.history > 0,
    )


def _get_unbiased_task_ids(plan: RunPlan, episodes: Sequence[EpisodeRecord], budget: TokenBudget) -> set[str]:
    """Return the finished tasks of a stopped run if their mean is unbiased, and otherwise none.

    If tasks in random order run one at a time until a budget is spent, the finished ones are exchangeable,
    and their mean is unbiased provided that the budget covers any single task.
    """
    rollouts, episode_counts = plan.settings.rollouts, Counter(episode.task_id for episode in episodes)
    prefix = list(itertools.takewhile(lambda each: episode_counts[each] == rollouts, plan.task_ids))
    is_sequential = episode_counts.keys() <= set(plan.task_ids[: len(prefix) + 1])
    return set(prefix) if is_sequential and budget.covers_items(rollouts) else set()


def run_episodes(session: RunSession, plan: RunPlan, max_tokens_total: int | None) -> dict[str, Any]:
    """Play the episodes that the session's directory lacks, and return the summary."""
    settings, directory, conditions = session.settings, session.directory, session.settings.conditions
    suite, prompter = plan.suite, get_prompter(plan.suite, conditions.prompting)
    episodes, jobs, unfinished = progress = read_progress(plan, directory)  # updated as episodes are played
    session.budget = budget = _make_budget(plan, progress, max_tokens_total) if max_tokens_total else None
    total = len(episodes) + len(jobs)

    def compute_summary() -> dict[str, Any]:
        replies = list(itertools.chain(*unfinished.values()))
        if not (budget and budget.is_exhausted and len(episodes) < total):
            return summarize_episodes(settings, episodes, replies)
        is_sequential = sum(map(bool, unfinished.values())) <= 1
        task_ids = _get_unbiased_task_ids(plan, episodes, budget) if is_sequential else set()
        return summarize_stopped_run(settings, episodes, replies, task_ids)

    def format_request_bound() -> str:
        budgets = {task.task_id: task.initial_state["max_steps"] for task in get_run_tasks(suite, settings)}
        return f"up to {sum(budgets[job.task_id] - len(unfinished.get(job, ())) for job in jobs):,}"

    def record_episode(item: EpisodeItem) -> None:
        session.append_record(episode := item.finish())
        episodes.append(_compact_episode(episode, prompter))
        del unfinished[item.job]

    def iter_items() -> Iterator[EpisodeItem]:
        idle_games, game_class = list[Game](), Game if session.policy.input_kind == "state" else Dialogue
        for job in jobs:
            if not idle_games:
                game = game_class(suite, conditions.split, prompting=conditions.prompting)
                idle_games.append(stack.enter_context(game))
            item = EpisodeItem(job, idle_games.pop(), conditions.seed, idle_games.append)
            # Restarting would bias the score: long episodes meet the most failures and are mostly losses.
            for reply in unfinished.pop(job, ()):
                if not item.done:
                    item.apply_reply(reply)
            unfinished[job] = item.replies
            if item.done:
                record_episode(item)
            else:
                item.turn_log = turn_log if session.policy.resumes_episodes else None
                yield item

    session.announce_start(len(episodes), format_request_bound if jobs else None)
    with (
        session.open_log(run_log.EPISODES_FILE, total, len(episodes), "episode", compute_summary),
        ExitStack() as stack,
    ):
        turn_log = stack.enter_context(closing(JsonLinesWriter(directory / TURNS_FILE)))
        for item in session.iter_finished(iter_items()):
            record_episode(item)
    summary = session.require_complete(compute_summary())
    (directory / TURNS_FILE).unlink()
    return summary


def _read_unfinished_replies(directory: Path, jobs: set[Job]) -> dict[Job, list[Reply]]:
    """Return the replies that an earlier session logged for `jobs`."""
    replies: dict[Job, list[Reply]] = {}
    for location, turn in run_log.read_records(directory / TURNS_FILE, TurnRecord):
        if (job := Job(turn.task_id, turn.rollout)) in jobs:
            if turn.index != (expected := len(replies.setdefault(job, []))):
                raise InputError(f"{location}: expected turn {expected}, got {turn.index}; delete the file")
            replies[job].append(turn.reply)
    return replies


def _compact_episode(episode: EpisodeRecord, prompter: Prompter) -> EpisodeRecord:
    """Return only the totals of `episode`, which are small enough to keep in memory for a whole run."""
    if episode.format == 1 and episode.invalid:  # format 1 did not log the causes
        parsed = (
            prompter.parse_reply(text, turn in episode.cut_off) for turn, text in enumerate(episode.replies)
        )
        episode.invalid_causes = dict(Counter(reply.cause for reply in parsed if reply.cause))
    return msgspec.structs.replace(
        episode, actions=[], replies=[], reasoning=[], probabilities=[], completions=[]
    )
