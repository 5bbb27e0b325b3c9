"""The exact policy gradient: state visitation times action probability times advantage."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fairgrid.errors import LimitError
from fairgrid.oracle.array_policy import ArrayPolicy, iter_observations
from fairgrid.oracle.graphs import GraphLookup
from fairgrid.oracle.kernels import propagate_visits
from fairgrid.oracle.mdp import look_up_values
from fairgrid.oracle.policies import KnownPolicy, require_known

MAX_OBSERVATION_BYTES = 2**31


class PolicyGradient(NamedTuple):
    """The gradient as weights, with one row per reachable state. Each row sums to 0."""

    observations: Any  # an array [rows, ...], or a list of strings
    weights: np.ndarray  # [rows, actions]
    invalid_weights: np.ndarray  # [rows]: for an invalid reply; 0 if the policy never gives one
    visits: np.ndarray  # [rows]: the expected discounted visitation count
    value: float  # the mean Vπ of the tasks


def compute_node_gradient(
    lookup: GraphLookup, counts: np.ndarray, policy: KnownPolicy, gamma: float, discount: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return weights [nodes, replies] and visits [nodes], summed over `counts` episodes per start."""
    # `gamma` discounts the advantages, and `discount` the visits.
    mdp = lookup.mdp
    values, probabilities = mdp.get_values(gamma, policy), mdp.get_probabilities(policy)
    gradient, is_active = np.zeros(mdp.graph.successor.shape), mdp.graph.outcome == 0
    total, visits = np.zeros((2, mdp.nodes))
    last_start = lookup.steps.max()
    for step in range(lookup.steps.min(), mdp.horizon):
        if step <= last_start:
            np.add.at(visits, lookup.nodes, counts * (lookup.steps == step))
        visits *= is_active
        nodes, next_visits = (visits > 0).nonzero()[0], np.zeros(mdp.nodes)
        propagate_visits(
            values, nodes, step, probabilities(nodes, step), discount, visits, next_visits, gradient
        )
        total += visits
        visits = next_visits
    return gradient, total


def compute_policy_gradient(
    lookups: Iterable[GraphLookup],
    task_count: int,
    policy: KnownPolicy,
    gamma: float,
    observation: str | None,
) -> PolicyGradient:
    """Return the gradient of the mean value of the `task_count` start states in `lookups`."""
    batches, weights, visits, value, total_bytes = [], [], [], 0.0, 0
    for lookup in lookups:
        mdp = lookup.mdp
        start_values = look_up_values(mdp.get_values(gamma, policy), lookup.nodes, lookup.steps, 0)[0]
        value += require_known(start_values, policy).sum() / task_count
        counts = np.full(len(lookup.nodes), 1 / task_count)
        gradient, node_visits = compute_node_gradient(lookup, counts, policy, gamma, gamma)
        nodes = node_visits.nonzero()[0]
        if isinstance(policy, ArrayPolicy) and observation in (None, policy.observation):
            node_batches = policy.iter_inputs(mdp, nodes)
        else:
            node_batches = iter_observations(mdp, nodes, observation)
        for _, batch in node_batches:
            batches.append(batch)
            if (total_bytes := total_bytes + getattr(batch, "nbytes", 0)) > MAX_OBSERVATION_BYTES:
                raise LimitError(
                    f"the observations pass the limit of {MAX_OBSERVATION_BYTES >> 30} GiB; take fewer tasks "
                    "at a time, or a smaller tile_size"
                )
        weights.append(gradient[nodes])
        visits.append(node_visits[nodes])
    joined = np.concatenate(weights)
    observations = np.concatenate(batches) if total_bytes else [text for batch in batches for text in batch]
    return PolicyGradient(observations, joined[:, :-1], joined[:, -1], np.concatenate(visits), float(value))
