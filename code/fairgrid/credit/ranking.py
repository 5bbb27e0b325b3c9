"""Interprets aim and noise: which methods are biased, and the order in which to list them."""

import math
from collections.abc import Mapping
from typing import Any

Scores = Mapping[str, Any]  # one method's item in `Grades.summary()`

MIN_UNBIASED_AIM = 0.98  # from this aim upwards, noise predicts learning (docs/credit-study.md)
_MIN_UNBIASED_LOWER_BOUND = 0.9
AIM_DESCRIPTION = "Aim is the cosine of the expected update with the exact policy gradient; 1 is unbiased."
NOISE_DESCRIPTION = (
    "Noise is the number of episodes at which an update's signal equals its noise; lower is better."
)
BIAS_DESCRIPTION = (
    f"A biased method has an aim below {MIN_UNBIASED_AIM}. More episodes do not reduce a bias, "
    "so compare noise only between unmarked methods."
)


def get_bias_label(scores: Scores) -> str:
    """Return "biased", "may be biased" if the interval of aim is inconclusive, or else an empty string."""
    if not (aim := scores["aim"]):
        return ""
    low, high = (aim["mean"] if aim[key] is None else aim[key] for key in ("low", "high"))
    if high < MIN_UNBIASED_AIM:
        return "biased"
    return "may be biased" if aim["mean"] < MIN_UNBIASED_AIM or low < _MIN_UNBIASED_LOWER_BOUND else ""


def sort_methods(methods: Mapping[str, Scores]) -> dict[str, Scores]:
    """Sort the unbiased methods by noise, then the others by aim, then those without scores."""

    def get_sort_key(name: str) -> tuple[bool, float]:
        scores = methods[name]
        if not (scores["aim"] and scores["noise"]):
            return True, math.inf
        return (True, -scores["aim"]["mean"]) if get_bias_label(scores) else (False, scores["noise"]["mean"])

    return {name: methods[name] for name in sorted(methods, key=get_sort_key)}
