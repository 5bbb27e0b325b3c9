import numpy as np
import pytest
from scipy import stats

from fairgrid.evaluation.stats.intervals import estimate_mean

TRIAL_COUNT = 400
MIN_COVERAGE = 0.925  # 95% less two and a half standard errors of the simulation


def measure_coverage(draw, true_mean, bounds):
    rng = np.random.default_rng(0)
    estimates = [estimate_mean(*draw(rng), bounds) for _ in range(TRIAL_COUNT)]
    return np.mean([low <= true_mean <= high for _, low, high in estimates])


def sample_clustered_wins(rng, clusters, rate):
    """Groups of unequal size, most of them nearly always won or nearly always lost."""
    labels = np.repeat(np.arange(clusters), 8 * rng.integers(1, 4, clusters))
    return rng.random(len(labels)) < rng.beta(rate / 2, (1 - rate) / 2, clusters)[labels], labels


@pytest.mark.parametrize(("wins", "trials"), [(0, 20), (20, 20), (1, 1), (7, 30), (255, 256)])
def test_independent_wins_give_clopper_pearson(wins, trials):
    expected = stats.binomtest(wins, trials).proportion_ci()
    actual = estimate_mean(np.arange(trials) < wins, np.arange(trials), (0, 1))
    assert actual == pytest.approx((wins / trials, expected.low, expected.high))


def test_independent_values_give_students_interval():
    values = np.random.default_rng(1).normal(size=9)
    assert estimate_mean(values, np.arange(9))[1:] == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )


@pytest.mark.parametrize("bounds", [(0, 1), None])
def test_repeating_a_rollout_adds_no_certainty(bounds):
    values, labels = np.array([1, 0, 0, 1, 1]), list("abcde")
    once = estimate_mean(values, labels, bounds)
    assert estimate_mean(np.tile(values, 8), labels * 8, bounds) == pytest.approx(once)
    assert estimate_mean(values, labels, bounds, weights=[8] * 5) == pytest.approx(once)


@pytest.mark.parametrize("clusters", [2, 5, 20, 242])
@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.97])
def test_coverage_of_success(clusters, rate):
    assert (
        measure_coverage(lambda rng: sample_clustered_wins(rng, clusters, rate), rate, (0, 1)) >= MIN_COVERAGE
    )


def test_ignoring_clusters_would_not_cover():
    def draw(rng):
        wins, _ = sample_clustered_wins(rng, 20, 0.5)
        return wins, np.arange(len(wins))

    assert measure_coverage(draw, 0.5, (0, 1)) < 0.7


@pytest.mark.parametrize("clusters", [5, 50])
def test_coverage_of_reward_when_failures_are_rare(clusters):
    def draw(rng):
        wins, labels = sample_clustered_wins(rng, clusters, 0.97)
        return wins * rng.uniform(0.7, 0.8, len(wins)), labels

    assert measure_coverage(draw, 0.97 * 0.75, (0, 1)) >= MIN_COVERAGE


@pytest.mark.parametrize("clusters", [3, 30])
def test_coverage_without_bounds(clusters):
    def draw(rng):
        labels = np.repeat(np.arange(clusters), rng.integers(1, 20, clusters))
        return rng.normal(size=clusters)[labels] + rng.normal(size=len(labels)), labels

    assert measure_coverage(draw, 0, None) >= MIN_COVERAGE


def test_intervals_are_not_needlessly_wide():
    assert measure_coverage(lambda rng: sample_clustered_wins(rng, 242, 0.5), 0.5, (0, 1)) < 0.98


def test_no_false_certainty_without_bounds():
    assert estimate_mean([3, 4], ["a", "a"]) == (3.5, None, None)
    assert estimate_mean([0, 0, 0], [1, 2, 3]) == (0, None, None)
