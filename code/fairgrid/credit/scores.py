"""Per-step agreement of credit with an exact advantage, with cluster-robust 95% intervals."""

import math
from typing import NamedTuple

import numpy as np

from fairgrid.evaluation.stats.intervals import Estimate, estimate_mean
from fairgrid.oracle.kernels import ROUNDING_TOLERANCE
from fairgrid.oracle.trajectories import Labels
from fairgrid.worlds.compiled import compile_kernel


class StepScores(NamedTuple):
    """A score is None where the data leave it undefined."""

    sign_agreement: Estimate | None
    rank_correlation: Estimate | None
    bias: Estimate
    zero_credit: float  # the fraction of steps whose credit is 0


@compile_kernel
def _fill_dense_ranks(
    sorted_values: np.ndarray, order: np.ndarray, tolerance: float, out: np.ndarray
) -> None:
    rank = 0
    for index in range(len(order)):
        rank += sorted_values[index] - sorted_values[max(index - 1, 0)] > tolerance
        out[order[index]] = rank


class RankedValues:
    """Values with signs and ranks. A difference within rounding error of the largest value is a tie."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, minimum, maximum = values, values.min(), values.max()
        tolerance = ROUNDING_TOLERANCE * max(-minimum, maximum)
        self.signs = (values > tolerance).view(np.int8) - (values < -tolerance).view(np.int8)
        if ((values == minimum) | (values == maximum)).all():  # most controls are binary, and need no sort
            self.dense_ranks = (values > minimum + tolerance).astype(np.int64)
        else:
            self.dense_ranks, order = np.empty(len(values), np.int64), values.argsort()
            _fill_dense_ranks(values.take(order), order, tolerance, self.dense_ranks)
        self.ranks = 0.5 - self.compute_upper_tail(None)  # mean ranks, centred and scaled to a range of 1
        self.variance = np.einsum("i,i", self.ranks, self.ranks) / len(values)
        # Each entry's influence on that variance, as a fraction of it.
        self.influence = (self.ranks**2 / 2 + self.compute_upper_tail(self.ranks)) / (self.variance or 1)

    def compute_upper_tail(self, weights: np.ndarray | None) -> np.ndarray:
        """Return, per entry, the weights of larger entries plus half those of ties, divided by the count."""
        totals = np.bincount(self.dense_ranks, weights)
        return ((totals.sum() - totals.cumsum() + totals / 2) / len(self.values)).take(self.dense_ranks)


class StepScorer:
    """Scores any credit against the advantages in `labels`, given each step's cluster index."""

    def __init__(self, labels: Labels, clusters: np.ndarray) -> None:
        self._target = RankedValues(labels.advantage)
        is_negligible = (self._target.signs == 0) & (labels.advantage != 0)
        self.is_signed = labels.decisive & ~is_negligible
        self._run_starts = np.diff(clusters, prepend=-1).nonzero()[0]  # an episode's steps share a cluster
        self._run_clusters = clusters[self._run_starts]
        self._sizes, self._signed_sizes = map(self._sum_by_cluster, (np.ones(len(clusters)), self.is_signed))

    @property
    def constant_agreement(self) -> float | None:
        """The highest sign agreement that a constant credit can reach."""
        if not self.is_signed.any():
            return None
        negative_fraction = float((self._target.signs[self.is_signed] < 0).mean())
        return max(negative_fraction, 1 - negative_fraction)

    def score(self, credit: RankedValues) -> StepScores:
        """Compare `credit` with the advantages."""
        signs = self._target.signs
        # Where the advantage is 0, any credit that is not negative agrees.
        agrees = ((credit.signs == signs) | ((signs == 0) & (credit.signs > 0))) & self.is_signed
        return StepScores(
            self._estimate_mean(agrees, self._signed_sizes, (0, 1)) if self.is_signed.any() else None,
            self._estimate_spearman(credit, self._target),
            self._estimate_mean(credit.values - self._target.values, self._sizes),
            float((credit.signs == 0).mean()),
        )

    def _sum_by_cluster(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._run_clusters, np.add.reduceat(values, self._run_starts, dtype=np.float64))

    def _estimate_mean(
        self, values: np.ndarray, sizes: np.ndarray, bounds: tuple[int, int] | None = None
    ) -> Estimate:
        (clusters,) = sizes.nonzero()
        means = self._sum_by_cluster(values)[clusters] / sizes[clusters]
        return estimate_mean(means, clusters, bounds, sizes[clusters])

    def _estimate_spearman(self, first: RankedValues, second: RankedValues) -> Estimate | None:
        """Derive the interval from each step's influence function, including its effect on other ranks."""
        if not (first.dense_ranks.any() and second.dense_ranks.any()):
            return None
        influence, scale = first.ranks * second.ranks, math.sqrt(first.variance * second.variance)
        rho = min(max(float(influence.mean() / scale), -1.0), 1.0)
        influence += first.compute_upper_tail(second.ranks)
        influence += second.compute_upper_tail(first.ranks)
        influence = influence / scale - rho * (first.influence + second.influence)
        mean, _, high = self._estimate_mean(influence, self._sizes)
        if high is None:
            return Estimate(rho, None, None)
        if 1 - abs(rho) < ROUNDING_TOLERANCE:
            return Estimate(rho, rho, rho)
        margin = (high - mean) / (1 - rho**2)  # on Fisher's z scale, which keeps the bounds within ±1
        return Estimate(rho, math.tanh(math.atanh(rho) - margin), math.tanh(math.atanh(rho) + margin))
