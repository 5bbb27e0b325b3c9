"""A tabular policy of stored probabilities, such as those of an exact run."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fairgrid.oracle.mdp import TabularMdp
from fairgrid.oracle.policies import KnownPolicy, Probabilities
from fairgrid.oracle.probabilities import normalize_probabilities
from fairgrid.oracle.reach import state_key


@dataclass(frozen=True, eq=False, repr=False)
class TablePolicy(KnownPolicy):
    """A stationary policy given as a table of probabilities.

    Args:
        table: Maps `fairgrid.oracle.reach.state_key(world, state)` to a probability per action, and
            optionally one for an invalid reply. It needs only the states that the policy can reach. Qπ is NaN
            for an action that the policy never takes and that leads to a state outside the table.
        name: The policy's name in outputs.
    """

    fixed = False
    table: Mapping[str, Sequence[float]]
    name: str = "table"

    def bind(self, mdp: TabularMdp) -> Probabilities:
        actions = len(mdp.world.actions)
        cached, is_evaluated = np.full((mdp.nodes, actions + 1), np.nan), np.zeros(mdp.nodes, bool)
        get_key = functools.partial(state_key, mdp.world)

        def get_probabilities(nodes: np.ndarray, step: int) -> np.ndarray:
            keys = {node: get_key(mdp.get_state(node)) for node in nodes[~is_evaluated[nodes]].tolist()}
            if rows := {node: self.table[key] for node, key in keys.items() if key in self.table}:
                cached[list(rows)] = normalize_probabilities(list(rows.values()), actions, self.name)
            is_evaluated[nodes] = True
            return cached.take(nodes, axis=0)

        return get_probabilities

    def __str__(self) -> str:
        return self.name
