"""The summary of a probe run."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import Reply, sum_usage
from fairgrid.evaluation.probes.log import read_probe_replies
from fairgrid.evaluation.probes.probe_set import PROBE_VERSION, Probe, ProbeKey, ProbeSet
from fairgrid.evaluation.runs.log import SETTINGS_FILE, RunSettings, read_settings
from fairgrid.evaluation.runs.summary import build_summary_header
from fairgrid.evaluation.runs.tasks import load_run_suite
from fairgrid.evaluation.stats.clusters import get_cluster_indexes
from fairgrid.evaluation.stats.intervals import estimate_mean
from fairgrid.files import convert_to_type
from fairgrid.suite.locate import SuiteLike
from fairgrid.worlds.base import EnvLike


def read_probe(
    directory: str | os.PathLike[str], suite: SuiteLike | None = None, env: EnvLike | None = None
) -> dict[str, Any]:
    """Recompute the summary of a probe run from its logged replies. `suite` overrides the recorded path."""
    path = Path(directory).expanduser()
    settings = read_settings(path)
    if settings.kind != "probe" or (version := settings.conditions.prompt) != PROBE_VERSION:
        actual = version if settings.kind == "probe" else f"kind {settings.kind!r}"
        raise InputError(f"{path}: expected a probe run of {PROBE_VERSION}, got {actual}")
    location = f"{path / SETTINGS_FILE}: questions"
    selection = convert_to_type(settings.conditions.questions, dict[str, list[str]], location)
    ask, modalities, variants = (selection.get(key, ()) for key in ("ask", "modalities", "variants"))
    suite = load_run_suite(path, settings, suite, env)
    probe_set = ProbeSet(suite, settings.prompting, ask, settings.tasks, modalities, variants)
    replies = read_probe_replies(path, probe_set.probes)
    return summarize_probe(settings, probe_set, replies) | {"folder": str(path)}


def summarize_probe(
    settings: RunSettings, probe_set: ProbeSet, replies: Mapping[ProbeKey, Reply]
) -> dict[str, Any]:
    """Return the summary of `replies`, with one row per condition."""
    candidates = probe_set.suite.candidates
    task_ids = sorted({probe.case.task_id for probe in probe_set.probes})
    tasks = [candidates[candidates.get_index(task_id)] for task_id in task_ids]
    clusters = dict(zip(task_ids, get_cluster_indexes(probe_set.suite, tasks), strict=True))
    by_condition = defaultdict(list)
    for probe in probe_set.probes:
        if reply := replies.get(probe.key):
            by_condition[probe.condition].append((probe, reply))
    return build_summary_header(settings) | {
        "complete": len(replies) == len(probe_set.probes),
        "questions": len(probe_set.probes),
        "answered": len(replies),
        "rows": [key._asdict() | _score_replies(pairs, clusters) for key, pairs in by_condition.items()],
        **sum_usage(replies.values()),
    }


def _get_distribution(probe: Probe, reply: Reply) -> Any:
    """Return the probability of each choice, and then of an invalid reply."""
    return reply.probabilities or np.arange(len(probe.case.choices) + 1) == probe.parse_reply(reply)[0]


def _score_replies(pairs: Sequence[tuple[Probe, Reply]], clusters: Mapping[str, int]) -> dict[str, Any]:
    cases = [probe.case for probe, _ in pairs]
    probabilities = np.array([_get_distribution(*pair) for pair in pairs], float)
    is_correct = np.array([[name in case.answers for name in (*case.choices, None)] for case in cases])
    labels = [clusters[case.task_id] for case in cases]
    majority_answer, count = Counter(name for case in cases for name in case.answers).most_common(1)[0]
    regret = None
    if cases[0].value_lost:
        mean, low, high = estimate_mean((probabilities * [case.value_lost for case in cases]).sum(1), labels)
        regret = {"mean": mean, "low": low and max(low, 0.0), "high": high}
    return {
        "n": len(cases),
        "accuracy": estimate_mean((probabilities * is_correct).sum(1).clip(0, 1), labels, (0, 1))._asdict(),
        "constant": count / len(cases),
        "constant_answer": majority_answer,
        "value_lost": regret,
        "invalid_rate": float(probabilities[:, -1].mean()),
    }


def format_probe_table(summary: Mapping[str, Any]) -> list[list[str]]:
    """Return a header and the rows of `summary` as strings."""
    table = [
        ["question", "from", "variant", "n", "accuracy", "95% interval", "constant", "invalid", "value lost"]
    ]
    for row in summary["rows"]:
        accuracy, regret = row["accuracy"], row["value_lost"]
        bounds = " ({low:.4f} to {high:.4f})".format(**regret) if regret and regret["low"] is not None else ""
        cells = [str(row[key]) for key in ("question", "modality", "variant", "n")]
        cells += f"{accuracy['mean']:.1%}", f"{accuracy['low']:.1%} to {accuracy['high']:.1%}"
        cells += f"{row['constant']:.1%}", f"{row['invalid_rate']:.1%}"
        table.append([*cells, f"{regret['mean']:.4f}{bounds}" if regret else ""])
    return table
