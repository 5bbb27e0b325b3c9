"""Tracks one episode, so that its optimal actions need no state to be packed or solved again."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from fairgrid.errors import EpisodeError
from fairgrid.oracle.kernels import NO_WIN
from fairgrid.oracle.mdp import TabularMdp, look_up_values
from fairgrid.oracle.search import SearchCache, SearchNode
from fairgrid.oracle.trajectories import ActionCodes
from fairgrid.worlds.base import State, World
from fairgrid.worlds.solver import require_solver


class Guide(ABC):
    """The episode tracker that `Oracle.follow` returns. `steps` counts the actions applied so far."""

    def __init__(self, world: World, start: State, root: Any) -> None:
        self._world, self._codes, self._start, self._root = world, ActionCodes(world, "index"), start, root
        self._first_step, self._budget = start["step_count"], start["max_steps"]
        self._has_only_win_reward = require_solver(world).has_only_win_reward
        self.reset()

    def reset(self) -> None:
        """Return to the state in which the guide started."""
        self._node, self._actions, self.steps = self._root, list[int](), 0

    def optimal_actions(self) -> list[str]:
        """List the optimal actions in the current state, undiscounted.

        Returns:
            Action names, as `Oracle.optimal_actions` gives them. Empty once the episode has ended.
        """
        if self._is_done():
            return []
        names, step = self._world.actions, self._first_step + self.steps
        if not self._has_only_win_reward:
            mdp, node = self._get_mdp()[0], np.array([self._node])
            advantages = look_up_values(mdp.get_values(1.0), node, np.array([step]), len(names))[2]
            return [
                name for name, advantage in zip(names, advantages[0].tolist(), strict=True) if not advantage
            ]
        if not 0 < (distance := self._get_distance(self._node)) <= self._budget - step:
            return list(names)
        return [
            name
            for action, name in enumerate(names)
            if self._get_distance(self._get_child(self._node, action)) == distance - 1
        ]

    def step(self, action: str | int | None) -> None:
        """Advance by one action.

        Args:
            action: An action's name or index, or None for an invalid reply.

        Raises:
            EpisodeError: The episode has ended.
        """
        if self._is_done():
            raise EpisodeError("the episode has ended")
        self._node = self._get_child(self._node, code := self._codes[action])
        self._actions.append(code)
        self.steps += 1

    def evaluate_steps(self, gamma: float) -> tuple[np.ndarray, ...]:
        """Return the distance, V*, Q* and A* of the state before each step so far. Internal."""
        (mdp, node), nodes = self._get_mdp(), np.empty(self.steps, np.int64)
        for index, action in enumerate(self._actions):
            nodes[index], node = node, mdp.graph.successor.item(node, action)
        step_counts = np.arange(self._first_step, self._first_step + self.steps)
        values = look_up_values(mdp.get_values(gamma), nodes, step_counts, len(self._world.actions))
        return mdp.distance[nodes], *values

    def _is_done(self) -> bool:
        return self._is_terminal() or self._first_step + self.steps >= self._budget

    @abstractmethod
    def find_solution(self) -> Sequence[int] | None:
        """Return the action indices of a shortest win from the current state, or None. Internal."""

    @abstractmethod
    def _is_terminal(self) -> bool: ...

    @abstractmethod
    def _get_distance(self, node: Any) -> int: ...

    @abstractmethod
    def _get_child(self, node: Any, action: int) -> Any: ...

    @abstractmethod
    def _get_mdp(self) -> tuple[TabularMdp, int]:
        """Return an MDP that has every action at each step so far, and the node of the start state."""


class GraphGuide(Guide):
    """A guide that follows the edges of a whole state graph."""

    def __init__(self, mdp: TabularMdp, node: int, start: State) -> None:
        super().__init__(mdp.world, start, node)
        self._mdp, self._successor, self._distance = mdp, mdp.graph.successor, mdp.distance
        if not self._has_only_win_reward:
            mdp.get_values(1.0)  # raises LimitError now, instead of on the first query

    def find_solution(self) -> list[int] | None:
        if (length := self._distance.item(node := self._node)) == NO_WIN:
            return None
        get_child, get_distance, actions = self._successor.item, self._distance.item, []
        for distance in reversed(range(length)):
            action = 0
            while get_distance(child := get_child(node, action)) != distance:
                action += 1
            actions.append(action)
            node = child
        return actions

    def _is_terminal(self) -> bool:
        return bool(self._mdp.graph.outcome.item(self._node))

    def _get_distance(self, node: int) -> int:
        return self._distance.item(node)

    def _get_child(self, node: int, action: int) -> int:
        return self._successor.item(node, action)

    def _get_mdp(self) -> tuple[TabularMdp, int]:
        return self._mdp, self._root


class SearchGuide(Guide):
    """A guide that searches on each step. `lock` guards `search`, which other episodes share."""

    def __init__(self, world: World, search: SearchCache, lock: "threading.RLock", start: State) -> None:
        super().__init__(world, start, search.get_root(start))
        self._search, self._lock = search, lock

    def find_solution(self) -> Sequence[int] | None:
        return self._node.solution

    def _is_terminal(self) -> bool:
        return bool(self._node.outcome)

    def _get_distance(self, node: SearchNode) -> int:
        return node.distance

    def _get_child(self, node: SearchNode, action: int) -> SearchNode:
        with self._lock:
            return self._search.get_child(node, action)

    def _get_mdp(self) -> tuple[TabularMdp, int]:
        with self._lock:
            mdp = self._search.build_mdp(self._start, [self._actions], every_action=True)
        return mdp, mdp.graph.roots.item()
