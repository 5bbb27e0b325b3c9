"""Methods that need no group: returns-to-go, and temporal differences of estimated values."""

import numpy as np

from fairgrid.credit.methods.normalization import (
    compute_discounted_sums,
    compute_step_returns,
    normalize,
    subtract_penalties,
)
from fairgrid.credit.rollouts import Rollouts
from fairgrid.errors import InputError
from fairgrid.oracle.probabilities import convert_to_floats


def _whiten(values: np.ndarray, epsilon: float) -> np.ndarray:
    return normalize(values, np.zeros(len(values), np.int64), epsilon=epsilon)


def _compute_td_errors(rollouts: Rollouts, values: np.ndarray, gamma: float) -> np.ndarray:
    next_values = np.roll(values, -1)
    next_values[rollouts.offsets[1:][rollouts.lengths > 0] - 1] = 0  # no bootstrap after the last step
    return rollouts.rewards + gamma * next_values - values


def sample_branches(rollouts: Rollouts, count: int, method_name: str) -> np.ndarray:
    """Call `rollouts.branch(count)` and validate the shape of its result."""
    returns = convert_to_floats(rollouts.require("branch", method_name)(count))
    if returns.shape != (expected := (len(rollouts.rewards), count)):
        raise InputError(f"branch({count}) must return an array of shape {expected}, got {returns.shape}")
    return returns


def reinforce(rollouts: Rollouts, gamma: float = 1.0) -> np.ndarray:
    """Give each step its discounted return-to-go, with no baseline (REINFORCE, Williams 1992).

    Args:
        rollouts: The batch.
        gamma: The discount factor.

    Returns:
        One advantage estimate per step.
    """
    return compute_step_returns(rollouts, gamma)


def reinforce_plus_plus(rollouts: Rollouts, gamma: float = 1.0, epsilon: float = 0.0) -> np.ndarray:
    """Standardise the return-to-go over all steps of the batch (REINFORCE++, Hu 2025).

    Args:
        rollouts: The batch.
        gamma: The discount factor.
        epsilon: Added to each standard deviation before dividing by it.

    Returns:
        One advantage estimate per step.
    """
    return _whiten(reinforce(rollouts, gamma), epsilon)


def gae(
    rollouts: Rollouts, gamma: float = 1.0, lam: float = 0.95, whiten: bool = False, epsilon: float = 0.0
) -> np.ndarray:
    """Compute generalised advantage estimates over turns (GAE, Schulman et al. 2016).

    Args:
        rollouts: The batch, with `values`. The value after an episode's last step is 0.
        gamma: The discount factor.
        lam: λ. 0 gives the one-step TD error, and 1 uses the critic only as a baseline.
        whiten: Whether to standardise over all steps of the batch, as verl and VAGEN do.
        epsilon: With `whiten`, added to the standard deviation before dividing by it.

    Returns:
        One advantage estimate per step.
    """
    td_errors = _compute_td_errors(rollouts, rollouts.require("values", "gae"), gamma)
    credit = subtract_penalties(rollouts, compute_discounted_sums(rollouts, td_errors, gamma * lam))
    return _whiten(credit, epsilon) if whiten else credit


def vineppo(rollouts: Rollouts, branches: int = 9, gamma: float = 1.0) -> np.ndarray:
    """Compute one-step TD errors from Monte Carlo values (VinePPO, Kazemnejad et al. 2024).

    Args:
        rollouts: The batch, with `branch`.
        branches: The number of new rollouts per step whose mean return is that step's value.
        gamma: The discount factor.

    Returns:
        One advantage estimate per step.
    """
    values = sample_branches(rollouts, branches, "vineppo").mean(axis=1)
    return subtract_penalties(rollouts, _compute_td_errors(rollouts, values, gamma))
