"""Selects, for each queried state, between a whole state graph and a partial one built by search."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.oracle.graphs import GraphCache, GraphLookup, make_single_lookup
from fairgrid.oracle.policies import KnownPolicy
from fairgrid.oracle.search import SearchCache
from fairgrid.worlds.base import State, World
from fairgrid.worlds.batch_solver import BatchSolver
from fairgrid.worlds.solver import require_solver

# Search cost is proportional to the bytes of the searched states. Abandoning an oversized graph costs as
# much as searching this many bytes.
_SEARCHED_BYTES_BEFORE_GRAPHS = 500_000
_MAX_SMALL_GRAPH_NODES = 2**17  # nodes per start state, above which search is faster
_NODES_PER_BYTE = 16  # of a packed state, because search on a large board is slow too


class StartStates(NamedTuple):
    """Start states, decoded on demand. Equal keys imply equal states, ignoring the step count."""

    keys: Sequence[Hashable]
    get_state: Callable[[int], State]


class QueryExtent(NamedTuple):
    """How much of each start state's graph a query reads."""

    states: int  # approximate total; 0 if building a whole graph cannot be faster
    every_action: bool
    iter_action_sequences: Callable[[int], Iterable[Sequence[int]]] = lambda position: ()


class GraphFinder:
    """Provides the state graphs of one world, from a cache or by search."""

    def __init__(self, world: World) -> None:
        self.graphs = GraphCache(world)
        self.search = SearchCache(world) if require_solver(world).has_only_win_reward else None
        self._world, self._searched_bytes, self._graphs_are_large = world, 0, False

    def iter_full_graphs(
        self, starts: StartStates, policy: KnownPolicy | None, fresh: bool = False
    ) -> Iterator[GraphLookup]:
        """Yield whole graphs, uncached if `fresh` is set or `policy` is not `fixed`."""
        try:
            if not fresh and (policy is None or policy.fixed):
                yield from self.graphs.locate_states(*starts)
            else:
                yield from self.graphs.build_uncached(len(starts.keys), starts.get_state)
        except LimitError as error:
            if not self.search:
                raise
            raise LimitError(
                "this world has too many states for tables, sampling or a policy's values, though "
                f"distances and optimal values work ({error})"
            ) from error

    def iter_graphs(
        self, starts: StartStates, policy: KnownPolicy | None, extent: QueryExtent
    ) -> Iterator[GraphLookup]:
        """Yield whole or searched graphs, whichever should be faster. Both give the same values."""
        if policy is not None or not self.search:
            yield from self.iter_full_graphs(starts, policy)
            return
        is_pending = np.ones(len(starts.keys), bool)
        if extent.states:
            self._searched_bytes += extent.states * len(self._world.encode_state(starts.get_state(0)))
        if extent.states and self._searched_bytes > _SEARCHED_BYTES_BEFORE_GRAPHS:
            for lookup in self.iter_small_graphs(starts):
                is_pending[lookup.positions] = False
                yield lookup
        for position in is_pending.nonzero()[0].tolist():
            paths = extent.iter_action_sequences(position)
            mdp = self.search.build_mdp(starts.get_state(position), paths, extent.every_action)
            yield make_single_lookup(mdp, position)

    def iter_guide_graphs(self, starts: StartStates) -> Iterator[GraphLookup]:
        """Yield graphs of `starts`, omitting those for which a search on each step should be faster."""
        if not self.search:
            return self.iter_full_graphs(starts, None)
        key_size = len(key) if isinstance(key := starts.keys[0], bytes) else 0
        return self.iter_small_graphs(starts, max(_MAX_SMALL_GRAPH_NODES, _NODES_PER_BYTE * key_size))

    def iter_small_graphs(
        self, starts: StartStates, max_nodes: int = _MAX_SMALL_GRAPH_NODES
    ) -> Iterator[GraphLookup]:
        """Yield whole graphs, and stop permanently once a start exceeds about `max_nodes`."""
        if not self._graphs_are_large and starts.keys and isinstance(self._world.solver, BatchSolver):
            self._graphs_are_large = self._world.solver.estimate_node_count(starts.get_state(0)) > max_nodes
        if self._graphs_are_large:
            return
        try:
            yield from self.graphs.locate_states(*starts, max_nodes=max_nodes)
        except LimitError:
            self._graphs_are_large = True
