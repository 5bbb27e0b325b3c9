"""Estimates a method's aim (cosine with the exact policy gradient) and noise (gradient noise scale).

The policy is parameterised by one logit per state and action, so a step changes its state's logits by
credit * score, where the score is the one-hot action minus the probabilities. Three inner products of
expected updates are needed: method with method, method with exact, and exact with exact. The square of one
group's update would include its variance, so each is estimated from pairs of different groups, which are
independent. Groups of different tasks count too, wherever they pass through the same state.

Within a pair, the baseline is the mean credit that all the *other* groups gave in that state. That adds no
bias, and makes the estimate invariant to adding a function of the state to the credit.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from fairgrid.credit.on_policy import OnPolicyBatch
from fairgrid.evaluation.stats.intervals import Estimate
from fairgrid.worlds.compiled import compile_kernel

_MIN_GROUP_COUNT = 8  # for an interval
_MIN_GROUPS_PER_STATE = 3  # a pair, and one more for the baseline
_MIN_COVERAGE = 0.5
_RESIDUAL_TOLERANCE = (
    1e-9  # rounding error left by credit that depends only on the state, relative to its max
)
_TAIL_PROBABILITY = 0.025


class AimEstimate(NamedTuple):
    """The estimates of aim and noise. If they are None, one of the last two fields gives the reason."""

    aim: Estimate | None = None
    noise: Estimate | None = None
    too_few: str | None = None
    undefined: str | None = None  # a cause that more episodes would not remove


class _Cells(NamedTuple):
    """A cell is the steps of one group in one state. Steps are sorted by cell, and cells by state."""

    state_offsets: np.ndarray  # into the cells
    step_offsets: np.ndarray  # into the steps
    groups: np.ndarray
    scores: np.ndarray  # [steps, replies]: the one-hot action minus the probabilities


class _CellUpdates(NamedTuple):
    """Paired with cell j, cell i's update is `vectors[i]` + `shifts[j]` * (cell i's sum of scores)."""

    vectors: np.ndarray  # [cells, replies]
    shifts: np.ndarray


@compile_kernel
def _sum_cells(cells: _Cells, credit: np.ndarray, sums: np.ndarray, means: np.ndarray) -> None:
    for cell in range(len(sums)):
        start, stop, total = cells.step_offsets[cell], cells.step_offsets[cell + 1], 0.0
        for step in range(np.uint64(start), np.uint64(stop)):
            total += credit[step]
            for reply in range(np.uint64(sums.shape[1])):
                sums[cell, reply] += credit[step] * cells.scores[step, reply]
        means[cell] = total / (stop - start)


@compile_kernel
def _subtract_baselines(cells: _Cells, score_sums: np.ndarray, updates: _CellUpdates) -> None:
    """Convert the sums and means in place. The baseline of cells i and j is -(shifts[i] + shifts[j])."""
    vectors, shifts = updates
    for state in range(len(cells.state_offsets) - 1):
        start, stop = np.uint64(cells.state_offsets[state]), np.uint64(cells.state_offsets[state + 1])
        count, mean = float(stop - start), 0.0
        if count >= _MIN_GROUPS_PER_STATE:
            for cell in range(start, stop):
                mean += shifts[cell] / count
            for cell in range(start, stop):
                shifts[cell] = (shifts[cell] - mean) / (count - 2)
                for reply in range(np.uint64(vectors.shape[1])):
                    vectors[cell, reply] += (shifts[cell] - mean) * score_sums[cell, reply]


@compile_kernel
def _add_pair_products(
    cells: _Cells,
    score_sums: np.ndarray,
    left: _CellUpdates,
    right: _CellUpdates,
    totals: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out[i]` the products of group i's `left` update with the `right` updates of all groups j != i.

    In one state a product is (left.vectors[i] + left.shifts[j] * score_sums[i]) .
    (right.vectors[j] + right.shifts[i] * score_sums[j]), whose four terms are first summed over j.
    """
    reply_count = np.uint64(score_sums.shape[1])
    for state in range(len(cells.state_offsets) - 1):
        start, stop = np.uint64(cells.state_offsets[state]), np.uint64(cells.state_offsets[state + 1])
        if stop - start < _MIN_GROUPS_PER_STATE:
            continue
        for reply in range(reply_count):
            totals[reply, 0] = totals[reply, 1] = totals[reply, 2] = totals[reply, 3] = 0
        for cell in range(start, stop):
            for reply in range(reply_count):
                update, score = right.vectors[cell, reply], score_sums[cell, reply]
                totals[reply, 0] += update
                totals[reply, 1] += score
                totals[reply, 2] += left.shifts[cell] * update
                totals[reply, 3] += left.shifts[cell] * score
        for cell in range(start, stop):
            product, left_shift, right_shift = 0.0, left.shifts[cell], right.shifts[cell]
            for reply in range(reply_count):
                score = score_sums[cell, reply]
                diagonal = right.vectors[cell, reply] + right_shift * score
                off_diagonal = totals[reply, 0] + right_shift * totals[reply, 1] - diagonal
                shifted = totals[reply, 2] + right_shift * totals[reply, 3] - left_shift * diagonal
                product += left.vectors[cell, reply] * off_diagonal + score * shifted
            out[cells.groups[cell]] += product


@functools.cache
def _get_antithetic_normals() -> np.ndarray:
    samples = np.random.default_rng(0).normal(size=(2000, 3))
    return np.concatenate([samples, -samples])


def _sample_sums(sums: np.ndarray, covariance: np.ndarray, indexes: list[int]) -> np.ndarray:
    """Return three of the `sums`, each followed by fixed normal samples. The first two stay positive."""
    sums, covariance = sums[indexes], covariance[np.ix_(indexes, indexes)]
    errors = np.sqrt(covariance.diagonal()).clip(min=1e-100)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(errors, errors))
    root = eigenvectors * np.sqrt(np.where(eigenvalues > 1e-12, eigenvalues, 0)) @ eigenvectors.T
    samples = np.vstack([sums, sums + _get_antithetic_normals() @ root * errors])
    samples[:, :2] = samples[:, :2].clip(min=1e-12 * sums[:2])
    return samples.T


def _round_up(number: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(math.floor(math.log10(number)) - 1, 0)
    return math.ceil(number / unit) * unit


class AimEstimator:
    """Estimates aim and noise for any credit of the episodes in `batch`, given each episode's group index."""

    def __init__(self, batch: OnPolicyBatch, groups: np.ndarray) -> None:
        assert batch.gradient
        self._episode_count, self._group_count = len(groups), int(groups.max()) + 1
        self._squared_norm = batch.gradient.total
        keys = batch.states * self._group_count + groups.repeat(np.diff(batch.episodes.offsets))
        self._order = order = keys.argsort()
        step_offsets = np.diff(keys[order], prepend=-1, append=-1).nonzero()[0]
        cell_states, cell_groups = np.divmod(keys[order[step_offsets[:-1]]], self._group_count)
        scores = -batch.probabilities.take(order, axis=0)
        scores[np.arange(len(order)), batch.episodes.actions[order]] += 1
        state_offsets = np.diff(cell_states, prepend=-1, append=-1).nonzero()[0]
        self._cells = _Cells(state_offsets, step_offsets, cell_groups, scores)
        self._state_step_offsets = step_offsets[state_offsets]
        self._score_sums = self._sum_by_cell(np.ones(len(order))).vectors

        covered = batch.gradient.by_state[np.diff(state_offsets) >= _MIN_GROUPS_PER_STATE].sum()
        self.coverage = min(float(covered / self._squared_norm), 1.0) if self._squared_norm else None
        self._failure = self._check_sample(len(np.unique(batch.episodes.tasks)))
        if self._failure:
            return
        # An orthonormal basis of the ways in which a baseline may differ between visits to one state.
        self._baseline_basis: list[np.ndarray] = []
        for covariate in batch.labels.step_count, batch.labels.value:
            residual = self._compute_residual(covariate[order] / (abs(covariate).max() or 1))
            if abs(residual).max() > _RESIDUAL_TOLERANCE:
                self._baseline_basis.append(residual / math.sqrt(np.einsum("i,i", residual, residual)))
        scale = abs(batch.labels.advantage).max() or 1
        self._exact = self._compute_updates(self._compute_residual(batch.labels.advantage[order] / scale))
        self._squared_norm /= scale**2
        self._exact_products = self._sum_pair_products(self._exact, self._exact)

    def _check_sample(self, task_count: int) -> AimEstimate | None:
        """Return the reason why no credit can be scored on these episodes, if there is one."""
        if self.coverage is None:
            return AimEstimate(
                undefined="the exact gradient is 0: nothing that the policy may do changes its return"
            )
        if self._group_count < _MIN_GROUP_COUNT:
            cause = f"an interval needs {_MIN_GROUP_COUNT} groups, and there are {self._group_count}"
        elif self.coverage < _MIN_COVERAGE:
            cause = (
                f"only {self.coverage:.0%} of the gradient lies in states "
                f"that {_MIN_GROUPS_PER_STATE} groups visit"
            )
        else:
            return None
        group_count = max(2 * _MIN_GROUP_COUNT, 4 * task_count, 2 * self._group_count)
        episode_count = _round_up(group_count * (self._episode_count / self._group_count))
        return AimEstimate(
            too_few=f"too few episodes: {cause}. Give at least {group_count:,} groups of these tasks "
            f"({episode_count:,} episodes), or smaller groups with `fairgrid credit --group-size`"
        )

    def _compute_residual(self, credit: np.ndarray) -> np.ndarray:
        """Subtract each state's mean, and the projection on `_baseline_basis`."""
        sizes = np.diff(self._state_step_offsets)
        credit = credit - (np.add.reduceat(credit, self._state_step_offsets[:-1]) / sizes).repeat(sizes)
        for basis_vector in self._baseline_basis:
            credit -= np.einsum("i,i", credit, basis_vector) * basis_vector
        return credit

    def _sum_by_cell(self, credit: np.ndarray) -> _CellUpdates:
        cell_count = len(self._cells.groups)
        updates = _CellUpdates(np.zeros((cell_count, self._cells.scores.shape[1])), np.empty(cell_count))
        _sum_cells(self._cells, credit, *updates)
        return updates

    def _compute_updates(self, credit: np.ndarray) -> _CellUpdates:
        _subtract_baselines(self._cells, self._score_sums, updates := self._sum_by_cell(credit))
        return updates

    def _sum_pair_products(self, left: _CellUpdates, right: _CellUpdates) -> np.ndarray:
        out, totals = np.zeros(self._group_count), np.empty((self._score_sums.shape[1], 4))
        _add_pair_products(self._cells, self._score_sums, left, right, totals, out)
        return out

    def score(self, credit: np.ndarray) -> AimEstimate:
        """Estimate the aim and noise of `credit`, which has one number per step."""
        if self._failure:
            return self._failure
        credit = credit[self._order] / (abs(credit).max() or 1)
        residual = self._compute_residual(credit)
        if abs(residual).max() <= _RESIDUAL_TOLERANCE:
            return AimEstimate(
                undefined="no expected update: in each state, its credit does not depend on the action"
            )
        updates, raw_updates = self._compute_updates(residual), self._sum_by_cell(credit).vectors
        cross = self._sum_pair_products(updates, self._exact) + self._sum_pair_products(self._exact, updates)
        squares = np.bincount(self._cells.groups, np.einsum("ij,ij->i", raw_updates, raw_updates), len(cross))
        by_group = [self._sum_pair_products(updates, updates), cross / 2, self._exact_products, squares]
        return self._estimate_intervals(np.stack(by_group))

    def _estimate_intervals(self, by_group: np.ndarray) -> AimEstimate:
        """Use a normal approximation for the four sums, with their jackknife covariance."""
        count, sums, quantile = self._group_count, by_group.sum(axis=1), 1 - _TAIL_PROBABILITY
        influence = (by_group - sums[:, None] / count) * np.array([[2], [2], [2], [1]])  # 2 groups in a pair
        t_correction = special.stdtrit(count - 1, quantile) / special.ndtri(quantile)
        covariance = influence @ influence.T * count / (count - 1) * t_correction**2
        margins = special.ndtri(quantile) * np.sqrt(covariance.diagonal())
        if sums[0] <= margins[0] or sums[2] <= margins[2]:
            return AimEstimate(too_few=self._suggest_episode_count(sums, margins))
        method, exact, cross = _sample_sums(sums, covariance, [0, 2, 1])
        aim = _adjust_cosine_interval(_summarize_samples(cross / np.sqrt(method * exact)))
        method, exact, squares = _sample_sums(sums, covariance, [0, 2, 3])
        signal = self._squared_norm * method / exact  # the exact norm is known, so only a ratio is estimated
        return AimEstimate(
            aim, _summarize_samples((self._episode_count * (squares / signal - 1 / count)).clip(min=0))
        )

    def _suggest_episode_count(self, sums: np.ndarray, margins: np.ndarray) -> str:
        (method, cross, exact, _), count = sums, self._episode_count
        prefix = "too few episodes to tell its expected update from 0"
        if exact <= 0 or cross**2 <= margins[1] ** 2:
            return f"{prefix}, which it may be. Try {_round_up(8 * count):,} episodes of these tasks"
        method = max(method, cross**2 / exact)  # no update is shorter than its projection on the gradient
        factor = max(2 * margins[0] / method, (2 * margins[2] / exact) ** 2, 2)
        return f"{prefix}. About {_round_up(factor * count):,} episodes of these tasks should be enough"


def _adjust_cosine_interval(estimate: Estimate) -> Estimate:
    """Clip to ±1, and lower the lower bound to allow for the larger error of a smaller cosine."""
    # 1 - cosine is a square, so its variance grows with it: a sample with a small gap also understates the
    # error. As in Wilson's interval, the variance is evaluated at the bound, not at the estimate.
    mean, low, high = estimate
    assert low is not None and high is not None
    gap, margin = max(1 - mean, 0), mean - low
    slope = margin**2 / max(gap, margin / 2) if margin else 0
    low = 1 - gap - slope / 2 - math.sqrt(slope * gap + slope**2 / 4)
    return Estimate(*(min(max(value, -1.0), 1.0) for value in (mean, low, high)))


def _summarize_samples(samples: np.ndarray) -> Estimate:
    """Return the point estimate `samples[0]` with the percentile interval of the other samples."""
    low, high = np.quantile(samples[1:], [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
    return Estimate(float(samples[0]), float(min(low, samples[0])), float(max(high, samples[0])))
