"""An exact run: each item is a state that the policy can reach, and dynamic programming gives the scores."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from fairgrid.errors import InputError, LimitError
from fairgrid.evaluation.policies.base import Item, Policy, Reply, SnapshotPolicy, sum_usage
from fairgrid.evaluation.policies.logprobs import RESOLUTION
from fairgrid.evaluation.runs.budget import TokenBudget
from fairgrid.evaluation.runs.log import (
    ANSWERS_FILE,
    FORMAT,
    SCORES_FILE,
    ExactScore,
    StateAnswer,
    read_answers,
)
from fairgrid.evaluation.runs.plan import RunPlan
from fairgrid.evaluation.runs.session import RunSession
from fairgrid.evaluation.runs.summary import summarize_exact
from fairgrid.evaluation.runs.tasks import get_run_tasks
from fairgrid.files import write_atomically
from fairgrid.oracle.reach import ExactScores, check_state_limit, compute_exact_scores
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.play.dialogue.prompter import Prompter, get_prompter
from fairgrid.worlds.base import SimulatorSnapshot, State, World

MAX_COUNTED_STATES = 50_000  # when estimating the number of requests
# How often a reply that may be a random draw is requested. The first state of a session gets more requests,
# because a run that reaches few states has few other opportunities to detect sampling.
_REQUEST_COUNT, _FIRST_REQUEST_COUNT = 2, 16


class MissingAnswerError(Exception):
    """The policy can reach a state that has no answer."""


class _StateItem(Item):
    answer: StateAnswer

    def __init__(self, key: str, state: State, prompter: Prompter, request_count: int) -> None:
        self._request_count, self._replies = request_count, list[Reply]()
        self._key, self._state, self._prompter = key, state, prompter
        self.choices = prompter.actions

    @property
    def key(self) -> str:
        return self._key

    @property
    def state(self) -> State:
        return self._state

    def prompt(self) -> Prompt:
        # A stateful policy must see each prompt as the first turn of a new episode.
        return dataclasses.replace(self._prompter.build_prompt(self._state), episode=os.urandom(8).hex())

    def apply_reply(self, reply: Reply) -> str | None:
        if probabilities := reply.probabilities:
            text, completion, cause = None, reply.text, "no_action" if probabilities[-1] == 1 else None
        else:
            text, completion = reply.text, ""
            probabilities, cause = parse_one_hot(self._prompter, text, reply.cut_off)
        self._replies.append(reply)
        if len(self._replies) == 1:
            self.answer = StateAnswer(FORMAT, self._key, probabilities, text, reply.cut_off, cause)
            self.answer.reasoning, self.answer.completion = reply.reasoning, completion
        elif not np.allclose(probabilities, self.answer.probabilities, rtol=0, atol=RESOLUTION):
            names = (*self.choices, "an invalid reply")
            first, last = (names[np.argmax(each)] for each in (self.answer.probabilities, probabilities))
            raise InputError(
                "--exact expects one reply for each prompt, but the policy samples: equal prompts gave "
                f"{first} and then {last}. Return probabilities from a function, add --choose for a model, "
                "or replace --exact with -r"
            )
        # Text, a one-hot distribution and a distribution that follows reasoning can each hide a random draw.
        may_be_sampled = max(self.answer.probabilities) == 1 or bool(self.answer.reasoning)
        self.done = len(self._replies) >= (self._request_count if may_be_sampled else 1)
        if self.done and (reply.prompt_tokens or reply.completion_tokens or reply.served_models):
            self.answer = msgspec.structs.replace(self.answer, **sum_usage(self._replies))
        return cause


def parse_one_hot(prompter: Prompter, text: str, cut_off: bool) -> tuple[list[float], str | None]:
    """Return the one-hot action distribution of the reply `text`, and the cause if it is invalid."""
    actions, cause = prompter.parse_reply(text, cut_off)
    probabilities = [0.0] * (len(prompter.actions) + 1)
    probabilities[prompter.world.actions.index(actions[0]) if actions else -1] = 1.0
    return probabilities, cause


def get_probabilities(answers: Mapping[str, StateAnswer], keys: Sequence[str]) -> list[list[float]]:
    """Return the action distribution of each state key, or raise MissingAnswerError."""
    try:
        return [answers[key].probabilities for key in keys]
    except KeyError:
        raise MissingAnswerError from None


def build_score_records(task_ids: Sequence[str], scores: ExactScores) -> list[ExactScore]:
    """Convert the columns of `scores` to one record per task."""

    def get_row(columns: Mapping[str, np.ndarray], index: int) -> dict[str, float]:
        return {name: column.item(index) for name, column in columns.items()}

    totals = {name: getattr(scores, name) for name in ("success", "reward", "steps", "invalid")}
    return [
        ExactScore(
            FORMAT,
            task_id,
            **get_row(totals, index),
            metrics=get_row(scores.metrics, index),
            reached=get_row(scores.milestones, index),
        )
        for index, task_id in enumerate(task_ids)
    ]


def run_exact(session: RunSession, plan: RunPlan, max_tokens_total: int | None) -> dict[str, Any]:
    """Query the policy in the reachable states that the session's directory lacks, and return the summary."""
    settings, directory, suite, world = session.settings, session.directory, plan.suite, plan.suite.world
    prompter = get_prompter(suite, settings.prompting)
    initial_states = [task.initial_state for task in get_run_tasks(suite, settings)]
    answers = {answer.state: answer for _, answer in read_answers(directory, len(world.actions))}
    scores: list[ExactScore] = []
    first_count, count = _get_request_counts(plan.policy)
    request_counts = itertools.chain([first_count], itertools.repeat(count))
    if max_tokens_total:
        used_tokens = sum(answer.prompt_tokens + answer.completion_tokens for answer in answers.values())
        request_tokens = used_tokens // max(count * len(answers), 1)
        session.budget = TokenBudget(
            max_tokens_total, used_tokens, request_tokens, count, can_interrupt=False
        )

    def format_request_bound() -> str:
        bound = count_max_requests(plan.policy, world, initial_states, answers)
        return f"over {MAX_COUNTED_STATES:,}" if bound is None else f"up to {bound:,}"

    def compute_summary() -> dict[str, Any]:
        return summarize_exact(settings, scores, answers.values())

    def query_policy(keys: list[str], states: Sequence[State], snapshot: SimulatorSnapshot) -> Any:
        missing = [index for index, key in enumerate(keys) if key not in answers]
        if missing and isinstance(session.policy, SnapshotPolicy):
            probabilities = session.policy.compute_probabilities(snapshot)
            rows = probabilities.tolist()
            new_answers = {keys[index]: StateAnswer(FORMAT, keys[index], rows[index]) for index in missing}
            session.append_record(*new_answers.values())
            answers.update(new_answers)
            return probabilities if len(missing) == len(keys) else get_probabilities(answers, keys)
        items = (_StateItem(keys[index], states[index], prompter, next(request_counts)) for index in missing)
        for item in session.iter_finished(items):
            session.append_record(item.answer)
            answers[item.key] = item.answer
        return get_probabilities(answers, keys)

    if session.policy.has_full_support:
        check_state_limit(world, initial_states)
    session.announce_start(len(answers), format_request_bound)
    (directory / SCORES_FILE).unlink(missing_ok=True)  # if the run is growing, it covers too few tasks
    with (
        session.open_log(ANSWERS_FILE, None, len(answers), "state", compute_summary),
        suppress(MissingAnswerError),
    ):
        records = build_score_records(
            plan.task_ids, compute_exact_scores(world, initial_states, query_policy)
        )
        with write_atomically(directory / SCORES_FILE) as file:
            file.write(msgspec.json.Encoder().encode_lines(records))
        scores += records
    return session.require_complete(compute_summary())


def _get_request_counts(policy: Policy) -> tuple[int, int]:
    """Return the maximum number of requests in the first state of a session, and in each other state."""
    return (1, 1) if policy.is_deterministic else (_FIRST_REQUEST_COUNT, _REQUEST_COUNT)


def count_max_requests(
    policy: Policy, world: World, states: Sequence[State], answers: Mapping[str, StateAnswer]
) -> int | None:
    """Bound the requests for the states without an answer, or return None above `MAX_COUNTED_STATES`."""
    missing_count, uniform = 0, [1 / (len(world.actions) + 1)] * (len(world.actions) + 1)

    def count_missing(keys: list[str], *_: object) -> list[list[float]]:
        nonlocal missing_count
        missing_count += sum(key not in answers for key in keys)
        if missing_count > MAX_COUNTED_STATES:
            raise LimitError
        return [answers[key].probabilities if key in answers else uniform for key in keys]

    try:
        compute_exact_scores(world, states, count_missing)
    except LimitError:
        return None
    first_count, count = _get_request_counts(policy)
    return missing_count and first_count + count * (missing_count - 1)
