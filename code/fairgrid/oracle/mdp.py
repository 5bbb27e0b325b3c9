"""A finite-horizon tabular MDP over a state graph, and its value functions."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from cachetools import LRUCache

from fairgrid.errors import LimitError
from fairgrid.oracle import kernels
from fairgrid.oracle.kernels import Values
from fairgrid.oracle.probabilities import StationaryProbabilities
from fairgrid.oracle.stepper import Stepper, concatenate_snapshots
from fairgrid.worlds.base import SimulatorSnapshot, State, World
from fairgrid.worlds.solver import Graph, require_solver

if TYPE_CHECKING:
    from fairgrid.oracle.policies import KnownPolicy, Probabilities

MAX_TABLE_CELLS = 2**27
_NO_TABLE = np.zeros((0, 0))


class _BfsTree(NamedTuple):
    """The breadth-first spanning forest from the roots."""

    order: np.ndarray  # the nodes, nearest first
    depth: np.ndarray  # [node]
    link: np.ndarray  # [node]: its parent * replies + the reply
    origin: np.ndarray  # [node]: the index of a start that reaches it


class TabularMdp:
    """A deterministic state graph with a step budget.

    It caches the outputs of a policy that is not `fixed`, and must then not outlive the call that created it.

    Args:
        world: The world of the states.
        graph: The state graph.
        starts: The states of the graph's roots.
        first_steps: Their step counts. Read from `starts` by default.
        distance: Each node's distance to success. Required for a partial graph.
    """

    def __init__(
        self,
        world: World,
        graph: Graph,
        starts: Sequence[State],
        first_steps: np.ndarray | None = None,
        distance: np.ndarray | None = None,
    ) -> None:
        self.world, self.graph, self._starts, self.start = world, graph, starts, starts[0]
        if first_steps is None:
            first_steps = np.array([start["step_count"] for start in starts])
        self._first_steps = first_steps
        self.horizon: int = self.start["max_steps"]
        self.nodes = len(graph.outcome)
        self.cells = self.nodes * (self.horizon + 1)
        self._value_functions: LRUCache[tuple[float, KnownPolicy | None], Values] = LRUCache(2)
        self._bound_policy: tuple[KnownPolicy, Probabilities] | None = None
        self._decoded: dict[int, State] = {}
        if distance is not None:
            self.distance = distance

    @cached_property
    def distance(self) -> np.ndarray:
        successor = self.graph.successor
        distance, links = np.empty(self.nodes, np.int32), np.empty(successor.size, np.int32)
        scratch = np.empty((2, self.nodes), np.int32)
        kernels.compute_distances(successor, self.graph.outcome, distance, links, scratch)
        return distance

    # States

    @cached_property
    def _tree(self) -> _BfsTree:
        tree = _BfsTree(*np.empty((4, self.nodes), np.int64))
        count = kernels.build_bfs_tree(self.graph.successor, self.graph.roots, *tree)
        return tree._replace(order=tree.order[:count])

    @cached_property
    def playable_nodes(self) -> np.ndarray:
        """The non-terminal nodes that are reachable from a root before the budget is spent."""
        order = self._tree.order
        is_in_budget = self._tree.depth[order] < self.horizon - self._first_steps.min()
        return order[is_in_budget & (self.graph.outcome[order] == 0)]

    def get_state(self, node: int) -> State:
        """Return the state of `node`, with a step count of 0."""
        origin = self._tree.origin.item(node)
        if origin not in self._decoded:
            self._decoded[origin] = self._starts[origin]
        return self.graph.get_state(node, 0, self._decoded[origin])

    def pack(self) -> tuple[SimulatorSnapshot, np.ndarray]:
        """Return the packed states of `playable_nodes`, and each node's row among them."""
        rows = np.full(self.nodes, -1)
        rows[self.playable_nodes] = np.arange(len(self.playable_nodes))
        snapshots = [snapshot for _, snapshot in self._simulate_layers(self.playable_nodes)]
        return concatenate_snapshots(snapshots), rows

    def iter_packed_layers(self) -> Iterator[tuple[np.ndarray, SimulatorSnapshot]]:
        """Yield all nodes reachable within the budget, terminal ones included, with their states."""
        order = self._tree.order
        return self._simulate_layers(order[self._tree.depth[order] <= self.horizon - self._first_steps.min()])

    def _simulate_layers(self, nodes: np.ndarray) -> Iterator[tuple[np.ndarray, SimulatorSnapshot]]:
        """Yield `nodes` by depth, with their states. They must be in BFS order and include their parents."""
        tree, stepper, rows = self._tree, Stepper(self.world, self.start), np.empty(self.nodes, np.int64)
        layer, *deeper_layers = np.split(nodes, np.diff(tree.depth[nodes]).nonzero()[0] + 1)
        snapshot = stepper.pack(map(self._starts.__getitem__, tree.origin[layer].tolist() or [0]))
        yield layer, snapshot
        for next_layer in deeper_layers:
            rows[layer], layer = np.arange(len(layer)), next_layer
            parents, replies = np.divmod(tree.link[layer], self.graph.successor.shape[1])
            batches = stepper.iter_batches(np.arange(len(layer)))
            children = [stepper.step(snapshot[rows[parents[batch]]], replies[batch])[0] for batch in batches]
            snapshot = concatenate_snapshots(children)
            yield layer, snapshot

    # Values

    def get_probabilities(self, policy: "KnownPolicy") -> "Probabilities":
        if self._bound_policy is None or self._bound_policy[0] != policy:
            self._bound_policy = policy, policy.bind(self)
        return self._bound_policy[1]

    def get_values(self, gamma: float, policy: "KnownPolicy | None" = None) -> Values:
        """Return Vπ, or V* if `policy` is None."""
        if values := self._value_functions.get((gamma, policy)):
            return values
        if policy is not None:
            values = self._evaluate_policy(gamma, policy)
        elif require_solver(self.world).has_only_win_reward:
            values = self._make_values(gamma, _NO_TABLE)
        else:
            values = self._compute_optimal_values(gamma)
        self._value_functions[gamma, policy] = values
        return values

    def _compute_optimal_values(self, gamma: float) -> Values:
        values = self._make_values(gamma, self._allocate_table())
        rows = kernels.fill_optimal(values, bool((values.wins == values.wins[0]).all()))
        return values if rows == len(values.table) else values._replace(table=values.table[:rows].copy())

    def _evaluate_policy(self, gamma: float, policy: "KnownPolicy") -> Values:
        values = self._make_values(gamma, self._allocate_table())
        probabilities = self.get_probabilities(policy)
        if policy.fixed and isinstance(probabilities, StationaryProbabilities):
            kernels.fill_stationary(values, probabilities.table, *np.empty((2, self.nodes)))
            return values
        if policy.fixed:
            layers = [(self.graph.outcome == 0).nonzero()[0]] * self.horizon
        else:  # the user's function is called only on reachable states
            layers = self._list_reachable_layers()
            values.table[1:] = np.where(self.graph.outcome, 0.0, np.nan)
        for step, nodes in zip(reversed(range(self.horizon)), reversed(layers), strict=False):
            kernels.fill_expected(values, nodes, step, probabilities(nodes, step))
        return values

    def _list_reachable_layers(self) -> list[np.ndarray]:
        """List the non-terminal nodes reachable at each step, from the earliest start's step count."""
        is_reachable, is_active = np.zeros(self.nodes, bool), self.graph.outcome == 0
        layers: list[np.ndarray] = []
        for step in range(self._first_steps.min(), self.horizon):
            is_reachable[self.graph.roots[self._first_steps == step]] = True
            nodes = (is_reachable & is_active).nonzero()[0]
            is_unchanged = bool(layers) and np.array_equal(nodes, layers[-1])
            layers.append(layers[-1] if is_unchanged else nodes)
            if not is_unchanged:
                is_reachable[:] = False
                is_reachable[self.graph.successor.take(nodes, axis=0)] = True
        return layers

    def require_table(self) -> None:
        if self.cells > MAX_TABLE_CELLS:
            raise LimitError(
                f"a value table of {self.nodes:,} states by {self.horizon:,} steps passes the "
                f"limit of {MAX_TABLE_CELLS:,} entries"
            )

    def _allocate_table(self) -> np.ndarray:
        self.require_table()
        return np.zeros((self.horizon + 1, self.nodes))

    def _make_values(self, gamma: float, table: np.ndarray) -> Values:
        graph, max_distance = self.graph, 0 if len(table) else int(self.distance.max()) + 1
        only_wins = require_solver(self.world).has_only_win_reward
        return make_value_function(self.world, self.horizon, gamma, max_distance)._replace(
            successor=graph.successor,
            reward=graph.reward,
            outcome=graph.outcome,
            distance=self.distance,
            table=table,
            largest_reward=0.0 if only_wins else float(np.abs(graph.reward).max()),
        )


def make_value_function(world: World, budget: int, gamma: float, max_distance: int) -> Values:
    """Return a value function for wins of up to `max_distance` actions, with an empty graph."""
    return Values(
        successor=np.zeros((0, 0), np.int32),
        reward=np.broadcast_to(0.0, (2, 2)),
        outcome=np.zeros(0, np.uint8),
        distance=np.zeros(0, np.int32),
        wins=np.asarray(require_solver(world).compute_win_reward(np.arange(budget + 1), budget), np.float64),
        discounts=np.array([gamma**power for power in range(max_distance)], np.float64),
        table=_NO_TABLE,
        gamma=gamma,
        largest_reward=0.0,
    )


def look_up_values(
    values: Values, nodes: np.ndarray, steps: np.ndarray, actions: int
) -> tuple[np.ndarray, ...]:
    """Return V [rows], and Q and advantages [rows, actions], at each node and step count."""
    outputs = np.zeros(len(nodes)), np.zeros((len(nodes), actions)), np.zeros((len(nodes), actions))
    kernels.fill_values(values, np.asarray(nodes, np.int64), np.asarray(steps, np.int64), *outputs)
    return outputs
