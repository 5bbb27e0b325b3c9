"""Builds whole state graphs for batches of start states, and caches the most recent ones."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.oracle.mdp import MAX_TABLE_CELLS, TabularMdp
from fairgrid.oracle.stepper import get_text_fields
from fairgrid.worlds.base import State, World
from fairgrid.worlds.solver import require_solver

_MAX_STARTS = 4096  # per graph
_TARGET_GRAPH_CELLS = 2**22  # nodes times steps, for a graph with several starts
_MAX_CACHED_CELLS = 2**24


class GraphLookup(NamedTuple):
    """A graph with the requested start states that it contains: their request positions and nodes."""

    mdp: TabularMdp
    positions: np.ndarray
    nodes: np.ndarray
    steps: np.ndarray  # the step count of the state first given for each key


def make_single_lookup(mdp: TabularMdp, position: int) -> GraphLookup:
    """Return the lookup of an MDP that has one start state."""
    return GraphLookup(mdp, *np.array([[position], mdp.graph.roots, [mdp.start["step_count"]]], np.int64))


class _LazyStates(Sequence[State]):
    """States decoded on access, which is cheaper than garbage collection over thousands of them."""

    def __init__(self, positions: list[int], get_state: Callable[[int], State]) -> None:
        self._positions, self._get_state = positions, get_state

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        return self._get_state(self._positions[index])


class GraphCache:
    """Builds state graphs, and evicts the oldest above a total size."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._locations: dict[Hashable, tuple[TabularMdp, int, int]] = {}
        self._cached_keys: dict[TabularMdp, list[Hashable]] = {}
        self._cells = 0

    def locate_states(
        self, keys: Sequence[Hashable], get_state: Callable[[int], State], max_nodes: int = 0
    ) -> Iterator[GraphLookup]:
        """Yield lookups that cover each position of `keys` once."""
        # Equal keys imply equal states, ignoring the step count. If `max_nodes` is not 0, LimitError may be
        # raised at that many nodes per start.
        cached: defaultdict[TabularMdp, list[tuple[int, int, int]]] = defaultdict(list)
        missing = []
        for position, key in enumerate(keys):
            if location := self._locations.get(key):
                cached[location[0]].append((position, *location[1:]))
            else:
                missing.append(position)
        while cached:
            mdp, rows = cached.popitem()
            yield GraphLookup(mdp, *np.array(rows, np.int64).T.copy())
        for lookup in self._build_all(missing, get_state, max_nodes, by_observation=False):
            self._cache_mdp(lookup.mdp)
            for position, node, step in np.transpose(lookup[1:]).tolist():
                self._register_key(keys[position], lookup.mdp, node, step)
            for node, key in enumerate(lookup.mdp.graph.node_keys):
                self._register_key(key, lookup.mdp, node)
            yield lookup

    def build_uncached(self, count: int, get_state: Callable[[int], State]) -> Iterator[GraphLookup]:
        """Yield new graphs in which each node is exactly one state as a policy observes it."""
        # Starts with different missions get separate graphs. Only starts with the same layout can share
        # states, so they get one graph if it fits.
        return self._build_all(range(count), get_state, 0, by_observation=True)

    def register_successors(self, mdp: TabularMdp, node: int, state: State) -> None:
        """Cache the nodes of the successors of `state`, which a policy queries next."""
        if mdp in self._cached_keys and not mdp.graph.node_keys:
            for child in set(mdp.graph.successor[node].tolist()):
                self._register_key(self._world.get_node_key(mdp.graph.get_state(child, 0, state)), mdp, child)

    def _build_all(
        self,
        positions: Sequence[int],
        get_state: Callable[[int], State],
        max_nodes: int,
        by_observation: bool,
    ) -> Iterator[GraphLookup]:
        groups = defaultdict(list)
        for position in positions:
            state = get_state(position)
            # States with the same layout share most nodes.
            layout = zlib.crc32(self._world.get_similarity_key(state, "layout")) if len(positions) > 1 else 0
            group_key = state["max_steps"], by_observation and get_text_fields(state)
            groups[group_key].append((layout, position, state["step_count"]))
        for entries in groups.values():
            columns = np.array(sorted(entries), np.int64).T.copy()
            yield from self._build_group(columns, get_state, max_nodes, by_observation)

    def _build_group(
        self, entries: np.ndarray, get_state: Callable[[int], State], max_nodes: int, by_observation: bool
    ) -> Iterator[GraphLookup]:
        layouts, positions, steps = entries

        def build_mdp(part: slice) -> TabularMdp:
            states = _LazyStates(positions[part].tolist(), get_state)
            graph = require_solver(self._world).build_graph(states, max_nodes * len(states))
            return TabularMdp(self._world, graph, states, steps[part])

        offset, count, max_count = 0, 1, 1  # up to `max_count` starts may be taken to complete a layout
        if by_observation and (np.diff(layouts) == 0).any():
            max_count = MAX_TABLE_CELLS // 2 // build_mdp(slice(1)).cells
        while offset < len(positions):
            stop = min(offset + count, len(positions))
            layout_ends = int(layouts.searchsorted(layouts[stop - 1], "right"))
            part = slice(offset, max(stop, min(layout_ends, offset + max_count)))
            try:
                mdp = build_mdp(part)
            except LimitError:
                if part.stop == offset + 1:
                    raise
                count = max_count = 1
                continue
            offset, count = part.stop, part.stop - offset
            count = max(1, min(16 * count, _MAX_STARTS, count * _TARGET_GRAPH_CELLS // mdp.cells))
            yield GraphLookup(mdp, positions[part], mdp.graph.roots.astype(np.int64), steps[part])

    def _register_key(self, key: Hashable, mdp: TabularMdp, node: int, step: int = 0) -> None:
        if key not in self._locations:
            self._locations[key] = mdp, node, step
            self._cached_keys[mdp].append(key)

    def _cache_mdp(self, mdp: TabularMdp) -> None:
        while self._cached_keys and self._cells + mdp.cells > _MAX_CACHED_CELLS:
            oldest = next(iter(self._cached_keys))
            self._cells -= oldest.cells
            for key in self._cached_keys.pop(oldest):
                del self._locations[key]
        self._cached_keys[mdp] = []
        self._cells += mdp.cells
