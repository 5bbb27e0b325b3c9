"""Shortest solutions and state graphs of a hosted world, by breadth-first search through its `step`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fairgrid.errors import FairgridError, LimitError, UnsupportedError
from fairgrid.user_code import wrap_user_errors
from fairgrid.worlds.base import SUCCESS, State
from fairgrid.worlds.grid.envs import GLOBALS_LOCK
from fairgrid.worlds.hosted.explorer import Edges, Explorer, Node, StochasticStepError
from fairgrid.worlds.hosted.host import Host, compute_invalid_reward
from fairgrid.worlds.hosted.rng import SeededGlobalRng
from fairgrid.worlds.hosted.schema import SHARED_GENERATORS, HostedConfig
from fairgrid.worlds.solver import Graph, Solver

# Limits count calls of `step`, cached or not, so that they are reached identically on every machine.
MAX_SOLVE_STEPS = 1_000_000
MAX_GRAPH_STEPS = 2_000_000
_MAX_CACHED_NODES = 400_000


class HostedSolver(Solver):
    """A solver that allows a reward on any transition, not only on success."""

    def __init__(
        self, config: HostedConfig, make_host: Callable[[], Host], infer_decay: bool = False
    ) -> None:
        self._config, self._make_host = config, make_host
        self.win_decay = None if infer_decay else config.win_decay
        self.has_values = config.search == "values"
        self._explorer: Explorer | None = None
        self.step_cost = 0  # of the last search
        # A build sets this, to continue without a solver.
        self.on_failure: Callable[[FairgridError], None] = lambda error: None

    @contextmanager
    def _borrow_explorer(self) -> Iterator[Explorer]:
        with GLOBALS_LOCK:
            explorer, self._explorer = self._explorer, None  # after an error it is not used again
            if explorer is None or len(explorer.nodes) > _MAX_CACHED_NODES:
                explorer = Explorer(self._make_host, self.win_decay)
            with SeededGlobalRng(SHARED_GENERATORS, detect_draws=True) as self._global_rng:
                self.step_cost = 0
                try:
                    with wrap_user_errors(f"searching {self._config.env_id}"):
                        yield explorer
                except LimitError:
                    self._cache_explorer(explorer)
                    raise
                self._cache_explorer(explorer)

    def _cache_explorer(self, explorer: Explorer) -> None:
        self._require_determinism()
        self._explorer, self.win_decay = explorer, explorer.win_decay

    def _require_determinism(self) -> None:
        if self._global_rng.detect_used_generators():
            raise StochasticStepError

    def _iter_successors(
        self, explorer: Explorer, order: list[int], step_limit: int
    ) -> Iterator[tuple[int, list[int]]]:
        """Yield each reachable non-terminal node with its successors, appending new nodes to `order`."""
        seen = set(order)
        for count, node in enumerate(order):
            if explorer.nodes[node].ending:
                continue
            edges = explorer.get_edges(node)
            self.step_cost += edges.step_cost
            if self.step_cost > step_limit:
                raise LimitError(f"the search passed the limit of {step_limit:,} calls of the class's step")
            if count % 256 == 8:
                self._require_determinism()
            for successor in edges.successors:
                if successor not in seen:
                    seen.add(successor)
                    order.append(successor)
            yield node, edges.successors

    def solve(self, state: State, step_limit: int = MAX_SOLVE_STEPS) -> list[int] | None:
        try:
            with self._borrow_explorer() as explorer:
                return self._find_shortest_path(explorer, explorer.add_state(state), step_limit)
        except (LimitError, UnsupportedError) as error:
            self.on_failure(error)
            raise

    def _find_shortest_path(self, explorer: Explorer, root: int, step_limit: int) -> list[int] | None:
        if ending := explorer.nodes[root].ending:
            return [] if ending & SUCCESS else None
        parents = {root: (root, -1)}
        for node, successors in self._iter_successors(explorer, [root], step_limit):
            for action, successor in enumerate(successors):
                parents.setdefault(successor, (node, action))
                if explorer.nodes[successor].ending & SUCCESS:
                    actions = []
                    while successor != root:
                        successor, action = parents[successor]
                        actions.append(action)
                    return actions[::-1]
        return None

    def get_node_keys(self, states: Sequence[State]) -> list[Node] | None:
        if not self.has_values:
            return None
        return list(map(self._get_node, states))

    def _get_node(self, state: State) -> Node:
        # Borrowing saves and seeds the global generators, which costs more than the rest of a cached query.
        if (explorer := self._explorer) and (node := explorer.find_cached_node(state)):
            return node
        with self._borrow_explorer() as explorer:
            return explorer.nodes[explorer.add_state(state)]

    def build_graph(
        self, states: Sequence[State], max_nodes: int | None = None, step_limit: int = MAX_GRAPH_STEPS
    ) -> Graph:
        if not self.has_values:
            raise LimitError(
                f"{self._config.env_id} has too many states to enumerate with its own step, so it has "
                "shortest wins but no exact values"
            )
        with self._borrow_explorer() as explorer:
            roots = [explorer.add_state(states[index]) for index in range(len(states))]
            order = list(dict.fromkeys(roots))
            open_nodes = []
            for node, _ in self._iter_successors(explorer, order, step_limit):
                open_nodes.append(node)
                if max_nodes and len(order) > max_nodes:
                    raise LimitError(f"more than {max_nodes:,} states can be reached")
            for node in sorted(open_nodes, key=lambda node: explorer.nodes[node].snapshot):  # loads each once
                explorer.check_last_step(node)
            edges = [explorer.get_edges(node) for node in open_nodes]
            graph_indexes = np.zeros(len(explorer.nodes), np.int32)

        graph_indexes[order] = np.arange(len(order))
        successor = np.repeat(graph_indexes[order][:, None], len(self._config.actions) + 1, axis=1)
        reward = np.zeros(successor.shape)
        if edges:
            rows = graph_indexes[open_nodes]
            successor[rows, :-1] = graph_indexes[np.array([node_edges.successors for node_edges in edges])]
            reward[rows, :-1] = [node_edges.rewards for node_edges in edges]
            reward[rows, -1] = [self._compute_invalid_reward(explorer, node_edges) for node_edges in edges]

        def get_state(node: int, step_count: int, start: State) -> State:
            with GLOBALS_LOCK:
                return explorer.get_node_state(order[node], int(step_count))

        nodes = [explorer.nodes[node] for node in order]
        outcome = np.array([node.ending for node in nodes], np.uint8)
        return Graph(graph_indexes[roots], successor, reward, outcome, get_state, node_keys=nodes)

    def _compute_invalid_reward(self, explorer: Explorer, edges: Edges) -> float:
        if self._config.has_constant_invalid_reward:
            return self._config.idle_reward
        endings = (explorer.nodes[successor].ending for successor in edges.successors)
        return compute_invalid_reward(list(zip(edges.rewards, endings, strict=True)))

    def compute_win_reward(self, step: Any, max_steps: Any) -> Any:
        return -(self.win_decay or 0.0) * (step / max_steps)
