"""95% confidence intervals for the mean of clustered values, such as the rollouts of one split group."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

TAIL_PROBABILITY = 0.025
Range = tuple[float, float]
UNLIMITED: Range = (-math.inf, math.inf)


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval. `low` and `high` are None if the data cannot bound it."""

    mean: float
    low: float | None
    high: float | None

    def clip(self, limits: Range) -> "Estimate":
        """Return this estimate with its interval clipped to `limits`, but still containing `mean`."""
        mean, low, high = self
        if low is None or high is None:
            return self
        return Estimate(mean, min(mean, max(low, limits[0])), max(mean, min(high, limits[1])))


def estimate_mean(
    values: Any, clusters: Any, bounds: Range | None = None, weights: Any = None, limits: Range = UNLIMITED
) -> Estimate:
    """Estimate a weighted mean with a cluster-robust confidence interval.

    Args:
        values: One or more numbers.
        clusters: A label for each value. Values with equal labels may be correlated.
        bounds: The range of the values; pass it whenever there is one. The interval then keeps its width at
            0%, at 100% and with few clusters, and it is the Clopper-Pearson interval for independent binary
            values. Without `bounds` it is a Student's t interval on the cluster jackknife.
        weights: The weight of each value; equal by default.
        limits: Only clips the t interval. Use it for a range that is half-open, or far wider than the data.

    Returns:
        The mean and its 95% interval. Without `bounds`, there is no interval if all cluster means are equal.
    """
    values = np.asarray(values, float)
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
    labels = np.unique(clusters, return_inverse=True)[1]
    sizes, totals = np.bincount(labels, weights), np.bincount(labels, weights * values)
    sizes, means = sizes[sizes > 0], totals[sizes > 0] / sizes[sizes > 0]
    mean = float(np.average(values, weights=weights))
    if bounds is None:
        return Estimate(mean, *_compute_t_interval(means, sizes, mean)).clip(limits)
    low, high = bounds
    if low == high:
        return Estimate(mean, low, high)
    scaled = np.clip((means - low) / (high - low), 0, 1)
    upper, lower = _compute_upper_bound(scaled, sizes), 1 - _compute_upper_bound(1 - scaled, sizes)
    return Estimate(mean, low + lower * (high - low), low + upper * (high - low)).clip(bounds)


def _compute_upper_bound(means: np.ndarray, sizes: np.ndarray) -> float:
    """Return Gaffke's bound for values in [0, 1], from the Beta distribution with the same two moments."""
    # It is a quantile of the Bayesian bootstrap with one extra cluster at 1, for what the sample missed.
    means, sizes = np.append(means, 1), np.append(sizes, sizes @ sizes / sizes.sum())
    mean = means @ sizes / sizes.sum()
    variance = np.square(sizes * (means - mean)).sum() / (sizes.sum() ** 2 + sizes @ sizes)
    if variance < 1e-24:
        return 1.0
    concentration = mean * (1 - mean) / variance - 1
    return float(special.betaincinv(mean * concentration, (1 - mean) * concentration, 1 - TAIL_PROBABILITY))


def _compute_t_interval(
    means: np.ndarray, sizes: np.ndarray, mean: float
) -> tuple[float | None, float | None]:
    if np.ptp(means) <= 1e-12 * np.abs(means).max():
        return None, None
    count, total = len(sizes), sizes.sum()
    shifts = sizes * (mean - means) / (total - sizes)  # the change of the mean when each cluster is left out
    standard_error = math.sqrt((count - 1) / count * (shifts @ shifts))
    effective_count = total**2 / (sizes @ sizes)  # Kish's effective sample size
    margin = float(special.stdtrit(max(effective_count - 1, 1), 1 - TAIL_PROBABILITY)) * standard_error
    return mean - margin, mean + margin
