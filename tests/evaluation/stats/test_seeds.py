import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from fairgrid.evaluation.stats.intervals import estimate_mean
from fairgrid.evaluation.stats.samples import MetricSample, average_samples
from fairgrid.evaluation.stats.seeds import (
    estimate_gap,
    estimate_paired_difference,
    pool_seeds,
    restrict_to_shared_tasks,
)

TRIAL_COUNT, TASK_COUNT = 200, 100
MIN_COVERAGE = 0.91  # 95% less two and a half standard errors of the simulation


def make_sample(values, tasks=None, bounds=(0, 1)):
    tasks = np.arange(len(values)) if tasks is None else np.array(tasks)
    return MetricSample(tasks, tasks, np.array(values, float), np.ones(len(values)), bounds)


def simulate_seeds(rng, skills, difficulty):
    """A win is as likely as the seed's skill less the task's hardness, in log odds."""
    return [make_sample(rng.random(TASK_COUNT) < special.expit(skill - difficulty)) for skill in skills]


def compute_true_rate(skill, spread):
    quantiles = stats.norm.ppf(np.arange(0.5, 2000) / 2000)
    return special.expit(skill + np.hypot(spread, 1) * quantiles).mean()


def measure_coverage(estimate, true_mean):
    rng = np.random.default_rng(0)
    return np.mean([low <= true_mean <= high for _, low, high in (estimate(rng) for _ in range(TRIAL_COUNT))])


@pytest.mark.parametrize("seeds", [2, 3, 8])
@pytest.mark.parametrize(("skill", "spread"), [(0, 0), (0, 1), (3, 1)])
def test_pooled_seeds_cover_the_methods_rate(seeds, skill, spread):
    def estimate(rng):
        return pool_seeds(simulate_seeds(rng, rng.normal(skill, spread, seeds), rng.normal(size=TASK_COUNT)))

    assert measure_coverage(estimate, compute_true_rate(skill, spread)) >= MIN_COVERAGE


def test_leaving_out_the_seeds_variation_would_not_cover():
    def estimate(rng):
        return average_samples(
            simulate_seeds(rng, rng.normal(0, 1, 3), rng.normal(size=TASK_COUNT))
        ).estimate()

    assert measure_coverage(estimate, 0.5) < 0.6


@pytest.mark.parametrize("seeds", [(3, 3), (2, 6)])
def test_a_difference_of_methods_covers(seeds):
    def estimate(rng):
        difficulty = rng.normal(size=TASK_COUNT)
        first = simulate_seeds(rng, rng.normal(1, 1, seeds[0]), difficulty)
        return estimate_paired_difference(
            first, simulate_seeds(rng, rng.normal(0, 0.5, seeds[1]), difficulty)
        )

    assert measure_coverage(estimate, compute_true_rate(1, 1) - 0.5) >= MIN_COVERAGE


@pytest.mark.parametrize(("seeds", "spread", "same"), [(1, 0, True), (3, 1, True), (3, 1, False)])
def test_a_gap_covers(seeds, spread, same):
    def estimate(rng):
        skills = rng.normal(0, spread, seeds)
        others = skills if same else rng.normal(0, spread, seeds)
        train_samples = simulate_seeds(rng, skills + 1.5, rng.normal(size=TASK_COUNT))
        return estimate_gap(train_samples, simulate_seeds(rng, others, rng.normal(size=TASK_COUNT)), same)

    assert measure_coverage(estimate, compute_true_rate(1.5, spread) - 0.5) >= MIN_COVERAGE


def test_seeds_that_agree_leave_the_tasks_interval():
    one = make_sample([1, 0, 1, 1, 0, 1])
    assert pool_seeds([one] * 3) == pytest.approx(one.estimate())


def test_with_no_spread_over_tasks_it_is_students_and_welchs():
    first_means, second_means = [3.0, 5.0, 4.5], [1.0, 1.2, 0.7, 2.0]
    first, second = (
        [make_sample([mean] * 4, bounds=None) for mean in means] for means in (first_means, second_means)
    )
    assert pool_seeds(first)[1:] == pytest.approx(
        tuple(stats.ttest_1samp(first_means, 0).confidence_interval())
    )
    welch = stats.ttest_ind(first_means, second_means, equal_var=False).confidence_interval()
    assert estimate_paired_difference(first, second)[1:] == pytest.approx(tuple(welch))


def test_a_seed_with_more_tasks_counts_no_more():
    assert pool_seeds([make_sample([1] * 90), make_sample([0] * 10)]).mean == pytest.approx(0.5)


def test_only_tasks_that_every_seed_played_are_shared():
    first, second = restrict_to_shared_tasks(
        [make_sample([1, 0, 1], [7, 3, 5])], [make_sample([0, 1], [5, 3]), make_sample([1], [5])]
    )
    assert [each.values.tolist() for each in (*first, *second)] == [[1], [0], [1]]


@given(st.lists(st.lists(st.floats(0, 1), min_size=3, max_size=3), min_size=2, max_size=5))
def test_intervals_stay_within_the_support(seeds):
    samples = list(map(make_sample, seeds))
    mean, low, high = pool_seeds(samples)
    assert -1e-12 <= low <= mean <= high <= 1 + 1e-12
    for mean, low, high in (
        estimate_paired_difference(samples[:1], samples[1:]),
        estimate_gap(samples[:1], samples[1:], False),
    ):
        assert -1 - 1e-12 <= low <= mean <= high <= 1 + 1e-12


def test_limits_clip_the_t_interval():
    assert estimate_mean([25, 47], [0, 1]).low < -100
    assert estimate_mean([25, 47], [0, 1], limits=(0, 150)) == (36, 0, 150)


@pytest.mark.parametrize("task_count", [10, 24, 256])
@pytest.mark.parametrize(
    ("draw_differences", "expected_mean"),
    [
        (lambda rng, size: rng.normal(0.002, 0.01, size), 0.002),
        (lambda rng, size: rng.exponential(0.01, size), 0.01),
        (lambda rng, size: 0.001 * rng.lognormal(0, 1, size), 0.001 * np.exp(0.5)),
        (lambda rng, size: 0.4 * (rng.random(size) < 0.05), 0.02),
    ],
    ids=["normal", "exponential", "lognormal", "sparse"],
)
def test_paired_interval_of_continuous_scores_covers(task_count, draw_differences, expected_mean):
    def estimate_difference(rng):
        baseline = rng.uniform(0.2, 0.5, task_count)
        scores = baseline + draw_differences(rng, task_count)
        return estimate_paired_difference([make_sample(scores)], [make_sample(baseline)], continuous=True)

    assert measure_coverage(estimate_difference, expected_mean) >= 0.95


def test_paired_interval_of_continuous_scores_scales_with_the_differences():
    baseline, differences = np.linspace(0.2, 0.6, 24), np.linspace(0.01, 0.02, 24)
    wide, narrow = (
        estimate_paired_difference(
            [make_sample(baseline + scale * differences)], [make_sample(baseline)], continuous=True
        )
        for scale in (1, 0.1)
    )
    assert narrow.low > 0 and narrow.high - narrow.low == pytest.approx((wide.high - wide.low) / 10)
