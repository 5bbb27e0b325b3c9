"""Shortest deliveries and complete state graphs.

A node is the four fields that a step can change: x, y, has_package and battery.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.worlds.base import SUCCESS, State
from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.courier.rules import BATTERY, DELIVERED, HAS_PACKAGE, STAY, X, Y, apply_action
from fairgrid.worlds.courier.schema import ENTITIES, get_untimed_outcome, pack_state, unpack_state
from fairgrid.worlds.solver import Graph

MAX_NODES = 2**23
_NODE_FIELDS = [X, Y, HAS_PACKAGE, BATTERY]
# A cell is enqueued at most twice without the package (from the start and from the charger), and three times
# with it (after each of those two paths to the pickup, and from the charger again).
_VISITS_PER_CELL = 5


@compile_inline
def _load_node(head: np.ndarray, node: np.ndarray) -> None:
    head[X], head[Y], head[HAS_PACKAGE], head[BATTERY] = node[0], node[1], node[2], node[3]


@compile_inline
def _store_node(head: np.ndarray, node: np.ndarray) -> None:
    node[0], node[1], node[2], node[3] = head[X], head[Y], head[HAS_PACKAGE], head[BATTERY]


@compile_kernel
def _search_shortest_path(
    head: np.ndarray, battery_max: int, best_battery: np.ndarray, queue: np.ndarray, path: np.ndarray
) -> int:
    """Search breadth first, write the path to `path` in reverse, and return its length, or 0."""
    # A node is pruned if its (x, y, has_package) was reached no later with at least as much battery.
    # STAY never helps, so it is not expanded.
    _store_node(head, queue[0])
    best_battery[head[X], head[Y], head[HAS_PACKAGE]] = head[BATTERY]
    cursor, count = 0, 1
    while cursor < count:
        for action in range(STAY):
            _load_node(head, queue[cursor])
            if apply_action(head, len(best_battery), battery_max, action) == DELIVERED:
                path[0], length = action, 1
                while cursor:
                    cursor, path[length] = divmod(queue[cursor, 4], STAY)
                    length += 1
                return length
            if head[BATTERY] > best_battery[head[X], head[Y], head[HAS_PACKAGE]]:
                best_battery[head[X], head[Y], head[HAS_PACKAGE]] = head[BATTERY]
                _store_node(head, queue[count])
                queue[count, 4] = cursor * STAY + action
                count += 1
        cursor += 1
    return 0


def find_shortest_delivery(state: State) -> list[int] | None:
    """Return the actions of a shortest delivery, ignoring `max_steps`, or None if there is none."""
    if outcome := get_untimed_outcome(state):
        return [] if outcome & SUCCESS else None
    grid_size = state["grid_size"]
    capacity = _VISITS_PER_CELL * grid_size * grid_size
    best_battery, queue = np.zeros((grid_size, grid_size, 2), np.int32), np.empty((capacity, 5), np.int32)
    path = np.empty(capacity, np.uint8)
    length = _search_shortest_path(pack_state(state), state["battery_max"], best_battery, queue, path)
    return path[length - 1 :: -1].tolist() if length else None


@compile_inline
def _intern_node(head: np.ndarray, outcome: int, count: int, node_ids: np.ndarray, table: np.ndarray) -> int:
    """Return the id of the node of `head`. A new node is added to `table` with the id `count`."""
    key = head[X], head[Y], head[HAS_PACKAGE], head[BATTERY]
    if node_ids[key] < 0:
        node_ids[key] = count
        _store_node(head, table[count])
        table[count, 4] = outcome
    return node_ids[key]


@compile_kernel
def _expand_graph(
    heads: np.ndarray, outcomes: np.ndarray, roots: np.ndarray, node_ids: np.ndarray, table: np.ndarray
) -> int:
    """Fill a `table` row (node, outcome, successors) per node that `heads`, of one layout, can reach."""
    count = 0
    for index in range(len(heads)):
        roots[index] = _intern_node(heads[index], outcomes[index], count, node_ids, table)
        count += roots[index] == count
    cursor, head = 0, heads[0]
    while cursor < count:
        for action in range(table.shape[1] - 5):
            successor = cursor
            if not table[cursor, 4]:
                _load_node(head, table[cursor])
                outcome = apply_action(head, len(node_ids), node_ids.shape[3] - 1, action)
                successor = _intern_node(head, outcome, count, node_ids, table)
                count += successor == count
            table[cursor, 5 + action] = successor
        cursor += 1
    return count


def _get_node_state(nodes: np.ndarray, node: int, step_count: int, start: State) -> State:
    head = pack_state(start | {"step_count": step_count})
    head[_NODE_FIELDS] = nodes[node]
    return unpack_state(head, start)


def _check_node_limit(node_count: int) -> None:
    if node_count > MAX_NODES:
        raise LimitError(
            f"the state graph must have at most {MAX_NODES:,} states, got {node_count:,}; a task can have "
            "2 * grid_size ** 2 * (battery_max + 1), so use fewer tasks, a smaller grid or a smaller battery"
        )


def build_state_graph(states: Sequence[State], action_count: int, reward_table: np.ndarray) -> Graph:
    """Return the graph of `states`, of one world. States with the same layout share their nodes."""
    shape = states[0]["grid_size"], states[0]["grid_size"], 2, states[0]["battery_max"] + 1
    _check_node_limit(math.prod(shape))
    indexes_by_layout = defaultdict(list)
    for index, state in enumerate(states):
        indexes_by_layout[tuple(tuple(state[entity]) for entity in ENTITIES[1:])].append(index)

    node_ids = np.empty(shape, np.int32)
    scratch = np.empty((node_ids.size, 5 + action_count + 1), np.int32)
    roots, tables, total = np.empty(len(states), np.int32), [], 0
    for indexes in indexes_by_layout.values():
        node_ids.fill(-1)
        heads = np.array([pack_state(states[index]) for index in indexes])
        outcomes = np.array([get_untimed_outcome(states[index]) for index in indexes], np.int32)
        layout_roots = np.empty(len(indexes), np.int32)
        table = scratch[: _expand_graph(heads, outcomes, layout_roots, node_ids, scratch)]
        roots[indexes] = layout_roots + total
        tables.append((table[:, :4].copy(), table[:, 4].astype(np.uint8), table[:, 5:] + total))
        _check_node_limit(total := total + len(table))

    nodes, outcome, successor = map(np.concatenate, zip(*tables, strict=True))
    reward = reward_table[outcome][successor]
    reward[outcome != 0] = 0
    return Graph(roots, successor, reward, outcome, functools.partial(_get_node_state, nodes))
