"""Renders the report as one self-contained HTML file. Importing this module imports Matplotlib."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from fairgrid.credit import ranking
from fairgrid.credit.plot import render_aim_noise_svg
from fairgrid.errors import InputError
from fairgrid.evaluation.probes import descriptions
from fairgrid.files import write_atomically
from fairgrid.oracle.oracle import Oracle
from fairgrid.reports import charts, formatting
from fairgrid.reports.pools import ScoredRun, SeedPool, group_pools, list_main_entries, list_pooled_runs
from fairgrid.reports.scores import MAIN_METRICS
from fairgrid.reports.strata import Stratum
from fairgrid.reports.viewer_data import ViewerData
from fairgrid.suite.store import Suite

_ASSETS = Path(__file__).with_name("assets")
_SIGNATURE = b'<!doctype html><meta name="generator" content="fairgrid report">'


def check_replaceable(path: Path) -> None:
    """Raise InputError if `path` exists and is not an earlier report."""
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_SIGNATURE)) != _SIGNATURE:
                raise InputError(f"{path}: already exists and is not a report; choose another name")


def write_page(
    path: Path,
    report: dict[str, Any],
    members: Sequence[ScoredRun],
    pools: Sequence[SeedPool],
    get_oracle: Callable[[Suite], Oracle | None],
) -> None:
    """Write `report` to `path`, with charts of `pools` and a viewer for the episodes of `members`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {
        "formatting": formatting,
        "main_metrics": MAIN_METRICS,
        "colors": charts.COLORS,
        "ranking": ranking,
        "probe_descriptions": descriptions,
        "render_aim_plot": _render_aim_plot,
    }
    styles, pooled = charts.assign_styles(pool.method for pool in pools), list_pooled_runs(report)
    run_styles = {member.entry["name"]: styles[pool.method] for pool in pools for member in pool.members}
    checkpoint_groups = group_pools(pools, "method", "dataset_key")
    final_pools = [checkpoints[-1] for checkpoints in checkpoint_groups]
    fragments = environment.get_template("page.html").generate(
        report=report,
        pooled=pooled,
        pooled_notes=[
            note for run in report["runs"] if run["name"] in pooled for note in formatting.list_run_notes(run)
        ],
        settings=list_main_entries(report),
        runs=[member.entry | {"style": run_styles.get(member.entry["name"])} for member in members],
        methods=[
            [pool.entry | {"style": styles[pool.method]} for pool in checkpoints]
            for checkpoints in checkpoint_groups
            if checkpoints[0].labelled
        ],
        styles={pool.name: styles[pool.method] for pool in pools},
        curves=charts.make_learning_curves(report["curves"], styles),
        datasets=[_summarize_dataset(group, styles) for group in group_pools(final_pools, "dataset_key")],
        viewer=ViewerData(members, get_oracle),
        default_run=final_pools[0].first_entry["name"] if final_pools else "",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as file:
        file.write(_SIGNATURE)
        file.writelines(fragment.encode(errors="replace") for fragment in fragments)


def _summarize_dataset(pools: Sequence[SeedPool], styles: dict[str, int]) -> dict[str, Any]:
    """Return the strata and charts of the methods on one split. Each suite has its own stratum bins."""
    series = [pool.entry | {"style": styles[pool.method]} for pool in pools]
    keys = {key for pool in pools for member in pool.members for key, _ in member.scores.samples}
    strata: dict[str, list[Any]] = {}
    for stratum in sorted(key for key in keys if isinstance(key, Stratum)):
        strata.setdefault(stratum.by, []).append(stratum.value)
    rates = [[member.result.compute_success_by_step() for member in pool.members] for pool in pools]
    return {
        "name": formatting.format_dataset(series[0]),
        "series": series,
        "stages": pools[0].members[0].result.suite.world.spec.milestones,
        "strata": strata,
        "success_chart": charts.make_success_chart(series, rates),
        "pass_at_k_chart": charts.make_pass_at_k_chart(series),
    }


def _render_aim_plot(grades: dict[str, Any]) -> str:
    methods = grades["targets"].get("policy", {}).get("methods", {})
    return render_aim_noise_svg(grades) if any(scores["aim"] for scores in methods.values()) else ""
