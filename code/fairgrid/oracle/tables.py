"""The value table of one task."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.kernels import Values
from fairgrid.oracle.mdp import TabularMdp, look_up_values
from fairgrid.oracle.policies import KnownPolicy
from fairgrid.suite.split import Split
from fairgrid.worlds.base import State


class ValueTable:
    """Arrays indexed by node. Tasks that share states share the arrays; `nodes` lists this task's."""

    def __init__(
        self, tasks: Split, task: int, root: int, mdp: TabularMdp, value_function: Values, values: np.ndarray
    ) -> None:
        self._tasks, self._task, self._mdp, self._value_function = tasks, task, mdp, value_function
        self.root = root  # the node of the initial state
        self.values = values  # [step_count, node]

    @property
    def task_id(self) -> str:
        return self._tasks.task_ids[self._task]

    @property
    def successor(self) -> np.ndarray:
        """The next node for each [node, action], with a last column for an invalid reply."""
        return _make_read_only(self._mdp.graph.successor)

    @property
    def distance(self) -> np.ndarray:
        """The minimum number of actions from each node to success, or -1."""
        return _make_read_only(self._mdp.distance)

    @functools.cached_property
    def nodes(self) -> np.ndarray:
        """The nodes that are reachable from `root`."""
        reached, frontier = np.zeros(len(self.distance), bool), np.array([self.root])
        while len(frontier):
            reached[frontier] = True
            frontier = np.unique(self.successor[frontier])
            frontier = frontier[~reached[frontier]]
        return reached.nonzero()[0]

    def q_values(self, step_count: int) -> np.ndarray:
        """Compute Q for all nodes.

        Args:
            step_count: The number of actions already taken.

        Returns:
            An array [node, action].
        """
        nodes = np.arange(len(self.distance))
        steps = np.full(len(nodes), range(len(self.values))[step_count])
        return look_up_values(self._value_function, nodes, steps, len(self._mdp.world.actions))[1]

    def state(self, node: int, step_count: int = 0) -> State:
        """Decode the state of a node.

        Args:
            node: One of `nodes`.
            step_count: The step count to give the state.

        Returns:
            The state.
        """
        return self._mdp.graph.get_state(int(node), step_count, self._tasks[self._task].initial_state)


def _make_read_only(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array, array.shape)


def iter_value_tables(
    lookup: GraphLookup, split: Split, tasks: Sequence[int], gamma: float, policy: KnownPolicy | None
) -> Iterator[ValueTable]:
    """Yield the table of each task in `lookup`, whose positions index `tasks`."""
    mdp = lookup.mdp
    value_function = mdp.get_values(gamma, policy)
    if len(value_function.table) > mdp.horizon:
        values = value_function.table[::-1]
    elif len(value_function.table):
        values = value_function.table[np.arange(mdp.horizon, -1, -1).clip(max=len(value_function.table) - 1)]
    else:  # the value depends only on the distance, so one node per distance is evaluated
        mdp.require_table()
        _, representatives, columns = np.unique(mdp.distance, return_index=True, return_inverse=True)
        steps, nodes = np.meshgrid(np.arange(mdp.horizon + 1), representatives, indexing="ij")
        by_distance = look_up_values(value_function, nodes.ravel(), steps.ravel(), 0)[0]
        values = by_distance.reshape(steps.shape).take(columns, 1)
    values.flags.writeable = False
    for position, root in zip(lookup.positions.tolist(), lookup.nodes.tolist(), strict=True):
        yield ValueTable(split, tasks[position], root, mdp, value_function, values)
