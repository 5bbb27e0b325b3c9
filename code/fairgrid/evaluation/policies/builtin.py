"""The built-in policies, which read the state instead of a prompt: optimal, random and ε-optimal."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fairgrid.evaluation.policies.base import (
    Item,
    Policy,
    Reply,
    Request,
    SnapshotPolicy,
    derive_random_numbers,
)
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import SimulatorSnapshot
from fairgrid.worlds.solver import require_solver

if TYPE_CHECKING:
    from fairgrid.oracle.guides import Guide
    from fairgrid.oracle.oracle import Oracle


class _BuiltInPolicy(Policy):
    """Plays one episode at a time, so that it can reuse a plan or a `Guide` across steps."""

    is_deterministic = True

    def __init__(self, suite: Suite, name: str) -> None:
        self._suite, self._world, self.name = suite, suite.world, name
        self._tracked: tuple[Item, int, Guide] | None = None  # the int is the step at which the guide started

    @functools.cached_property
    def _oracle(self) -> "Oracle":
        from fairgrid.oracle.oracle import Oracle

        return Oracle(self._suite)

    def prepare_request(self, items: Sequence[Item]) -> Request:
        return [Reply(self._select_choice(item)) for item in items].copy

    @abstractmethod
    def _select_choice(self, item: Item) -> str: ...

    def _get_optimal_choices(self, item: Item) -> Sequence[str]:
        if correct_choices := item.get_correct_choices():
            return correct_choices
        if self._tracked is None or self._tracked[0] is not item:
            self._tracked = item, len(item.past_actions), self._oracle.follow(item.state)
        _, first_step, guide = self._tracked
        for action in item.past_actions[first_step + guide.steps :]:
            guide.step(action)
        return [item.choices[self._world.actions.index(name)] for name in guide.optimal_actions()]


class EpsilonPolicy(_BuiltInPolicy, SnapshotPolicy):
    """Uniform over all choices with probability `epsilon`, and otherwise over the optimal ones."""

    def __init__(self, suite: Suite, name: str, epsilon: float, seed: int) -> None:
        super().__init__(suite, name)
        self._epsilon, self._seed, self.has_full_support = epsilon, seed, epsilon > 0
        if epsilon < 1:
            require_solver(self._world)

    def compute_probabilities(self, snapshot: SimulatorSnapshot) -> np.ndarray:
        epsilon, is_optimal = self._epsilon, np.ones((len(snapshot), len(self._world.actions)), bool)
        if epsilon < 1:
            is_optimal = self._oracle.batch(snapshot).advantages == 0
        greedy = (1 - epsilon) * is_optimal / is_optimal.sum(axis=1, keepdims=True)
        return np.column_stack([epsilon / greedy.shape[1] + greedy, np.zeros(len(greedy))])

    def _select_choice(self, item: Item) -> str:
        integer, uniform = derive_random_numbers(self._seed, item.key)
        explores = uniform < self._epsilon or self._epsilon == 1
        choices = item.choices if explores else self._get_optimal_choices(item)
        return choices[integer % len(choices)]


class OraclePolicy(_BuiltInPolicy):
    """Follows the best solution that the world's solver finds, or its planner if it has no solver."""

    _planned_item: Item | None = None
    _plan: Iterator[int]

    def _select_choice(self, item: Item) -> str:
        if correct_choices := item.get_correct_choices():
            return correct_choices[0]
        if (solver := self._world.solver) is None:
            return item.choices[self._world.plan(item.state)]
        if item is not self._planned_item:
            uses_search = solver.has_only_win_reward or not solver.has_values
            solution = solver.best_win(item.state) if uses_search else None
            self._planned_item, self._plan = item, iter(solution.actions if solution else ())
        action = next(self._plan, None)
        return self._get_optimal_choices(item)[0] if action is None else item.choices[action]
