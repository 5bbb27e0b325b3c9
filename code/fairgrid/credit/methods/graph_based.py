"""Methods that merge each group's transitions into a state graph and propagate the outcome through it."""

import numpy as np
from scipy import sparse

from fairgrid.credit.methods.episode_level import dr_grpo, grpo
from fairgrid.credit.methods.normalization import center, normalize, subtract_penalties
from fairgrid.credit.rollouts import Rollouts, factorize
from fairgrid.validation import validate_float

_SOURCE_SUCCESS_REWARD = 10.0  # verl-agent's; fairgrid's is at most about 1
_CONVERGENCE_TOLERANCE = 1e-13  # relative to the largest value


def _build_edges(rollouts: Rollouts, method_name: str) -> tuple[np.ndarray, np.ndarray, int]:
    """Return each step's source and target node, and the node count. Groups share no node."""
    states = [rollouts.require(name, method_name) for name in ("states", "next_states")]
    nodes = factorize(np.tile(rollouts.each_step(rollouts.groups), 2), np.concatenate(states))
    sources, targets = nodes.reshape(2, -1)
    return sources, targets, int(nodes.max(initial=-1)) + 1


def graphgpo(
    rollouts: Rollouts,
    gamma: float = 0.1,
    weight: float = 1.0,
    over_steps: bool = True,
    epsilon: float = 1e-6,
) -> np.ndarray:
    """Add a graph-distance term to the standardised return (GraphGPO, arXiv 2605.26684).

    A step's graph return is `gamma` ** d, where d is the shortest distance from its next state to a success
    along the group's transitions. Without such a path, d is the group's largest distance + 1. The step term
    is that return, standardised among the group's steps from the same state.

    Args:
        rollouts: The batch, with `states`, `next_states` and `successes`.
        gamma: The discount factor per unit of distance.
        weight: The weight of the step term.
        over_steps: Whether the statistics of the return count each episode once per step, as in verl-agent.
        epsilon: Added to each standard deviation, in the source's units, where a success pays 10 instead
            of 1. With the default, the step term vanishes beyond a distance of about 7.

    Returns:
        One advantage estimate per step.
    """
    sources, targets, success_node = _build_edges(rollouts, "graphgpo")
    is_success = rollouts.is_last_step & rollouts.each_step(rollouts.require("successes", "graphgpo"))
    targets = np.where(is_success, success_node, targets)  # it has no outgoing edge, so groups can share it
    reverse_graph = sparse.csr_array((np.ones(len(sources)), (targets, sources)), (success_node + 1,) * 2)
    distances = sparse.csgraph.dijkstra(reverse_graph, indices=success_node, unweighted=True)
    groups, max_distances = rollouts.each_step(rollouts.groups), np.zeros(rollouts.groups.max(initial=0) + 1)
    np.maximum.at(max_distances, groups, np.nan_to_num(distances[sources], posinf=0))
    returns = gamma ** np.minimum(distances[targets], max_distances[groups] + 1)
    epsilon = validate_float("epsilon", epsilon, 0) / _SOURCE_SUCCESS_REWARD
    step_term = normalize(subtract_penalties(rollouts, returns), sources, epsilon=epsilon)
    return grpo(rollouts, True, over_steps, epsilon) + weight * step_term


def rewardflow(
    rollouts: Rollouts, gamma: float = 0.9, weight: float = 1.0, over_steps: bool = True
) -> np.ndarray:
    """Add a propagated-reward term to the episode's return minus the group's mean (RewardFlow).

    V(s) starts at the first reward seen on entering s, or 0 for a start state, and is raised to
    `gamma` * V(successor) along the group's transitions until it converges. The step term is V(s') - V(s)
    minus its mean over the group's steps from the same state.

    Args:
        rollouts: The batch, with `states` and `next_states`. If it has `truncations`, the last step of a
            truncated episode uses its reward instead of V(s') - V(s).
        gamma: The discount factor per transition, from 0 to 1.
        weight: The weight of the step term.
        over_steps: Whether the statistics of the return count each episode once per step, as in verl-agent.

    Returns:
        One advantage estimate per step.
    """
    gamma = validate_float("gamma", gamma, 0, 1)
    sources, targets, node_count = _build_edges(rollouts, "rewardflow")
    # In step order, each source precedes its target. Only a start state first occurs as a source.
    first_visits = np.unique(np.column_stack([sources, targets]), return_index=True)[1]
    values = np.where(first_visits % 2, rollouts.rewards[first_visits // 2], 0.0)
    tails, heads = np.divmod(np.unique((sources * node_count + targets)[sources != targets]), node_count)
    tolerance = _CONVERGENCE_TOLERANCE * abs(values).max(
        initial=0
    )  # negative cycles converge only in the limit
    while ((candidates := gamma * values[heads]) > values[tails] + tolerance).any():
        np.maximum.at(values, tails, candidates)
    returns = values[targets] - values[sources]
    if rollouts.truncations is not None:
        is_truncated = rollouts.is_last_step & rollouts.each_step(rollouts.truncations)
        returns = np.where(is_truncated, rollouts.rewards, returns)
    return dr_grpo(rollouts, over_steps) + weight * center(subtract_penalties(rollouts, returns), sources)
