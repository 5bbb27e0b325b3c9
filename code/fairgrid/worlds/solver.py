"""The interface for a world's exact search: shortest solutions and state graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fairgrid.errors import UnsupportedError
from fairgrid.worlds.base import State, World


@dataclass(frozen=True)
class Graph:
    """The transition table of all states reachable from some initial states, ignoring `step_count`.

    There is a column for each action and a last one for an invalid reply. Terminal nodes are absorbing. An
    action taken as step `t` pays `reward`, plus `Solver.compute_win_reward(t, max_steps)` if its successor
    has the SUCCESS bit.
    """

    roots: np.ndarray  # int32 [starts]: the node of each start state
    successor: np.ndarray  # int32 [nodes, actions + 1]
    reward: np.ndarray  # float64 [nodes, actions + 1]; may be a broadcast view
    outcome: np.ndarray  # uint8 [nodes], ignoring the step limit
    get_state: Callable[[int, int, State], State]  # (node, step_count, a start state that reaches it)
    node_keys: Sequence[Hashable] = ()  # each node's key, if `Solver.get_node_keys` is defined


class Solution(NamedTuple):
    """A successful action sequence, and a proven lower bound on the length of any other."""

    actions: list[int]
    lower_bound: int

    @property
    def exact(self) -> bool:
        """Whether `actions` is proven to be a shortest solution."""
        return len(self.actions) == self.lower_bound


class Solver(ABC):
    """Searches the deterministic transitions of a world."""

    has_only_win_reward = False  # if True, a shortest solution is optimal for every discount
    always_exact = True  # False if `best_win` may return a solution that is not proven shortest
    has_values = True  # False if `build_graph` always raises LimitError

    @abstractmethod
    def solve(self, state: State) -> list[int] | None:
        """Find a shortest solution, deterministically and ignoring `max_steps`.

        Args:
            state: The state to search from.

        Returns:
            The action indexes, or None if there is no solution.

        Raises:
            LimitError: The search reached its limit before proving a solution shortest.
        """

    def best_win(self, state: State) -> Solution | None:
        """Find the best solution available, even if the search cannot prove it shortest.

        Args:
            state: The state to search from.

        Returns:
            The solution with a lower bound on its length, or None if there is no solution.

        Raises:
            LimitError: The search reached its limit without a result.
        """
        actions = self.solve(state)
        return None if actions is None else Solution(actions, len(actions))

    @abstractmethod
    def build_graph(self, states: Sequence[State], max_nodes: int | None = None) -> Graph:
        """Enumerate the states reachable from `states`.

        Args:
            states: The initial states.
            max_nodes: A node count above which the search may stop early.

        Returns:
            The transition table.

        Raises:
            LimitError: Too many states are reachable.
        """

    def get_node_keys(self, states: Sequence[State]) -> Sequence[Hashable] | None:
        """Return keys to look up `states` in `Graph.node_keys`, or None if graphs do not list their keys."""
        return None

    def compute_win_reward(self, step: Any, max_steps: Any) -> Any:
        """Return the part of the success reward that depends on `step`. Accepts scalars and arrays."""
        return 0.0 * step


def require_solver(world: World) -> Solver:
    """Return `world.solver`, or raise UnsupportedError with the reason that it is None."""
    if world.solver is None:
        raise UnsupportedError(
            f"{world.protocol} has no oracle and no exact values: {world.spec.no_solver_reason}"
        )
    return world.solver
