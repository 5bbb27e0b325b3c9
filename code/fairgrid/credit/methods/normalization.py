"""Discounted sums and group normalisation, shared by the credit methods."""

import numpy as np

from fairgrid.credit.rollouts import Rollouts
from fairgrid.errors import InputError
from fairgrid.oracle.kernels import ROUNDING_TOLERANCE
from fairgrid.validation import validate_float
from fairgrid.worlds.compiled import compile_kernel


@compile_kernel
def _accumulate_backward(offsets: np.ndarray, discount: float, sums: np.ndarray) -> None:
    for episode in range(len(offsets) - 1):
        total = 0.0
        for step in range(offsets[episode + 1] - 1, offsets[episode] - 1, -1):
            sums[step] = total = sums[step] + discount * total


def compute_discounted_sums(rollouts: Rollouts, terms: np.ndarray, discount: float) -> np.ndarray:
    """Return, for each step, the discounted sum of `terms` from it to the end of its episode."""
    offsets = np.array(rollouts.offsets, np.int64)
    if offsets[0] != 0 or offsets[-1] != len(terms) or (rollouts.lengths < 0).any():
        raise InputError(f"offsets must ascend from 0 to the {len(terms):,} rewards, got {offsets!r:.80}")
    sums = np.array(terms, np.float64)
    _accumulate_backward(offsets, float(discount), sums)
    return sums


def subtract_penalties(rollouts: Rollouts, step_returns: np.ndarray) -> np.ndarray:
    """Return `step_returns` minus `rollouts.penalties`, if there are any."""
    return step_returns if rollouts.penalties is None else step_returns - rollouts.penalties


def compute_step_returns(rollouts: Rollouts, gamma: float) -> np.ndarray:
    """Return each step's discounted return-to-go minus its own penalty."""
    return subtract_penalties(rollouts, compute_discounted_sums(rollouts, rollouts.rewards, gamma))


def center(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Subtract from each value the mean of the values with the same index in `groups`."""
    sizes = np.bincount(groups).clip(min=1)
    references = np.zeros(len(sizes))
    references[groups] = values
    shifted = values - references[groups]  # equal values cancel exactly, so no rounding error is amplified
    deviations = shifted - (np.bincount(groups, shifted) / sizes)[groups]
    deviations[abs(deviations) <= ROUNDING_TOLERANCE * abs(values)] = 0
    return deviations


def _compute_std(squares: np.ndarray, groups: np.ndarray, ddof: int = 1) -> np.ndarray:
    """Return each entry's group standard deviation, from the squared deviations."""
    return np.sqrt(np.bincount(groups, squares) / (np.bincount(groups) - ddof).clip(min=1))[groups]


def _divide_by_std(deviations: np.ndarray, stds: np.ndarray, epsilon: float) -> np.ndarray:
    divisors = stds + validate_float("epsilon", epsilon, 0)
    return np.divide(deviations, divisors, out=np.zeros(len(deviations)), where=divisors > 0)


def normalize(
    values: np.ndarray, groups: np.ndarray, std: bool = True, epsilon: float = 0.0, ddof: int = 1
) -> np.ndarray:
    """Center `values` in their `groups` and, with `std`, divide by the standard deviation + `epsilon`."""
    deviations = center(values, groups)
    return (
        _divide_by_std(deviations, _compute_std(deviations**2, groups, ddof), epsilon) if std else deviations
    )


def split_penalties(rollouts: Rollouts) -> tuple[np.ndarray, np.ndarray]:
    """Return each episode's mean penalty, and each step's deviation from that mean."""
    if rollouts.penalties is None:
        return np.zeros(len(rollouts)), np.zeros(len(rollouts.rewards))
    episodes = rollouts.each_step(np.arange(len(rollouts)))
    means = np.bincount(episodes, rollouts.penalties, len(rollouts)) / rollouts.lengths.clip(min=1)
    return means, center(rollouts.penalties, episodes)


def normalize_returns(
    rollouts: Rollouts, groups: np.ndarray, std: bool, over_steps: bool, epsilon: float = 0.0
) -> np.ndarray:
    """Normalise each step's penalised copy of its episode's return in the per-episode `groups`."""
    if over_steps:
        copies = subtract_penalties(rollouts, rollouts.each_step(rollouts.returns))
        return normalize(copies, rollouts.each_step(groups), std, epsilon)
    # Each episode has weight 1, divided equally among its copies. The variance includes the differences
    # between those copies, so a penalty stays bounded in a group whose returns are all equal.
    mean_penalties, penalty_deviations = split_penalties(rollouts)
    episode_deviations = center(rollouts.returns - mean_penalties, groups)
    deviations = rollouts.each_step(episode_deviations) - penalty_deviations
    if not std:
        return deviations
    squares = episode_deviations**2
    if rollouts.penalties is not None:
        episodes = rollouts.each_step(np.arange(len(rollouts)))
        squares += np.bincount(episodes, penalty_deviations**2, len(rollouts)) / rollouts.lengths.clip(min=1)
    return _divide_by_std(deviations, rollouts.each_step(_compute_std(squares, groups)), epsilon)
