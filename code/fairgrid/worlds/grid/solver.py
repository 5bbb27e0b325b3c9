"""The `Solver` of the compiled MiniGrid engine."""

from collections.abc import Sequence
from typing import Any

from fairgrid.errors import LimitError
from fairgrid.worlds.base import State
from fairgrid.worlds.batch_solver import BatchSearch, BatchSolver
from fairgrid.worlds.grid import rules, search
from fairgrid.worlds.grid.babyai_search import graph_size, solutions
from fairgrid.worlds.grid.babyai_search.snapshots import SnapshotSearch
from fairgrid.worlds.grid.schema import BABYAI_VERBS, MISSION
from fairgrid.worlds.solver import Graph, Solution, Solver


class GridSolver(Solver):
    """Uses A* for BabyAI missions, and breadth-first search for all other states."""

    has_only_win_reward = True

    def __init__(self, native_actions: tuple[int, ...], verbs: Sequence[str]) -> None:
        self.native_actions, self.always_exact = native_actions, set(verbs).isdisjoint(BABYAI_VERBS)

    def solve(self, state: State) -> list[int] | None:
        win = self.best_win(state)
        if win and not win.exact:
            raise LimitError(
                f"the search passed its limit of {solutions.MAX_STATES:,} states; the shortest win has from "
                f"{win.lower_bound} to {len(win.actions)} actions"
            )
        return win and win.actions

    def best_win(self, state: State) -> Solution | None:
        if state["schema"] == MISSION and state["clauses"][0]["verb"] in BABYAI_VERBS:
            return solutions.find_best_win(state, self.native_actions)
        actions = search.find_shortest_win(state, self.native_actions)
        return None if actions is None else Solution(actions, len(actions))

    def build_graph(self, states: Sequence[State], max_nodes: int | None = None) -> Graph:
        return search.build_state_graph(states, self.native_actions, max_nodes)

    def compute_win_reward(self, step: Any, max_steps: Any) -> Any:
        return rules.compute_win_reward(step, max_steps)


class BabyAiSolver(GridSolver, BatchSolver):
    """The solver of a world that has only BabyAI missions, on boards padded to `size`."""

    def __init__(self, native_actions: tuple[int, ...], size: tuple[int, int]) -> None:
        super().__init__(native_actions, BABYAI_VERBS)
        self._size = size

    def make_batch_search(self) -> BatchSearch:
        return SnapshotSearch(self._size, self.native_actions, self.solve).solve_snapshot

    def estimate_node_count(self, state: State) -> int:
        return graph_size.estimate_node_count(state)

    def build_graph(self, states: Sequence[State], max_nodes: int | None = None) -> Graph:
        min_nodes = graph_size.compute_min_node_count(states[0], self.native_actions)
        return search.build_state_graph(states, self.native_actions, max_nodes, min_nodes)


def make_solver(native_actions: tuple[int, ...], verbs: Sequence[str], size: tuple[int, int]) -> GridSolver:
    """Return the solver of a world whose missions have `verbs` and whose boards are padded to `size`."""
    if verbs and set(verbs) <= set(BABYAI_VERBS):
        return BabyAiSolver(native_actions, size)
    return GridSolver(native_actions, verbs)
