"""Rollouts of a known policy, sampled on state graphs."""

from collections.abc import Iterable, Sequence

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.kernels import sample_stationary
from fairgrid.oracle.policies import KnownPolicy, require_known
from fairgrid.oracle.probabilities import StationaryProbabilities
from fairgrid.oracle.trajectories import Trajectories, join_trajectories
from fairgrid.suite.store import Suite

MAX_STEPS = 2**27
_NOT_PLAYED = 255


def sample_trajectories(
    suite: Suite,
    tasks: Sequence[int],
    lookups: Iterable[GraphLookup],
    policy: KnownPolicy,
    rollouts: int,
    seed: int,
    total_budget: int,
) -> Trajectories:
    """Sample `rollouts` episodes per task. `total_budget` is the sum of the tasks' step budgets."""
    # An episode depends on `seed`, its task and its rollout index, and not on what else is sampled.
    steps = rollouts * total_budget
    if steps > MAX_STEPS:
        raise LimitError(
            f"{len(tasks) * rollouts:,} episodes, with budgets of {steps:,} steps in all, pass the limit of "
            f"{MAX_STEPS:,} steps"
        )
    episodes = [b""] * (len(tasks) * rollouts)
    for lookup in lookups:
        shape = rollouts, lookup.mdp.horizon
        draws = [np.random.default_rng([seed, tasks[index]]).random(shape) for index in lookup.positions]
        actions = _sample_actions(lookup, policy, np.concatenate(draws))
        episode_indices = (lookup.positions[:, None] * rollouts + np.arange(rollouts)).ravel()
        for episode_index, row in zip(episode_indices.tolist(), actions, strict=True):
            episodes[episode_index] = row.tobytes().strip(bytes([_NOT_PLAYED]))
    return join_trajectories(suite, np.repeat(tasks, rollouts).tolist(), episodes, policy=policy)


def _sample_actions(lookup: GraphLookup, policy: KnownPolicy, draws: np.ndarray) -> np.ndarray:
    graph, probabilities = lookup.mdp.graph, lookup.mdp.get_probabilities(policy)
    rollouts = len(draws) // len(lookup.nodes)
    nodes, first_steps = lookup.nodes.repeat(rollouts), lookup.steps.repeat(rollouts)
    actions = np.full(draws.shape, _NOT_PLAYED, np.uint8)
    if isinstance(probabilities, StationaryProbabilities):
        sample_stationary(
            graph.successor, graph.outcome, probabilities.table, nodes, first_steps, draws, actions
        )
        return actions
    for step in range(lookup.mdp.horizon):
        if not (is_active := graph.outcome[nodes] == 0).any():
            break
        active = (is_active & (first_steps <= step)).nonzero()[0]
        distinct, rows = np.unique(nodes[active], return_inverse=True)
        cdf = require_known(probabilities(distinct, step), policy).cumsum(axis=1)[rows]
        actions[active, step] = (cdf <= draws[active, step, None] * cdf[:, -1:]).sum(axis=1)
        nodes[active] = graph.successor[nodes[active], actions[active, step]]
    return actions
