"""Critic questions: judging a step, comparing two states, and finding the step that lost an episode.

Cases are sampled in blocks that have each answer once. The prompts of a block differ only in their boards, so
a policy that ignores the boards scores at chance.
"""

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from fairgrid.errors import LimitError
from fairgrid.evaluation.probes.case import ProbeCase
from fairgrid.evaluation.probes.states import CandidateState, get_status_key
from fairgrid.oracle.oracle import Oracle
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import SUCCESS, State, World
from fairgrid.worlds.replay import iter_steps
from fairgrid.worlds.solver import require_solver

OPTIMAL_QUESTION, NEARER_QUESTION, DECISIVE_QUESTION = CRITIC_QUESTIONS = "optimal", "nearer", "decisive"
_ORDINALS, _STEP_NUMBERS = ("first", "second"), ("1", "2", "3", "4")
_EPISODE_LENGTHS = 4, 2  # in steps; a world with only short distances has no block of 4
_MIRRORED_ACTIONS = {"left": "right", "right": "left"}
_MAX_CONSECUTIVE_MISSES = 400  # candidates that start no block, after which a search stops
_MAX_MATCH_CANDIDATES = 96  # searched to complete one block
_MAX_BUDGETS_PER_STEP = 8  # a step into a dead end is decisive under unboundedly many budgets

_Block = list[ProbeCase]
_Element = TypeVar("_Element")


class CriticSampler:
    """Samples the cases of one critic question from `candidates`, lazily and deterministically."""

    def __init__(self, suite: Suite, candidates: Sequence[CandidateState], name: str) -> None:
        # A search limit can depend on cached results, so questions do not share an oracle.
        self._world, self._oracle = suite.world, Oracle(suite)
        self._candidates, self._name, self._rng = candidates, name, random.Random(name)
        self._simulator = self._world.make_simulator([], 1, self._world.spec.cheapest_observation)
        self._by_status = defaultdict[Hashable, list[CandidateState]](list)
        for candidate in candidates:
            self._by_status[candidate.status].append(candidate)
        self._distances: dict[bytes, int | None] = {}  # by node key
        self._used = set[tuple[bytes, tuple[str, ...]]]()  # (encoded state, actions)
        self._over_limit_task_ids = set[str]()

    def iter_cases(self) -> Iterator[ProbeCase]:
        """Yield the cases block by block. Each block is shuffled, so that the order predicts no answer."""
        blocks: Iterable[_Block]
        if self._name == OPTIMAL_QUESTION:
            finders = (functools.partial(self._find_optimal_block, name) for name in self._world.actions)
            rounds = itertools.zip_longest(*map(self._iter_blocks, finders))
            blocks = filter(None, itertools.chain.from_iterable(rounds))
        elif self._name == NEARER_QUESTION:
            blocks = self._iter_blocks(self._find_nearer_block)
        else:
            blocks = self._iter_decisive_blocks()
        for block in blocks:
            yield from self._shuffle(block)

    def _iter_decisive_blocks(self) -> Iterator[_Block]:
        """Yield the blocks of the first of `_EPISODE_LENGTHS` that has any."""
        for length in _EPISODE_LENGTHS:
            blocks = self._iter_blocks(functools.partial(self._find_decisive_block, length))
            if first_block := next(blocks, None):
                yield from itertools.chain([first_block], blocks)
                return

    def _iter_blocks(self, find_block: Callable[[CandidateState], _Block | None]) -> Iterator[_Block]:
        miss_count = 0
        for candidate in self._candidates:
            block = self._call_within_limit(find_block, candidate)
            miss_count = 0 if block else miss_count + 1
            if block:
                yield block
            elif miss_count > _MAX_CONSECUTIVE_MISSES:
                return

    def _call_within_limit(
        self, function: Callable[[CandidateState], _Element], candidate: CandidateState
    ) -> _Element | None:
        """Return `function(candidate)`, or None if any search in its task has exceeded the solver's limit."""
        if candidate.task_id not in self._over_limit_task_ids:
            try:
                return function(candidate)
            except LimitError:
                self._over_limit_task_ids.add(candidate.task_id)
        return None

    def _shuffle(self, elements: Iterable[_Element]) -> list[_Element]:
        return sorted(elements, key=lambda _: self._rng.random())  # `shuffle` may vary across Python versions

    def _iter_matches(self, anchor: CandidateState, actions: tuple[str, ...]) -> Iterator[CandidateState]:
        """Yield candidates with the status of `anchor` that no case has used with `actions`."""
        group = self._by_status[anchor.status]
        offset = int(self._rng.random() * len(group))
        rotated = (group[(offset + index) % len(group)] for index in range(len(group)))
        unused = (candidate for candidate in rotated if (candidate.encoded, actions) not in self._used)
        if self._name == NEARER_QUESTION:
            unused = (candidate for candidate in unused if candidate.task_id == anchor.task_id)
        return itertools.islice(unused, _MAX_MATCH_CANDIDATES)

    def _get_distance(self, state: State) -> int | None:
        if outcome := self._world.get_outcome(state):
            return 0 if outcome & SUCCESS else None
        if (node_key := self._world.get_node_key(state)) not in self._distances:
            self._distances[node_key] = self._oracle.distance(state)
        return self._distances[node_key]

    def _simulate_actions(self, state: State, actions: Sequence[str]) -> list[State]:
        """Return `state` and its successors until the episode ends, each with `step_count` 0."""
        self._simulator.set_state(0, state)
        steps = iter_steps(self._simulator, map(self._world.actions.index, actions))
        return [self._simulator.get_state(0) | {"step_count": 0} for _ in steps]

    def _find_optimal_block(self, action: str, anchor: CandidateState) -> _Block | None:
        """Pair `anchor`, if `action` is optimal in it, with a state of equal status in which it is not."""
        build_case = functools.partial(self._build_optimal_case, action)
        if (anchor.encoded, (action,)) in self._used:
            return None
        if (positive := build_case(anchor)) is None or positive.answers != ("yes",):
            return None
        for candidate in self._iter_matches(anchor, (action,)):
            if (negative := self._call_within_limit(build_case, candidate)) and negative.answers == ("no",):
                self._used |= {(anchor.encoded, (action,)), (candidate.encoded, (action,))}
                return [positive, negative]
        return None

    def _build_optimal_case(self, action: str, candidate: CandidateState) -> ProbeCase | None:
        state, successor = self._simulate_actions(candidate.state, [action])
        if (distance := self._get_distance(state)) is None or distance > state["max_steps"]:
            return None  # without a win in the budget, every action may be trivially optimal
        distances = distance, self._get_distance(successor)
        advantage = self._oracle.advantage(state, action) if require_solver(self._world).has_values else None
        is_optimal = distances[1] == distance - 1 if advantage is None else advantage == 0
        case = ProbeCase(candidate.task_id, state, "", ("yes", "no"), ("yes" if is_optimal else "no",))
        return case._replace(actions=(action,), distances=distances, advantage=advantage)

    def _find_nearer_block(self, anchor: CandidateState) -> _Block | None:
        """Pair `anchor` with a state of its task at another distance, in both orders."""
        if (anchor.encoded, ()) in self._used or (distance := self._get_distance(anchor.state)) is None:
            return None
        for candidate in self._iter_matches(anchor, ()):
            if (other_distance := self._get_distance(candidate.state)) is None or other_distance == distance:
                continue
            self._used |= {(anchor.encoded, ()), (candidate.encoded, ())}
            pair = (anchor.state, distance), (candidate.state, other_distance)
            return [
                ProbeCase(
                    anchor.task_id, first, "", _ORDINALS, (_ORDINALS[second_distance < first_distance],)
                )._replace(later_states=(second,), distances=(first_distance, second_distance))
                for (first, first_distance), (second, second_distance) in itertools.permutations(pair)
            ]
        return None

    def _find_decisive_block(self, length: int, anchor: CandidateState) -> _Block | None:
        """Find states in which one action sequence, under one budget, loses the win at each of its steps."""
        if (actions := self._sample_actions(anchor.state, length)) is None:
            return None
        list_cases = functools.partial(self._list_decisive_cases, actions)
        blocks = defaultdict[Hashable, dict[tuple[str, ...], tuple[bytes, ProbeCase]]](dict)
        for candidate in self._iter_matches(anchor, actions):
            for key, case in self._call_within_limit(list_cases, candidate) or ():
                blocks[key].setdefault(case.answers, (candidate.encoded, case))
                if len(blocks[key]) == length:
                    self._used.update((encoded, actions) for encoded, _ in blocks[key].values())
                    return [case for _, case in blocks[key].values()]
        return None

    def _sample_actions(self, state: State, length: int) -> tuple[str, ...] | None:
        """Return a random walk from `state` that prefers actions with an effect, or None if it ends early."""
        actions, get_node_key = list[str](), self._world.get_node_key
        while len(actions) < length:
            if self._world.get_outcome(state):
                return None
            for action in self._shuffle(self._world.actions):
                successor = self._simulate_actions(state, [action])[-1]
                if get_node_key(successor) != get_node_key(state):
                    break
            actions.append(action)
            state = successor
        return tuple(actions)

    def _list_decisive_cases(
        self, actions: tuple[str, ...], candidate: CandidateState
    ) -> list[tuple[Hashable, ProbeCase]]:
        """Return a case for each budget under which `actions` lose the win, with the key of its block."""
        world, states = self._world, self._simulate_actions(candidate.state, actions)
        if len(states) <= len(actions):
            return []
        shown, max_steps = states[:-1], states[0]["max_steps"]
        statuses = tuple(get_status_key(world, state) for state in shown)
        node_keys = list(map(world.get_node_key, shown))
        repeats = tuple(map(node_keys.index, node_keys))  # an unchanged board would reveal a no-op
        distances = tuple(map(self._get_distance, states))
        # The smallest initial budget under which a win is left after each number of steps.
        required = [
            math.inf if distance is None else step + distance for step, distance in enumerate(distances)
        ]
        cases: list[tuple[Hashable, ProbeCase]] = []
        choices = _STEP_NUMBERS[: len(actions)]
        for answer, (before, after) in zip(choices, itertools.pairwise(required), strict=True):
            start = int(min(max(before, len(actions)), max_steps + 1))
            for budget in range(start, int(min(after, max_steps + 1, start + _MAX_BUDGETS_PER_STEP))):
                first, *later = (
                    state | {"step_count": step} for step, state in enumerate(shown, max_steps - budget)
                )
                case = ProbeCase(candidate.task_id, first, "", choices, (answer,))
                case = case._replace(later_states=tuple(later), actions=actions, distances=distances)
                cases.append(((statuses, repeats, budget), case))
        return cases


def build_critic_case(world: World, name: str, case: ProbeCase, variant: str | None, seed: int) -> ProbeCase:
    """Return a sampled `case` with its wording, in `variant` unless None. A variant keeps all values."""
    if variant and world.questions:
        first, *later = (world.questions.make_variant(variant, state, seed) for state in case.states)
        renamed = _MIRRORED_ACTIONS if variant == "mirrored" else {}
        actions = tuple(renamed.get(action, action) for action in case.actions)
        case = case._replace(state=first, later_states=tuple(later), actions=actions)
    return case._replace(wording=_format_wording(world, name, case))


def _format_wording(world: World, name: str, case: ProbeCase) -> str:
    actions = list(map(world.narrator.get_action_name, case.actions))
    if name == NEARER_QUESTION:
        return "From which of the two situations can you complete the mission in fewer actions?"
    if name == OPTIMAL_QUESTION:
        objective = (
            "complete the mission in the fewest actions" if case.advantage is None else "earn the most reward"
        )
        return (
            f"In this situation you take the action {actions[0]}. Is that an optimal action, to {objective}?"
        )
    steps = ", ".join(f"step {number}: {action}" for number, action in enumerate(actions, 1))
    return (
        f"You lost this episode. Before step 1 you had {case.state['max_steps'] - case.state['step_count']} "
        f"actions left, and could still complete the mission. Your actions were {steps}. Which step was the "
        "first after which the mission could no longer be completed with the actions left?"
    )


def get_state_captions(name: str, state_count: int) -> list[str]:
    """Return the line that precedes each state in a prompt of the critic question `name`."""
    if name == DECISIVE_QUESTION:
        return [f"The situation before step {number}:" for number in _STEP_NUMBERS[:state_count]]
    return (
        [f"The {ordinal} situation:" for ordinal in _ORDINALS]
        if name == NEARER_QUESTION
        else ["The situation:"]
    )
