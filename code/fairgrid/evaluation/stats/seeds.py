"""Means and differences over training seeds. Each argument has one `MetricSample` per seed.

A method's score varies with both the tasks and the seeds. Each source gets its own interval, and their
margins add in quadrature (Zou and Donner's MOVER). Both include the noise of single episodes, so the result
is conservative. With one seed, only the interval over tasks remains.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from fairgrid.evaluation.stats.intervals import TAIL_PROBABILITY, Estimate, Range, estimate_mean
from fairgrid.evaluation.stats.samples import MetricSample, average_samples, merge_supports

SeedSamples = Sequence[MetricSample]
_Margins = tuple[float, float]  # the distances from a mean to the lower and upper ends of its interval
_ROUNDING_TOLERANCE = 1e-12
_MIN_CLUSTER_COUNT = 10
_MIN_EFFECTIVE_FRACTION = 1 / 3  # normal differences have 0.64, and exponential ones 0.5
_BOUND_FACTOR = 2  # times the largest observed magnitude


def pool_seeds(seeds: SeedSamples) -> Estimate:
    """Estimate the mean of the per-seed means."""
    if len(seeds) == 1:
        return seeds[0].estimate()
    pooled, (lower, upper) = average_samples(seeds), _compute_t_margins(_get_means(seeds))
    if pooled.bounds:
        logit_lower, logit_upper = _compute_logit_margins(seeds, pooled.bounds)
        lower, upper = max(lower, logit_lower), max(upper, logit_upper)
    return _combine_margins(pooled.mean, [_get_margins(pooled.estimate()), (lower, upper)], pooled.support)


def restrict_to_shared_tasks(*methods: SeedSamples) -> list[list[MetricSample]]:
    """Restrict each sample to the tasks that all samples have, and give those tasks equal weights."""
    all_tasks = [sample.tasks for seeds in methods for sample in seeds]
    tasks, counts = np.unique(np.concatenate(all_tasks), return_counts=True)
    shared = tasks[counts == len(all_tasks)]

    def restrict_sample(sample: MetricSample) -> MetricSample:
        indexes = np.intersect1d(sample.tasks, shared, return_indices=True)[1]
        return replace(sample.select(indexes), weights=np.ones(len(shared)))

    return [list(map(restrict_sample, seeds)) for seeds in methods]


def estimate_paired_difference(
    first: SeedSamples, second: SeedSamples, *, continuous: bool = False, same_policy: bool = False
) -> Estimate:
    """Estimate `first` minus `second` for methods with independent seeds, after `restrict_to_shared_tasks`.

    Args:
        first: One sample per seed.
        second: One sample per seed of the baseline.
        continuous: The values are exact expectations that vary smoothly across tasks, so the observed
            differences may bound those of unsampled tasks.
        same_policy: The values are exact expectations of one policy, so differences of 0 hold on every task.

    Returns:
        The mean difference with its 95% interval.
    """
    pooled, baseline = average_samples(first), average_samples(second)
    support = _get_difference_support(pooled, baseline)
    bounds = support if pooled.bounds and baseline.bounds else None
    differences = pooled.values - baseline.values
    if same_policy and np.abs(differences).max() < _ROUNDING_TOLERANCE:
        return Estimate(0.0, 0.0, 0.0)
    if continuous and bounds:
        bound = _estimate_difference_bound(differences, pooled.clusters)
        bounds = max(bounds[0], -bound), min(bounds[1], bound)
    over_tasks = estimate_mean(differences, pooled.clusters, bounds)
    seed_margins = _compute_t_margins(_get_means(first), _get_means(second))
    return _combine_margins(over_tasks.mean, [_get_margins(over_tasks), seed_margins], support)


def _estimate_difference_bound(differences: np.ndarray, clusters: np.ndarray) -> float:
    """Extrapolate the largest magnitude of a paired difference, or return infinity if the sample cannot."""
    # A sample with few clusters, or whose differences are concentrated in a few tasks, says nothing about
    # the tail. Concentration is measured by Kish's effective sample size of the magnitudes.
    magnitudes = np.abs(differences)
    if len(np.unique(clusters)) < _MIN_CLUSTER_COUNT or magnitudes.max() < _ROUNDING_TOLERANCE:
        return math.inf
    is_concentrated = magnitudes.mean() ** 2 / np.square(magnitudes).mean() < _MIN_EFFECTIVE_FRACTION
    return math.inf if is_concentrated else _BOUND_FACTOR * float(magnitudes.max())


def estimate_gap(first: SeedSamples, second: SeedSamples, same_seeds: bool) -> Estimate:
    """Estimate `first` minus `second` on disjoint tasks. `same_seeds` pairs their samples by position."""
    pooled, baseline = average_samples(first), average_samples(second)
    means = [_get_means(first), _get_means(second)]
    seed_margins = _compute_t_margins(means[0] - means[1]) if same_seeds else _compute_t_margins(*means)
    baseline_margins, gap = _get_margins(baseline.estimate()), pooled.mean - baseline.mean
    margins = [_get_margins(pooled.estimate()), baseline_margins and baseline_margins[::-1], seed_margins]
    if pooled.bounds is None and None in margins:  # one side's variance is unknown, so the gap's is too
        return Estimate(gap, None, None)
    return _combine_margins(gap, margins, _get_difference_support(pooled, baseline))


def _get_means(seeds: SeedSamples) -> np.ndarray:
    return np.array([sample.mean for sample in seeds])


def _get_difference_support(first: MetricSample, second: MetricSample) -> Range:
    low, high = merge_supports([first, second])
    return low - high, high - low


def _get_margins(estimate: Estimate) -> _Margins | None:
    mean, low, high = estimate
    return None if low is None or high is None else (mean - low, high - mean)


def _compute_t_margins(*methods: np.ndarray) -> _Margins:
    """Return Student's margins for one array of per-seed means, or Welch's for the difference of two."""
    terms = [(means.var(ddof=1) / len(means), len(means) - 1.0) for means in methods if len(means) > 1]
    total_variance = sum(variance for variance, _ in terms)
    if total_variance < 1e-24:
        return 0.0, 0.0
    # Two seeds often agree by coincidence, which Welch's approximation would trust. Each term then keeps
    # its own degrees of freedom.
    if all(dof > 1 for _, dof in terms):
        welch_dof = total_variance**2 / sum(variance**2 / dof for variance, dof in terms)
        terms = [(variance, welch_dof) for variance, _ in terms]
    margin = math.sqrt(
        sum(variance * special.stdtrit(dof, 1 - TAIL_PROBABILITY) ** 2 for variance, dof in terms)
    )
    return margin, margin


def _compute_logit_margins(seeds: SeedSamples, bounds: Range) -> _Margins:
    """Return margins computed in log-odds, because per-seed means near a bound are skewed away from it."""
    low, high = bounds
    if low == high:
        return 0.0, 0.0
    counts = np.array([len(sample.tasks) for sample in seeds])
    scaled = np.clip((_get_means(seeds) - low) / (high - low), 0, 1)
    logits = special.logit((scaled * counts + 0.5) / (counts + 1))  # the pseudocount keeps 0 and 1 finite
    margin, _ = _compute_t_margins(logits)
    lower, mean, upper = special.expit(logits + np.array([[-margin], [0], [margin]])).mean(1) * (high - low)
    return float(mean - lower), float(upper - mean)


def _combine_margins(mean: float, margins: Sequence[_Margins | None], support: Range) -> Estimate:
    known_margins = np.array([pair for pair in margins if pair])
    if None in margins and not known_margins.any():
        return Estimate(mean, None, None)
    lower, upper = np.sqrt(np.square(known_margins).sum(0)).tolist()
    return Estimate(mean, mean - lower, mean + upper).clip(support)
