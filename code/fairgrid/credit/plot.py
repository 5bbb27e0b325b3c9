"""SVG figures of credit grades and of studies. Importing this module imports Matplotlib."""

import math
import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from fairgrid.credit.figures import MUTED_COLOR, SERIES_COLORS, render_svg, sanitize_label
from fairgrid.credit.methods import METHODS
from fairgrid.credit.ranking import Scores, get_bias_label, sort_methods

_MAX_LABEL_LENGTH = 18


def _get_color(name: str, scores: Scores) -> str:
    """Return grey for a control, blue for a built-in method and orange for the user's."""
    return MUTED_COLOR if scores["control"] else SERIES_COLORS[name not in METHODS]


def _format_name(name: str) -> str:
    return sanitize_label(name[:_MAX_LABEL_LENGTH])


def _get_interval(estimate: dict[str, Any]) -> list[float]:
    """Return the lower bound, mean and upper bound. A missing bound equals the mean."""
    return [estimate["mean"] if estimate[key] is None else estimate[key] for key in ("low", "mean", "high")]


def render_aim_noise_svg(summary: dict[str, Any]) -> str:
    """Plot the aim and noise of each method in `Grades.summary()`, with 95% intervals."""
    methods = sort_methods(summary["targets"].get("policy", {}).get("methods", {}))
    if not methods:
        message = "Aim and noise need a known policy."
        return render_svg(lambda figure: figure.text(0.03, 0.4, message), "No aim or noise", 4.4, 0.4)

    def draw(figure: Figure) -> None:
        aim_axes, noise_axes = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.06})
        aim_axes.set_yticks(range(len(methods)), list(map(_format_name, methods)))
        min_aim, noises = 0.0, list[float]()
        for row, (name, scores) in enumerate(methods.items()):
            color = _get_color(name, scores)
            aim_axes.get_yticklabels()[row].set_color(color)
            if not (scores["aim"] and scores["noise"]):
                reason = sanitize_label(re.split("[:.]", scores["too_few"] or scores["undefined"] or "")[0])
                transform = aim_axes.get_yaxis_transform()
                aim_axes.text(
                    0.03, row, reason, color=color, va="center", transform=transform, in_layout=False
                )
                continue
            aim, noise = (
                _get_interval(scores["aim"]),
                [max(value, 1) for value in _get_interval(scores["noise"])],
            )
            bias_label = get_bias_label(scores)
            style: dict[str, Any] = {
                "color": color,
                "markersize": 5,
                "fillstyle": "none" if bias_label else "full",
            }
            for axes, interval in (aim_axes, aim), (noise_axes, noise):
                axes.plot(interval, [row] * 3, "o-", markevery=[1], **style)
            noise_axes.annotate(
                bias_label, (noise[-1], row), (6, 0), textcoords="offset points", color=color, va="center"
            )
            min_aim, noises = min(min_aim, *aim), noises + noise
        aim_axes.set(
            title="aim (1 is unbiased)", xlim=(min_aim - 0.03, 1.03), ylim=(len(methods) - 0.5, -0.5)
        )
        aim_axes.set_zorder(1)  # a long reason extends over the other axes
        low, high = (math.floor(math.log10(bound(noises or [1, 100]))) for bound in (min, max))
        noise_axes.set(title="noise, in episodes (lower is better)", xscale="log")
        noise_axes.set_xlim(0.9 * 10.0**low, 10.0 ** (high + 1))
        noise_axes.xaxis.set_major_formatter(
            lambda value, _: f"{value:,.0f}" if value < 1e5 else f"{value:.0e}"
        )
        noise_axes.xaxis.set_minor_locator(NullLocator())
        for axes in aim_axes, noise_axes:
            axes.grid(False, axis="y")

    return render_svg(draw, "Aim and noise of each method; controls are grey", 8, 0.7 + 0.23 * len(methods))


def _label_curves(axes: Axes, methods: dict[str, Any]) -> None:
    """Write each method's rank and name to the right of its curve's end, without overlaps."""
    (bottom, top), spacing, label_y = axes.get_ylim(), 1 / max(len(methods), 22), math.inf
    for rank, (name, scores) in enumerate(methods.items(), 1):
        curve_y = (scores["final_return"]["mean"] - bottom) / (top - bottom)
        label_y = max(min(curve_y, label_y - spacing), spacing * (len(methods) - rank))
        axes.annotate(
            f"{rank}. {_format_name(name)}",
            (1, curve_y),
            (1.09, label_y),
            xycoords="axes fraction",
            color=_get_color(name, scores),
            va="center",
            arrowprops={"arrowstyle": "-", "color": MUTED_COLOR, "linewidth": 0.3, "relpos": (0, 0.5)},
        )


def render_study_svg(summary: dict[str, Any]) -> str:
    """Plot the mean learning curves of `Study.summary()`, and each final return against its forecast."""
    methods = summary["methods"]

    def draw(figure: Figure) -> None:
        curve_axes, forecast_axes = figure.subplots(1, 2, sharey=True)
        points = [(scores["forecast"], scores["final_return"]["mean"]) for scores in methods.values()]
        for (name, scores), (forecast, _) in zip(methods.items(), points, strict=True):
            color, interval = _get_color(name, scores), _get_interval(scores["final_return"])
            curve_axes.plot(np.mean(scores["curves"], axis=0), color=color, linewidth=0.9)
            forecast_axes.plot(
                [forecast] * 3, interval, "o-", color=color, markevery=[1], ms=5, linewidth=0.5
            )
        title = f"{sanitize_label(summary['suite']['name'])}: exact return, mean of {summary['seeds']} seeds"
        curve_axes.set(title=title, xlabel="updates", xlim=(0, summary["updates"]))
        curve_axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
        forecast_axes.set(title="final return, with its 95% interval", xlabel="forecast from aim and noise")
        _label_curves(curve_axes, methods)
        min_distances = 0.04 * np.ptp([forecast_axes.get_xlim(), forecast_axes.get_ylim()], axis=1)
        labelled_points: list[tuple[float, float]] = []
        for rank, point in enumerate(points, 1):
            if all((abs(np.subtract(point, other)) > min_distances).any() for other in labelled_points):
                labelled_points.append(point)
                forecast_axes.annotate(str(rank), point, (4, 4), textcoords="offset points")

    height = max(4.3, 0.8 + 0.16 * len(methods))
    return render_svg(draw, "Learning curves of each method; controls are grey", 9.5, height)
