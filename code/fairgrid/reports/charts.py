"""Line charts with 95% intervals. Importing this module imports Matplotlib."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from fairgrid.credit.figures import render_svg, sanitize_label

Entry = dict[str, Any]
# Legible on light and dark backgrounds. The page's legend keys repeat the dashes and markers in HTML.
COLORS = ("#2b7bd6", "#e07b1a", "#189e77", "#b35fc4", "#d1495b", "#2aa9bd", "#9a8a25", "#7c8592")
_DASHES = ((), (3.5, 1.5), (1, 1.25))
_MARKERS = "os^Dv"
_DODGE = 0.012  # the horizontal offset between lines, as a fraction of the x range, so that intervals show


class Line(NamedTuple):
    """One series. Without `intervals` it is drawn as a step function."""

    name: str
    style: int
    x: Sequence[float]
    y: Sequence[float]
    intervals: Sequence[Entry] = ()


class Chart(NamedTuple):
    """A line chart. `x_tick_labels`, if given, label the positions 0, 1, 2 ..."""

    title: str
    x_label: str
    lines: list[Line]
    is_rate: bool = True
    x_tick_labels: Sequence[str] = ()

    def draw_lines(self, axes: Axes) -> None:
        """Draw the chart on `axes`, without its title or a legend."""
        all_x = [x for line in self.lines for x in line.x]
        dodge = (max(all_x) - min(all_x)) * _DODGE * min(1, 4 / len(self.lines))
        for index, line in enumerate(self.lines):
            color = COLORS[line.style % len(COLORS)]
            dashes, marker = _DASHES[line.style % len(_DASHES)], _MARKERS[line.style % len(_MARKERS)]
            style: dict[str, Any] = {"color": color, "dashes": dashes, "marker": marker, "markersize": 5}
            if not line.intervals:
                axes.step(line.x, line.y, where="post", markevery=[-1], **style)
            else:
                x = np.add(line.x, dodge * (index - (len(self.lines) - 1) / 2))
                axes.plot(x, line.y, **style)
                # A missing bound becomes NaN, which is not drawn.
                bounds = np.array([(interval["low"], interval["high"]) for interval in line.intervals], float)
                axes.vlines(x, bounds[:, 0], bounds[:, 1], color=color, alpha=0.55, linewidth=1.2)
        axes.set_xlabel(self.x_label)
        if self.x_tick_labels:
            axes.set_xticks(range(len(self.x_tick_labels)), self.x_tick_labels)
        else:
            is_integer = all(isinstance(x, int) for x in all_x)
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_integer))
            axes.xaxis.set_major_formatter(EngFormatter(sep="") if is_integer else "{x:zg}")
        if self.is_rate:
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1))

    def render_svg(self) -> str:
        """Return the chart as an `<svg>` element that follows the page's theme."""
        return render_svg(lambda figure: self.draw_lines(figure.subplots()), self.title, 5.2, 2.6)


def assign_styles(methods: Iterable[str]) -> dict[str, int]:
    """Return each method's style index, which selects its colour, dashes and marker in every chart."""
    return {method: index for index, method in enumerate(dict.fromkeys(methods))}


def _make_line(name: str, style: int, x: Sequence[float], estimates: Sequence[Entry]) -> Line:
    return Line(name, style, x, [estimate["mean"] for estimate in estimates], estimates)


def make_learning_curves(curves: Sequence[Entry], styles: Mapping[str, int]) -> list[Chart]:
    """Chart success and then reward against the training step, for each split that has curves."""
    lines: dict[tuple[str, ...], list[Line]] = {}
    for curve in curves:
        method, steps = curve["method"], [point["step"] for point in curve["points"]]
        for metric in "success", "reward":
            line = _make_line(method, styles[method], steps, [point[metric] for point in curve["points"]])
            lines.setdefault((metric, curve["suite"], curve["split"], curve["suite_digest"]), []).append(line)
    return [
        Chart(f"{metric.capitalize()} on {suite} {split}", "training step", chart_lines, metric == "success")
        for (metric, suite, split, _), chart_lines in lines.items()
    ]


def render_curves_file(curves: Sequence[Entry], styles: Mapping[str, int], file_format: str) -> bytes:
    """Render the learning curves as "svg", "png" or "pdf", with one row of charts per split."""
    charts = make_learning_curves(curves, styles)
    figure, handles = Figure((9, 3.4 * len(charts) / 2), layout="constrained"), dict[str, Any]()
    for index, chart in enumerate(charts):
        chart.draw_lines(axes := figure.add_subplot(len(charts) // 2, 2, index + 1))
        axes.set_title(sanitize_label(chart.title), fontsize="medium", parse_math=False)
        axes.grid(alpha=0.3)
        handles |= dict(zip((sanitize_label(line.name) for line in chart.lines), axes.lines, strict=True))
    # The legend lies outside the figure, and the tight bounding box grows to fit any number of names.
    legend = figure.legend(handles.values(), handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=200, bbox_inches="tight")
    return buffer.getvalue()


def make_pass_at_k_chart(series: Sequence[Entry]) -> Chart | None:
    """Chart pass@k against k, or return None if there is only one k."""
    ks = sorted({estimate["k"] for entry in series for estimate in entry["pass_at_k"]})
    lines = [
        _make_line(entry["name"], entry["style"], [ks.index(row["k"]) for row in rows], rows)
        for entry in series
        for rows in [entry["pass_at_k"]]
    ]
    return Chart("pass@k", "rollouts (k)", lines, x_tick_labels=list(map(str, ks))) if len(ks) > 1 else None


def make_success_chart(series: Sequence[Entry], rates: Sequence[Sequence[np.ndarray | None]]) -> Chart | None:
    """Chart success against the step. `rates` has `compute_success_by_step` for each run of a series."""
    known_rates = [[run for run in runs if run is not None] for runs in rates]
    if not any(run[:-1].any() for runs in known_rates for run in runs):  # no success before the last step
        return None
    length = max(len(run) for runs in known_rates for run in runs)
    lines = []
    for entry, runs in zip(series, known_rates, strict=True):
        if runs:
            mean = np.mean([np.pad(run, (0, length - len(run)), "edge") for run in runs], 0)
            steps = [0, *(np.diff(mean).nonzero()[0] + 1).tolist(), length - 1]
            lines.append(Line(entry["name"], entry["style"], steps, mean[steps].tolist()))
    return Chart("Won within a number of actions", "actions", lines)
