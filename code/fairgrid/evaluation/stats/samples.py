"""Per-task values of one metric in one run, in a form that can be pooled and compared across runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairgrid.evaluation.stats.intervals import UNLIMITED, Estimate, Range, estimate_mean


@dataclass(frozen=True)
class MetricSample:
    """Arrays with one entry per task. `bounds` and `limits` are as in `estimate_mean`."""

    tasks: np.ndarray  # integer ids that are equal in every run of one suite
    clusters: np.ndarray  # likewise
    values: np.ndarray  # the mean of each task
    weights: np.ndarray  # the number of episodes, turns or successes in each mean
    bounds: Range | None = None
    limits: Range = UNLIMITED

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    @property
    def support(self) -> Range:
        return self.bounds or self.limits

    def estimate(self) -> Estimate:
        """Return the weighted mean with its 95% confidence interval."""
        return estimate_mean(self.values, self.clusters, self.bounds, self.weights, self.limits)

    def select(self, indexes: np.ndarray) -> "MetricSample":
        """Return the tasks at `indexes`, which may be a boolean mask."""
        names = ("tasks", "clusters", "values", "weights")
        return replace(self, **{name: getattr(self, name)[indexes] for name in names})


def average_samples(samples: Sequence[MetricSample]) -> MetricSample:
    """Merge `samples` with an equal total weight for each, whatever its number of episodes."""
    all_tasks = np.concatenate([sample.tasks for sample in samples])
    tasks, first_indexes, inverse = np.unique(all_tasks, return_index=True, return_inverse=True)
    scaled = np.concatenate([sample.weights / sample.weights.sum() for sample in samples])
    scaled *= np.mean([sample.weights.sum() for sample in samples])  # preserves the total weight
    weights = np.bincount(inverse, scaled)
    values = np.bincount(inverse, scaled * np.concatenate([sample.values for sample in samples])) / weights
    clusters = np.concatenate([sample.clusters for sample in samples])[first_indexes]
    support, is_bounded = merge_supports(samples), all(sample.bounds for sample in samples)
    return MetricSample(tasks, clusters, values, weights, support if is_bounded else None, support)


def merge_supports(samples: Sequence[MetricSample]) -> Range:
    """Return the smallest range that contains the support of every sample."""
    return min(sample.support[0] for sample in samples), max(sample.support[1] for sample in samples)
