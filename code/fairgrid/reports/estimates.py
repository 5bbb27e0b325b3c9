"""The estimates of one run, or of a method's pooled seeds, as JSON data with 95% intervals."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fairgrid.evaluation.stats.intervals import Estimate
from fairgrid.evaluation.stats.samples import MetricSample
from fairgrid.evaluation.stats.seeds import pool_seeds
from fairgrid.reports.scores import Key
from fairgrid.reports.strata import Stratum


def encode_estimate(estimate: Estimate) -> dict[str, Any]:
    """Convert `estimate` to a dict of `mean`, `low` and `high`."""
    return {name: None if value is None else float(value) for name, value in estimate._asdict().items()}


def group_samples(runs: Sequence[Mapping[Key, MetricSample]]) -> dict[Key, list[MetricSample]]:
    """Group the samples of `runs` by metric."""
    grouped = defaultdict[Key, list[MetricSample]](list)
    for samples in runs:
        for key, sample in samples.items():
            grouped[key].append(sample)
    return dict(grouped)


def compute_estimates(seeds: Sequence[Mapping[Key, MetricSample]]) -> dict[str, Any]:
    """Pool `seeds`, and return the `estimates`, `pass_at_k`, `funnel`, `strata` and `factors` of an entry."""
    estimates, pass_at_k, funnel, strata = {}, {}, [], dict[Stratum, dict[str, Any]]()
    factors = defaultdict[str, dict[str, Any]](lambda: {"pairs": 0, "drop": None})
    for (section, name), samples in group_samples(seeds).items():
        estimate = encode_estimate(pool_seeds(samples))
        if isinstance(section, Stratum):
            episodes = round(sum(sample.weights.sum() for sample in samples))
            strata.setdefault(section, {"by": section.by, "value": section.value, "episodes": episodes})
            strata[section][name] = estimate
        elif section == "estimates":
            estimates[name] = estimate
        elif section == "funnel":
            funnel.append({"stage": name, **estimate})
        elif section in ("factor", "drop"):
            count_key, key = ("tasks", "success") if section == "factor" else ("pairs", "drop")
            task_count = len({task for sample in samples for task in sample.tasks.tolist()})
            factors[name] |= {"factor": name, count_key: task_count, key: estimate}
        elif len(samples) == len(seeds):  # otherwise different k would average over different seeds
            pass_at_k[name] = {"k": name, "tasks": max(len(sample.tasks) for sample in samples), **estimate}
    sorted_k, sorted_strata = ([rows[key] for key in sorted(rows)] for rows in (pass_at_k, strata))
    return {
        "estimates": estimates,
        "pass_at_k": sorted_k,
        "funnel": funnel,
        "strata": sorted_strata,
        "factors": list(factors.values()),
    }
