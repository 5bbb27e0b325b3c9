"""Methods that compare the returns of whole episodes."""

import dataclasses

import numpy as np

from fairgrid.credit.methods.normalization import center, normalize_returns, split_penalties
from fairgrid.credit.methods.value_based import sample_branches
from fairgrid.credit.rollouts import Rollouts, factorize
from fairgrid.validation import validate_int


def grpo(rollouts: Rollouts, std: bool = True, over_steps: bool = False, epsilon: float = 0.0) -> np.ndarray:
    """Give each step its episode's return, standardised in its group (GRPO, Shao et al. 2024).

    Args:
        rollouts: The batch.
        std: Whether to divide by the sample standard deviation.
        over_steps: Whether the statistics of the return count each episode once per step, as in verl-agent.
        epsilon: Added to each standard deviation before dividing by it.

    Returns:
        One advantage estimate per step.
    """
    return normalize_returns(rollouts, rollouts.groups, std, over_steps, epsilon)


def dr_grpo(rollouts: Rollouts, over_steps: bool = False) -> np.ndarray:
    """Give each step its episode's return minus the group's mean (Dr. GRPO, Liu et al. 2025).

    Args:
        rollouts: The batch.
        over_steps: Whether the statistics of the return count each episode once per step, as in verl-agent.

    Returns:
        One advantage estimate per step.
    """
    return grpo(rollouts, False, over_steps)


def rloo(rollouts: Rollouts, over_steps: bool = False) -> np.ndarray:
    """Give each step its episode's return minus the leave-one-out mean (RLOO, Ahmadian et al. 2024).

    Args:
        rollouts: The batch.
        over_steps: Whether the mean is over the group's other steps instead of its other episodes.

    Returns:
        One advantage estimate per step.
    """
    sizes = np.bincount(rollouts.groups, rollouts.lengths if over_steps else None)[rollouts.groups]
    factors = sizes / np.maximum(sizes - 1, 1)
    if over_steps:
        return dr_grpo(rollouts, over_steps) * rollouts.each_step(factors)
    mean_penalties, penalty_deviations = split_penalties(rollouts)
    deviations = center(rollouts.returns - mean_penalties, rollouts.groups)
    return rollouts.each_step(deviations * factors) - penalty_deviations


def tree_grpo(
    rollouts: Rollouts, over_steps: bool = False, epsilon: float = 1e-6, branches: int = 2, seed: int = 0
) -> np.ndarray:
    """Add the return standardised in its tree to the return standardised in its group (Tree-GRPO).

    With `trees`, each episode is one root-to-leaf path. Without it, each episode becomes the trunk of a tree
    whose other leaves come from `branch`, and a step gets the sum over the leaves that pass through it.

    Args:
        rollouts: The batch, with `trees` or `branch`.
        over_steps: Whether the statistics of the return count each episode once per step, as in verl-agent.
        epsilon: Added to each standard deviation before dividing by it.
        branches: Without `trees`, the number of branch points per episode, drawn uniformly with replacement.
        seed: Without `trees`, the seed for drawing the branch points.

    Returns:
        One advantage estimate per step.
    """
    if rollouts.trees is not None:
        trees = factorize(rollouts.groups, rollouts.trees)
        tree_term = normalize_returns(rollouts, trees, True, over_steps, epsilon)
        return tree_term + grpo(rollouts, True, over_steps, epsilon)
    if rollouts.branch is None:
        rollouts.require("trees", "tree-grpo without `branch`")
    branch_returns = sample_branches(rollouts, validate_int("branches", branches, start=1), "tree-grpo")
    trunks = np.flatnonzero(rollouts.lengths)
    rng = np.random.default_rng([seed, len(rollouts.rewards)])
    starts = rollouts.offsets[trunks, None]
    branch_steps = starts + rng.integers(rollouts.lengths[trunks, None], size=(len(trunks), branches))
    cumulative_rewards = np.concatenate([[0], rollouts.rewards.cumsum()])
    prefix_returns = cumulative_rewards[branch_steps] - cumulative_rewards[starts]
    leaf_returns = prefix_returns + branch_returns[branch_steps, np.arange(branches)]

    # A leaf keeps its prefix of the trunk. `branch` gives no steps, so one placeholder step, which is
    # not credited, represents the rest and carries the leaf's return.
    leaf_trunks = trunks.repeat(branches + 1)
    prefix_lengths = np.column_stack([rollouts.lengths[trunks], branch_steps - starts]).ravel()
    has_placeholder = np.arange(len(leaf_trunks)) % (branches + 1) > 0
    offsets = np.concatenate([[0], (prefix_lengths + has_placeholder).cumsum()])
    rewards = np.zeros(offsets[-1])
    rewards[offsets[1:] - 1] = np.column_stack([rollouts.returns[trunks], leaf_returns]).ravel()
    leaves = Rollouts(
        offsets=offsets, rewards=rewards, groups=rollouts.groups[leaf_trunks], trees=leaf_trunks
    )
    is_shared = leaves.times < leaves.each_step(prefix_lengths)
    trunk_steps = leaves.each_step(rollouts.offsets[leaf_trunks]) + leaves.times
    if rollouts.penalties is not None:
        leaves = dataclasses.replace(leaves, penalties=rollouts.penalties[trunk_steps] * is_shared)
    credit = tree_grpo(leaves, over_steps, epsilon)
    return np.bincount(trunk_steps, credit * is_shared, len(rollouts.rewards))
