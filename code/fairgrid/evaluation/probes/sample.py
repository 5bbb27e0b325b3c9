"""A deterministic, class-balanced sample of questions."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fairgrid.errors import LimitError
from fairgrid.evaluation.probes.case import ProbeCase
from fairgrid.evaluation.probes.critics import CRITIC_QUESTIONS, CriticSampler, build_critic_case
from fairgrid.evaluation.probes.states import CandidateState, collect_states
from fairgrid.oracle.oracle import Oracle
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import State

ACTION_QUESTION, PLAIN_VARIANT = "action", "plain"
_MAX_CONSECUTIVE_MISSES = 400  # states in which an action is not optimal, after which its search stops
_CASES_PER_VARIANT_SEED = 8  # whole cycles of answers, so that the colour is independent of the answer


class _Selection(NamedTuple):
    candidate: CandidateState
    question_index: int = 0  # among that state's questions with the same name


class CaseSampler:
    """Samples up to `count` cases for each question in `names`. A smaller `count` gives a prefix of each."""

    def __init__(self, suite: Suite, split: str, count: int, names: Sequence[str]) -> None:
        self._world, self._oracle = suite.world, Oracle(suite)
        state_questions = [name for name in names if name not in CRITIC_QUESTIONS]
        world_questions = [name for name in state_questions if name != ACTION_QUESTION]
        self._candidates = collect_states(suite, split, world_questions)
        if split != suite.scored_split:  # tasks of different splits can reach the same state
            held_out = {candidate.encoded for candidate in collect_states(suite, suite.scored_split)}
            self._candidates = [each for each in self._candidates if each.encoded not in held_out]
        self._selections = {
            name: list(itertools.islice(self._iter_selections(name), count)) for name in state_questions
        }
        self._critic_cases = {
            name: list(itertools.islice(CriticSampler(suite, self._candidates, name).iter_cases(), count))
            for name in names
            if name in CRITIC_QUESTIONS
        }

    def build_cases(self, name: str, variant: str) -> list[ProbeCase]:
        """Return the cases of question `name`, or none if its answer is constant. Variants share states."""
        if name in CRITIC_QUESTIONS:
            transform = None if variant == PLAIN_VARIANT else variant
            return [
                build_critic_case(self._world, name, case, transform, index // _CASES_PER_VARIANT_SEED)
                for index, case in enumerate(self._critic_cases[name])
            ]
        cases, questions = [], self._world.questions
        for index, (candidate, question_index) in enumerate(self._selections[name]):
            state = candidate.state
            if questions and variant != PLAIN_VARIANT:
                state = questions.make_variant(variant, state, index // _CASES_PER_VARIANT_SEED)
            if questions and name != ACTION_QUESTION:
                wording, choices, answer = questions.generate(name, state)[question_index]
                cases.append(ProbeCase(candidate.task_id, state, wording, choices, (answer,)))
            else:
                cases.append(self._build_action_case(candidate.task_id, state))
        return cases

    def _iter_selections(self, name: str) -> Iterator[_Selection]:
        if name == ACTION_QUESTION:
            return self._iter_action_selections()
        by_wording = defaultdict[str, dict[str, list[_Selection]]](dict)
        for candidate in self._candidates:
            for index, (wording, _, answer) in enumerate(candidate.questions[name]):
                by_wording[wording].setdefault(answer, []).append(_Selection(candidate, index))
        # A wording with fewer distinct answers would leak its answer: DoorKey's goal is never to the north.
        answer_count = max([2, *map(len, by_wording.values())])
        ranked = [
            ((rank >= min(map(len, by_answer.values())), rank, wording_index, answer), selection)
            for wording_index, by_answer in enumerate(by_wording.values())
            if len(by_answer) == answer_count
            for answer, selections in by_answer.items()
            for rank, selection in enumerate(selections)
        ]
        return (selection for _, selection in sorted(ranked))

    def _iter_action_selections(self) -> Iterator[_Selection]:
        """Select a state for each optimal action in turn. It is lazy, because values can be expensive."""
        used_indexes = set[int]()

        @functools.cache
        def get_optimal_actions(index: int) -> Sequence[str]:
            candidate = self._candidates[index]
            try:
                answers = self._build_action_case(candidate.task_id, candidate.state).answers
            except LimitError:
                return ()
            return answers if len(answers) < len(self._world.actions) else ()

        def iter_matches(action: str) -> Iterator[_Selection]:
            last_match = 0
            for index, candidate in enumerate(self._candidates):
                if index - last_match > _MAX_CONSECUTIVE_MISSES:
                    return
                if action in get_optimal_actions(index):
                    last_match = index
                    if index not in used_indexes:
                        used_indexes.add(index)
                        yield _Selection(candidate)

        rounds = itertools.zip_longest(*map(iter_matches, self._world.actions))
        return filter(None, itertools.chain.from_iterable(rounds))

    def _build_action_case(self, task_id: str, state: State) -> ProbeCase:
        advantages = self._oracle.advantages(state)
        regrets = tuple(0.0 - value for value in (*advantages.values(), self._oracle.advantage(state, None)))
        answers = tuple(name for name, value in advantages.items() if not value)
        return ProbeCase(task_id, state, "", tuple(advantages), answers, regrets)
