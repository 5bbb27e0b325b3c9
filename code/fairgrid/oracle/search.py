"""Exact distances by search, without a whole graph, for worlds whose only reward is for success."""

from collections.abc import Iterable, Sequence

import numpy as np

from fairgrid.oracle.kernels import NO_WIN
from fairgrid.oracle.mdp import TabularMdp
from fairgrid.oracle.stepper import Stepper, get_text_fields
from fairgrid.worlds.base import SINGLE_SLOT, TRUNCATED, SimulatorSnapshot, State, World
from fairgrid.worlds.batch_solver import BatchSolver
from fairgrid.worlds.solver import Graph, require_solver

_MAX_CACHED_BYTES = 2**26

_Solution = Sequence[int] | None
_StateKey = tuple[tuple[str, ...], bytes]  # the text fields and the node key


def _get_distance(solution: _Solution) -> int:
    return NO_WIN if solution is None else len(solution)


class _CachedState:
    """A packed state, with the successors that have been computed. All queries share it."""

    __slots__ = ("key", "outcome", "snapshot", "successors")

    def __init__(self, key: _StateKey, snapshot: SimulatorSnapshot, outcome: int) -> None:
        self.key, self.snapshot, self.outcome = key, snapshot, outcome
        self.successors: dict[int, _CachedState] = {}


class SearchNode:
    """A solved state of one query. `solutions` holds those of all states visited since `get_root`."""

    __slots__ = ("distance", "outcome", "solution", "solutions", "state")

    def __init__(self, state: _CachedState, solutions: dict[_StateKey, _Solution]) -> None:
        self.state, self.outcome, self.solutions = state, state.outcome, solutions
        self.solution = solutions[state.key]
        self.distance = _get_distance(self.solution)


class SearchCache:
    """Caches the solutions of states and the transitions between them. No result depends on its contents.

    A suffix of a shortest solution is a shortest solution, which saves a search. An inexact solver might find
    another one from that state, or reach its limit, so there the suffix serves only the current query.
    """

    def __init__(self, world: World) -> None:
        self._world, self._solver = world, require_solver(world)
        self._simulator = world.make_simulator([], 1, world.spec.cheapest_observation, copy=False)
        self._batch_search = (
            self._solver.make_batch_search() if isinstance(self._solver, BatchSolver) else None
        )
        self._states: dict[_StateKey, _CachedState] = {}
        self._solutions: dict[bytes, _Solution] = {}
        self._bytes = 0

    def get_root(self, state: State) -> SearchNode:
        """Start a query at `state`."""
        state = state | {"step_count": 0}
        root = self._intern_state(state)
        (solution,) = self._solve_rows(root.snapshot, [root.key[1]], state)
        return SearchNode(root, {root.key: solution})

    def get_child(self, node: SearchNode, action: int) -> SearchNode:
        """Return the successor of `node` in the same query, or `node` if it is terminal."""
        if node.outcome:
            return node
        child, solutions = self._get_successor(node.state, action), node.solutions
        if child.key not in solutions:
            if node.solution and node.solution[0] == action:
                solutions[child.key] = self._take_suffix(node.solution, child.key[1])
            else:
                (solutions[child.key],) = self._solve_rows(child.snapshot, [child.key[1]])
        return SearchNode(child, solutions)

    def compute_distances(self, snapshot: SimulatorSnapshot, stepper: Stepper) -> np.ndarray:
        """Return [rows, 1 + actions] distances: of each packed state, then of its successors."""
        action_count = len(self._world.actions)
        solutions = self._solve_rows(snapshot, stepper.get_node_keys(snapshot))
        distances = np.array([*map(_get_distance, solutions)], np.int32)[:, None].repeat(1 + action_count, 1)
        # A state that has ended or has no win passes its distance to all of its successors.
        active_rows = (distances[:, 0] > 0).nonzero()[0]
        for edges in stepper.iter_batches(np.arange(len(active_rows) * action_count)):
            rows, actions = active_rows[edges // action_count], edges % action_count
            children = stepper.step(snapshot[rows], actions)[0]
            keys, is_searched = stepper.get_node_keys(children), np.ones(len(edges), bool)
            for index, (row, action) in enumerate(zip(rows.tolist(), actions.tolist(), strict=True)):
                if (solution := solutions[row]) and solution[0] == action:
                    distances[row, 1 + action] = len(self._take_suffix(solution, keys[index]))
                    is_searched[index] = False
            searched = is_searched.nonzero()[0]
            child_solutions = self._solve_rows(
                children[searched], [keys[index] for index in searched.tolist()]
            )
            distances[rows[searched], 1 + actions[searched]] = [*map(_get_distance, child_solutions)]
        return distances

    def build_mdp(self, start: State, paths: Iterable[Sequence[int]], every_action: bool) -> TabularMdp:
        """Build the MDP of `paths` from `start`, which is node 1. Unexpanded edges go to node 0, a sink."""
        # `every_action` also expands each reply at `start` and before each step of a path.
        root = self.get_root(start)
        nodes, node_indices, edges = [root], {root.state.key: 1}, {}
        reply_count = len(self._world.actions) + 1

        def add_edge(node: SearchNode, action: int) -> SearchNode:
            child = self.get_child(node, action)
            if child.state.key not in node_indices:
                nodes.append(child)
                node_indices[child.state.key] = len(nodes)
            edges[node_indices[node.state.key], action] = node_indices[child.state.key]
            return child

        for action in range(reply_count * every_action):
            add_edge(root, action)
        for path in paths:
            node = root
            for taken in path[: start["max_steps"] - start["step_count"]]:
                for action in range(reply_count * every_action):
                    add_edge(node, action)
                node = add_edge(node, taken)
        successor = np.zeros((len(node_indices) + 1, reply_count), np.int32)
        for edge, child in edges.items():
            successor[edge] = child
        graph = Graph(
            roots=np.ones(1, np.int32),
            successor=successor,
            reward=np.broadcast_to(0.0, successor.shape),
            outcome=np.array([0, *(node.outcome for node in nodes)], np.uint8),
            get_state=lambda node, step, _: (
                self._decode_state(nodes[node - 1].state.snapshot) | {"step_count": step}
            ),
        )
        distance = np.array([NO_WIN, *(node.distance for node in nodes)], np.int32)
        return TabularMdp(self._world, graph, [start], distance=distance)

    def _decode_state(self, snapshot: SimulatorSnapshot, copy: bool = True) -> State:
        self._simulator.load_snapshot(SINGLE_SLOT, snapshot)
        return self._simulator.get_state(0, copy)

    def _intern_state(self, state: State) -> _CachedState:
        self._simulator.set_state(0, state)
        return self._intern_current_state(get_text_fields(state), self._world.get_outcome(state))

    def _intern_current_state(self, text_fields: tuple[str, ...], outcome: int) -> _CachedState:
        key = text_fields, self._simulator.get_node_key(0)
        if key not in self._states:
            self._reserve_bytes(len(key[1]))
            self._states[key] = _CachedState(key, self._simulator.save_snapshot(SINGLE_SLOT), outcome)
        return self._states[key]

    def _get_successor(self, state: _CachedState, action: int) -> _CachedState:
        if action not in state.successors:
            self._simulator.load_snapshot(SINGLE_SLOT, state.snapshot)
            outcome = self._simulator.step_one(action)[2]
            if outcome & TRUNCATED:  # a cached state has no step count, so it must not be truncated
                state.successors[action] = self._intern_state(
                    self._simulator.get_state(0) | {"step_count": 0}
                )
            else:
                state.successors[action] = self._intern_current_state(state.key[0], outcome)
        return state.successors[action]

    def _take_suffix(self, solution: Sequence[int], child_key: bytes) -> Sequence[int]:
        """Return `solution` without its first action, which leads to `child_key`."""
        if self._solver.always_exact and child_key not in self._solutions:
            self._store_solution(child_key, solution[1:])
        return solution[1:]

    def _solve_rows(
        self, snapshot: SimulatorSnapshot, keys: list[bytes], decoded: State | None = None
    ) -> list[_Solution]:
        """Solve each distinct uncached row of `snapshot`. `decoded` is the only row's state, if known."""
        cached = self._solutions
        missing = {key: row for row, key in enumerate(keys) if key not in cached}
        if not missing:
            return [cached[key] for key in keys]
        found: Iterable[_Solution]
        if self._batch_search:
            found = self._batch_search(
                snapshot if len(missing) == len(keys) else snapshot[np.array([*missing.values()])]
            )
        else:
            states = (
                decoded or self._decode_state(snapshot[np.array([row])], copy=False) | {"step_count": 0}
                for row in missing.values()
            )
            found = map(self._solver.solve, states)
        solved = dict(zip(missing, found, strict=True))
        for key, solution in solved.items():
            self._store_solution(key, solution)
        return [solved[key] if key in solved else cached[key] for key in keys]

    def _store_solution(self, key: bytes, solution: _Solution) -> None:
        self._reserve_bytes(len(key))
        self._solutions[key] = solution

    def _reserve_bytes(self, byte_count: int) -> None:
        """Count `byte_count` more bytes of keys. Above the limit, replace both caches with empty ones."""
        self._bytes += byte_count
        if self._bytes > _MAX_CACHED_BYTES:
            self._states, self._solutions, self._bytes = {}, {}, byte_count
