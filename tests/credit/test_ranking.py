import pytest

from fairgrid.credit.ranking import get_bias_label, sort_methods


def make_scores(low, mean, high, noise=100):
    return {"aim": {"low": low, "mean": mean, "high": high}, "noise": {"mean": noise}}


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((0.97, 0.99, 1.0), ""),
        ((0.95, 0.97, 0.99), "may be biased"),
        ((0.6, 1.0, 1.0), "may be biased"),
        ((0.96, 0.97, 0.979), "biased"),
        ((None, 0.5, None), "biased"),
    ],
)
def test_bias_label_depends_on_the_interval(interval, expected):
    assert get_bias_label(make_scores(*interval)) == expected


def test_low_noise_does_not_rank_a_biased_method_first():
    methods = {
        "unscored": {"aim": None, "noise": None},
        "harmful": make_scores(-0.3, -0.2, -0.1, noise=1),
        "biased": make_scores(0.5, 0.6, 0.7, noise=2),
        "noisy": make_scores(1, 1, 1, noise=900),
        "best": make_scores(0.98, 0.99, 1, noise=300),
    }
    assert list(sort_methods(methods)) == ["best", "noisy", "biased", "harmful", "unscored"]
