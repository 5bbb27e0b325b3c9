"""A compiled lookup of optimal values for packed states, in worlds whose only reward is for success."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from cachetools import LRUCache

from fairgrid.oracle.graph_finder import GraphFinder, StartStates
from fairgrid.oracle.kernels import Values
from fairgrid.oracle.mdp import look_up_values, make_value_function
from fairgrid.oracle.numbering import StateIndexer
from fairgrid.oracle.stepper import Stepper
from fairgrid.worlds.base import SimulatorSnapshot, State, World
from fairgrid.worlds.batch_solver import BatchSolver

_MAX_CACHED_BYTES = 2**28
_MAX_BATCHED_GRAPH_NODES = 2**10  # per start state; above this count, a `BatchSolver`'s search is faster
_ENDED, _BUDGET, _DISTANCE = range(3)  # record columns, followed by each successor's distance


@functools.lru_cache(4)
def _make_successors(count: int, columns: int) -> np.ndarray:
    """Return a successor table over `count` flattened records, linking a cell to those after it."""
    cells = np.arange(count * columns, dtype=np.int32)
    return (cells[:, None] + np.arange(1, columns - _DISTANCE, dtype=np.int32)).clip(max=len(cells) - 1)


class DistanceIndex:
    """A cache of each state's distance to success, and of its successors' distances."""

    def __init__(self, world: World, finder: GraphFinder, stepper: Stepper, step_count_index: int) -> None:
        self._world, self._finder = world, finder
        self._stepper, self._step_count_index = stepper, step_count_index
        self._uses_graphs = True
        self._value_functions = LRUCache[tuple[int, float], Values](256)
        self._clear()

    def _clear(self) -> None:
        self._indexer = StateIndexer(self._stepper)
        self._records = np.zeros((0, _DISTANCE + 1 + len(self._world.actions)), np.int32)

    @property
    def _nbytes(self) -> int:
        return self._indexer.nbytes + self._records[: len(self._indexer)].nbytes

    def iter_values(
        self, snapshot: SimulatorSnapshot, gamma: float
    ) -> Iterator[tuple[slice | np.ndarray, tuple[np.ndarray, ...]]]:
        """Yield disjoint row subsets of `snapshot` with their distances, V*, Q* and A*."""
        if self._nbytes > _MAX_CACHED_BYTES:
            self._clear()
        if (entries := self._indexer.get_indices(snapshot)).min() < 0:
            self._index_states(snapshot[(entries < 0).nonzero()[0]])
            entries = self._indexer.get_indices(snapshot)
        records, steps = self._records.take(entries, axis=0), snapshot.columns[0][:, self._step_count_index]
        count, columns = records.shape
        nodes, budgets = np.arange(_DISTANCE, records.size, columns), records[:, _BUDGET]
        outcome = np.zeros(records.size, np.uint8)
        outcome[_DISTANCE::columns] = records[:, _ENDED]
        graph: dict[str, Any] = {
            "successor": _make_successors(count, columns),
            "outcome": outcome,
            "distance": records.ravel(),
        }
        has_one_budget = budgets.min() == budgets.max()
        for budget in (budgets[:1] if has_one_budget else np.unique(budgets)).tolist():
            rows = slice(None) if has_one_budget else (budgets == budget).nonzero()[0]
            values = self._get_value_function(budget, gamma)._replace(**graph)
            row_values = look_up_values(values, nodes[rows], steps[rows], len(self._world.actions))
            yield rows, (records[rows, _DISTANCE], *row_values)

    def _get_value_function(self, budget: int, gamma: float) -> Values:
        if (values := self._value_functions.get((budget, gamma))) is None:
            values = make_value_function(self._world, budget, gamma, max_distance=budget)
            self._value_functions[budget, gamma] = values
        return values

    def _add_records(self, snapshot: SimulatorSnapshot, records: np.ndarray) -> None:
        entries = self._indexer.get_indices(snapshot, insert=True)
        if len(self._indexer) > len(self._records):
            self._records = np.resize(self._records, (2 * len(self._indexer), records.shape[1]))
        self._records[entries] = records

    def _index_states(self, missing: SimulatorSnapshot) -> None:
        """Index `missing` by whole graphs, which later steps reuse, or by search if those do not fit."""
        if self._uses_graphs and isinstance(solver := self._world.solver, BatchSolver):
            (example,) = self._stepper.decode_states(missing[np.arange(1)])
            self._uses_graphs = solver.estimate_node_count(example) <= _MAX_BATCHED_GRAPH_NODES
        if self._uses_graphs:
            self._index_graphs(missing)
            missing = missing[(self._indexer.get_indices(missing) < 0).nonzero()[0]]
        assert self._finder.search
        for rows in self._stepper.iter_batches(np.arange(len(missing))):
            batch = missing[rows]
            distances = self._finder.search.compute_distances(batch, self._stepper)
            budgets = [template["max_steps"] for template in batch.columns[2]]
            # A state without a win has the values of an ended one: all 0.
            self._add_records(batch, np.column_stack([distances[:, 0] <= 0, budgets, distances]))

    def _index_graphs(self, missing: SimulatorSnapshot) -> None:
        actions, states, initial_bytes = len(self._world.actions), list[State](), self._nbytes
        for rows in self._stepper.iter_batches(np.arange(len(missing))):
            states += self._stepper.decode_states(missing[rows])
        starts = StartStates(self._stepper.get_node_keys(missing), states.__getitem__)
        for mdp, *_ in self._finder.iter_small_graphs(starts):
            for nodes, snapshot in mdp.iter_packed_layers():
                distances = mdp.distance[np.column_stack([nodes, mdp.graph.successor[nodes, :actions]])]
                budgets = np.full(len(nodes), mdp.horizon)
                self._add_records(snapshot, np.column_stack([mdp.graph.outcome[nodes], budgets, distances]))
            self._uses_graphs = self._nbytes - initial_bytes <= _MAX_CACHED_BYTES // 2
            if not self._uses_graphs:
                break
