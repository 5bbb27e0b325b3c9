"""A Markdown table of replayed runs, for a dataset card or a README."""

import os
import re
from pathlib import Path
from typing import Any

from fairgrid.errors import InputError
from fairgrid.hub.card import ResultsTable
from fairgrid.reports.formatting import format_estimate, strip_control_characters
from fairgrid.reports.report import report_runs
from fairgrid.suite.locate import SuiteLike
from fairgrid.worlds.base import EnvLike

_HEADER = "Policy", "Suite", "Tasks", "Scoring", "Prompt", "Seeds", "Success", "Reward"
_CAPTION = "Each score was reproduced by replaying the run's log. Brackets hold 95% confidence intervals."
_MARKUP_CHARACTER = re.compile(r"[\\`*_\[\]<>|&~$!#@]|:(?=//)|(?<=www)\.")


def build_results_table(
    *runs: str | os.PathLike[str], suite: SuiteLike | None = None, env: EnvLike | None = None
) -> ResultsTable:
    """Replay runs, and tabulate their scores and settings in Markdown.

    Seeds are pooled by their labels, as in `report_runs`. A method's row has its last training step.

    Args:
        *runs: Directories of complete sampled or exact runs, or training directories.
        suite: The suite of the runs, if it has moved.
        env: The class, or "FILE.py:Class", that a hosted world may run.

    Returns:
        The table. Its `markdown` contains no local path, and `export_suites` puts it in a card.

    Raises:
        CheckError: The replay of a log does not reproduce its score.
        InputError: A run is incomplete, has selected tasks, or is not a sampled or exact run.
    """
    report = report_runs(*runs, suite=suite, env=env)
    for entry in (*report["probes"], *report["credit"], *report["runs"]):
        _validate_run(entry)
    runs_by_name = {run["name"]: run for run in report["runs"]}
    last_methods = {}
    for method in sorted(report["methods"], key=lambda method: method["step"] or 0):
        last_methods[method["method"], method["suite_digest"], method["split"]] = method
    for method in report["methods"]:
        method["members"] = [runs_by_name.pop(name) for name in method["runs"]]
    entries = [*last_methods.values(), *(run | {"members": [run]} for run in runs_by_name.values())]
    entries.sort(key=lambda entry: (entry["suite"], entry["split"], -entry["estimates"]["success"]["mean"]))
    rows = [_HEADER, ["---"] * len(_HEADER), *map(_format_row, entries)]
    settings = (
        f"{number}. {_get_policy_name(entry)}: {_escape_markdown(entry['setting'])}"
        for number, entry in enumerate(entries, 1)
    )
    blocks = [
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        _CAPTION,
        "<details><summary>The settings of each row</summary>",
        "\n".join(settings),
        "</details>\n",
    ]
    return ResultsTable("\n\n".join(blocks), {entry["suite_digest"]: entry["suite"] for entry in entries})


def _validate_run(entry: dict[str, Any]) -> None:
    if entry.get("kind") not in ("episodes", "exact"):
        raise InputError(f"{entry['name']}: a results table takes only run directories of `fairgrid eval`")
    if not entry["complete"]:
        raise InputError(f"{entry['folder']}: the run is incomplete; finish it with --resume")
    if entry["task_selection"]:
        raise InputError(f"{entry['folder']}: the run used --task-ids, so it is not a score of the split")


def _get_policy_name(entry: dict[str, Any]) -> str:
    """Return the method's name or the run's policy, without the directory of a local path."""
    name, policy = entry["name"] if "seeds" in entry else entry["policy"], entry["members"][0]["policy"]
    if policy.startswith((".", "/", "~")):
        name = name.replace(policy, Path(policy).name)
    return _escape_markdown(name)


def _format_row(entry: dict[str, Any]) -> list[str]:
    def join_distinct(values: Any) -> str:
        return _escape_markdown(", ".join(dict.fromkeys(values)))

    runs = entry["members"]
    return [
        _get_policy_name(entry),
        _escape_markdown(entry["suite"]),
        f"{entry['tasks']:,} of {runs[0]['split_tasks']:,} {entry['split']}",
        join_distinct("exact" if run["kind"] == "exact" else f"{run['rollouts']:,} per task" for run in runs),
        join_distinct("true state" if run["policy_input"] == "state" else run["prompt"] for run in runs),
        str(entry.get("seeds", 1)),
        *(format_estimate(entry["estimates"][metric], metric) for metric in ("success", "reward")),
    ]


def _escape_markdown(text: str) -> str:
    return _MARKUP_CHARACTER.sub(r"\\\g<0>", strip_control_characters(text))
