"""Groups runs by their labels: the seeds of one method, at one training step, on one split of a suite."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fairgrid.evaluation.stats.samples import MetricSample, average_samples
from fairgrid.reports.conditions import HASH_DIGITS, format_pooled_setting_line, get_evaluation_settings
from fairgrid.reports.episodes import EvaluationResult
from fairgrid.reports.estimates import compute_estimates, group_samples
from fairgrid.reports.failures import summarize_failures
from fairgrid.reports.naming import POOLING_LABELS, deduplicate_names
from fairgrid.reports.scores import MAIN_METRICS, Key, RunScores

_ALWAYS_RECORDED = ("label", "world")  # the namespaces of traits that trajectory files have too


class ScoredRun(NamedTuple):
    """One run of a report, with its per-task samples."""

    entry: dict[str, Any]  # its item in the report's `runs`
    result: EvaluationResult
    scores: RunScores

    @property
    def labelled(self) -> bool:
        return any(name in self.entry["labels"] for name in POOLING_LABELS)


@dataclass(frozen=True)
class SeedPool:
    """Runs that differ only in their seed. An unlabelled run is a pool by itself."""

    method: str
    step: int | float | None
    members: list[ScoredRun]

    @property
    def first_entry(self) -> dict[str, Any]:
        return self.members[0].entry

    @property
    def labelled(self) -> bool:
        return self.members[0].labelled

    @property
    def dataset_key(self) -> tuple[tuple[str, str | None], str]:
        """The suite's digest with the hash of its world's code, and the split."""
        return (self.first_entry["suite_digest"], self.first_entry["world_sha256"]), self.first_entry["split"]

    @property
    def name(self) -> str:
        return self.method if self.step is None else f"{self.method}, step {self.step:,}"

    @cached_property
    def seeds(self) -> dict[Hashable, dict[Key, MetricSample]]:
        """The samples by seed. Runs with one seed label are averaged; a run with none is its own seed."""
        runs = _group_pairs(
            (run.entry["labels"].get("seed", (run.result.path.resolve(),)), run.scores.samples)
            for run in self.members
        )
        return {seed: _average_runs(samples) for seed, samples in runs.items()}

    @cached_property
    def entry(self) -> dict[str, Any]:
        """The pool's item in the report's `methods`."""
        failures = [member.scores.failures for member in self.members if member.scores.failures]
        return {
            "name": self.name,
            "method": self.method,
            "step": self.step,
            **{key: self.first_entry[key] for key in ("suite", "suite_digest", "split", "success_means")},
            "task_selection": self.first_entry.get("task_selection"),
            "runs": [member.entry["name"] for member in self.members],
            "seeds": len(self.seeds),
            "setting": format_pooled_setting_line([member.entry for member in self.members], len(self.seeds)),
            "seed_success": [samples["estimates", "success"].mean for samples in self.seeds.values()],
            "tasks": len({task.task_id for member in self.members for task in member.result.tasks}),
            "episodes": sum(member.entry["episodes"] for member in self.members),
            "unproved_tasks": max(member.entry["unproved_tasks"] for member in self.members),
            **compute_estimates(list(self.seeds.values())),
            "failures": summarize_failures(failures) if len(failures) == len(self.members) else None,
        }


def _average_runs(runs: list[dict[Key, MetricSample]]) -> dict[Key, MetricSample]:
    groups = group_samples(runs).items()
    return {key: samples[0] if len(samples) == 1 else average_samples(samples) for key, samples in groups}


def _group_pairs[K, V](pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups = defaultdict[K, list[V]](list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def group_pools(pools: Iterable[SeedPool], *by: str) -> list[list[SeedPool]]:
    """Group `pools` by the attributes named in `by`, in order of first occurrence."""
    return list(_group_pairs((tuple(getattr(pool, name) for name in by), pool) for pool in pools).values())


def build_pools(members: Sequence[ScoredRun]) -> list[SeedPool]:
    """Pool `members`. Incomplete labelled runs are skipped: their episodes are a biased sample."""
    usable = [member for member in members if member.entry["complete" if member.labelled else "episodes"]]
    runs_by_method = _group_pairs((_get_method_key(member), member) for member in usable)
    variants = [named for key, runs in runs_by_method.items() for named in _split_variants(key[0], runs)]
    pools = []
    for name, (_, runs) in zip(deduplicate_names([name for name, _ in variants]), variants, strict=True):
        keys = (
            (run.entry["labels"].get("step"), run.entry["suite_digest"], run.entry["split"]) for run in runs
        )
        groups = _group_pairs(zip(keys, runs, strict=True))
        for key in sorted(groups, key=lambda key: math.inf if key[0] is None else key[0]):
            pools.append(SeedPool(name, key[0], groups[key]))
    return pools


def _get_method_key(member: ScoredRun) -> tuple[str, bool]:
    entry, labelled = member.entry, member.labelled
    return str(entry["labels"].get("method", entry["policy"])) if labelled else entry["name"], labelled


def _split_variants(method: str, runs: list[ScoredRun]) -> list[tuple[str, list[ScoredRun]]]:
    """Split `runs` into separately named methods if any other label or setting differs."""
    # Code hashes distinguish runs only within a suite: one method may play several hosted worlds.
    suite_worlds = _group_pairs((item.entry["suite_digest"], item.entry["world_sha256"]) for item in runs)
    traits = [_get_traits(item) for item in runs]
    for item, run in zip(traits, runs, strict=True):
        if len(set(suite_worlds[run.entry["suite_digest"]])) > 1:
            item["world", "world"] = (run.entry["world_sha256"] or "unrecorded")[:HASH_DIGITS]
    # A trajectory file records no prompt, so it goes with the runs of its method if they have only one.
    names = dict.fromkeys(name for item in traits for name in item)
    recorded = [item for item, run in zip(traits, runs, strict=True) if run.entry["prompt"]]
    compared = {name: traits if name[0] in _ALWAYS_RECORDED else recorded for name in names}
    differing = [name for name in names if len({item.get(name) for item in compared[name]}) > 1]
    has_setting_variants = any(name[0] not in _ALWAYS_RECORDED for name in differing)
    settings = (tuple((name, item[name]) for name in differing if name in item) for item in traits)
    keys = zip(settings, (has_setting_variants and not run.entry["prompt"] for run in runs), strict=True)
    variants = []
    for (values, _), members in _group_pairs(zip(keys, runs, strict=True)).items():
        detail = ", ".join(f"{name[1]}={value}" for name, value in values)
        variants.append((f"{method} ({detail})" if detail else method, members))
    return variants


def _get_traits(member: ScoredRun) -> dict[tuple[str, str], str]:
    entry = member.entry
    labels = {("label", name): value for name, value in entry["labels"].items() if name not in POOLING_LABELS}
    if selection := entry.get("task_selection"):
        labels["world", "tasks"] = f"selection {selection[:HASH_DIGITS]}"
    return {name: str(value) for name, value in labels.items()} | get_evaluation_settings(entry)


def compute_curves(pools: Sequence[SeedPool]) -> list[dict[str, Any]]:
    """Return a learning curve for each method that has two or more steps on one split."""
    curves = []
    for group in group_pools((pool for pool in pools if pool.step is not None), "method", "dataset_key"):
        if len(group) > 1:
            curve = {key: group[0].entry[key] for key in ("method", "suite", "suite_digest", "split")}
            curves.append(curve | {"points": [_make_curve_point(pool) for pool in group]})
    return curves


def _make_curve_point(pool: SeedPool) -> dict[str, Any]:
    estimates = {name: value for name, value in pool.entry["estimates"].items() if name in MAIN_METRICS}
    return {"step": pool.step, "seeds": len(pool.seeds), **estimates}


def list_pooled_runs(report: Mapping[str, Any]) -> list[str]:
    """List the names of the runs that are reported under their methods. A single run is not pooled."""
    methods = report["methods"] if len(report["runs"]) > 1 else []
    return [name for method in methods for name in method["runs"]]


def list_main_entries(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """List the methods, and the runs that belong to none."""
    pooled = set(list_pooled_runs(report))
    unpooled_runs = [run for run in report["runs"] if run["name"] not in pooled]
    return report["methods"] + unpooled_runs if pooled else unpooled_runs
