"""Formatting of estimates and notes, shared by the terminal, the tables and the HTML page."""

import re
from typing import Any

from fairgrid.play.dialogue.grammar import CAUSES

Entry = dict[str, Any]
SINGLE_SEED_NOTE = "With one seed, the intervals do not count the variation between seeds."
ESTIMATE_COLUMNS = {"": "mean", "_low": "low", "_high": "high"}  # an estimate's keys, by column suffix
FAILURE_CAUSES = {
    "irreversible": "a step ended the episode in a loss, or left no win even with unlimited time",
    "invalid_reply": "most wasted steps were invalid replies",
    "no_op": "most wasted steps were valid actions that changed nothing",
    "cycle": "most wasted steps returned to a state that the episode had already visited",
    "detour": "most wasted steps led to a new state that was no nearer a win",
    "unfinished": "the recorded actions stop before the episode's end",
    "unknown": "most steps led to a new state, and only a solver can tell progress from a detour",
}
_LABELS = {"invalid_rate": "invalid replies", "steps_over_optimal": "steps over optimal, in wins"}
_RATE_METRICS = ("success", "invalid_rate", "accuracy", "constant", "sign_agreement", "zero_credit")
_FORMATS = {"steps": ".1f", "steps_over_optimal": ".1f", "noise": ",.0f"}
_FORMATS |= dict.fromkeys((*_RATE_METRICS, "share", "drop"), ".1%")
_FORMATS |= dict.fromkeys(("decisive_step", "mean_decisive_step"), ".1f")
_DIFFERENCE_SUFFIXES = ("_difference", "_gap")


def format_label(name: object) -> str:
    """Return the display name of a column or metric."""
    return _LABELS.get(str(name), str(name).replace("_", " "))


def strip_control_characters(text: str) -> str:
    """Replace line breaks and terminal control characters with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, in the plural unless it is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _format_number(value: float, metric: str) -> str:
    """Format a value of `metric`. A difference gets an explicit sign."""
    sign, base = ("+", metric.rpartition("_")[0]) if metric.endswith(_DIFFERENCE_SUFFIXES) else ("", metric)
    return format(value, f"{sign}z{_FORMATS.get(base, '.3f')}")


def format_value(value: Any, metric: str = "") -> str:
    """Format a table cell of the column `metric`."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        is_label = metric in ("", "seed", "step") or metric.startswith("label_")
        return f"{value:g}" if is_label else _format_number(value, metric)
    return str(value)


def format_mean(estimate: Entry, metric: str) -> str:
    """Format the mean of `estimate`."""
    return _format_number(estimate["mean"], metric)


def format_interval(estimate: Entry, metric: str) -> str:
    """Format the confidence interval of `estimate`."""
    bounds = estimate["low"], estimate["high"]
    if bounds == (None, None):
        return "(no interval)"
    low, high = ("unbounded" if bound is None else _format_number(bound, metric) for bound in bounds)
    return f"[{low}, {high}]"


def format_estimate(estimate: Entry, metric: str) -> str:
    """Format the mean and the confidence interval of `estimate`."""
    return f"{format_mean(estimate, metric)} {format_interval(estimate, metric)}"


def format_dataset(entry: Entry) -> str:
    """Return the suite and split of `entry`."""
    return f"{entry['suite']} {entry['split']}"


def describe_size(run: Entry) -> str:
    """Describe the numbers of episodes, tasks and clusters of `run`."""
    if not run["episodes"]:
        return "no scores yet" if run["kind"] == "exact" else "no finished episodes"
    tasks = format_count(run["tasks"], f"{'selected ' * bool(run.get('task_selection'))}{run['split']} task")
    scores = "exact scores" if run["kind"] == "exact" else format_count(run["episodes"], "episode")
    return f"{scores} of {tasks} in {format_count(run['clusters'], run['cluster_unit'])}"


def describe_incomplete_run(run: Entry) -> str:
    """Describe what is missing from an incomplete run."""
    if run["kind"] == "probe":
        return f"{run['answered']:,} of {run['questions']:,} questions are answered; only they are scored."
    if run["kind"] == "exact":
        return "It has no scores until the policy has answered for every state that it reaches."
    if run.get("stopped_by") == "max_tokens_total":
        return (
            f"Stopped by --max-tokens-total: {run['episodes']:,} of its {run['finished_episodes']:,} "
            "finished episodes are scored; the others would bias the score towards short episodes."
        )
    low, high = run["final_success_range"]
    return (
        f"{run['episodes']:,} of {run['planned_episodes']:,} episodes are finished; only they are scored. "
        f"The whole run's success will be between {low:.1%} and {high:.1%}."
        + " It is not pooled with other seeds."
        * bool(run["labels"])
    )


def describe_comparison(comparison: Entry) -> str:
    """Describe the tasks and seeds of a paired comparison."""
    if not comparison["tasks"]:
        return "not compared: they share no task of one suite and world code"
    counts = "more reward on {better:,} and less on {worse:,} of the {tasks:,} tasks that both played"
    seeds = comparison["seeds"], comparison["baseline_seeds"]
    seed_counts = f", {format_count(seeds[0], 'seed')} against {seeds[1]}" if max(seeds) > 1 else ""
    return counts.format(**comparison) + seed_counts


def describe_missing_comparisons(report: Entry) -> str:
    """Explain why `report` has no paired comparison."""
    if len(report["runs"]) < 2:
        return f"a paired comparison needs two runs, got {len(report['runs'])}"
    if len({(run["suite_digest"], run["world_sha256"], run["split"]) for run in report["runs"]}) > 1:
        return "no two methods played the same split of one suite, so they share no task"
    if not all(run["complete"] for run in report["runs"]):
        return "fewer than two methods have a complete run"
    return "the runs are seeds or checkpoints of one method, and only different methods are paired"


def describe_gap(gap: Entry) -> str:
    """Describe the two sides of a generalisation gap, and their overlap."""
    description = f"{format_dataset(gap['from'])} minus {format_dataset(gap['to'])}"
    if overlap := gap.get("overlap"):
        description += (
            f" ({overlap['tasks']:,} of {format_count(overlap['total'], 'task')} and "
            f"{overlap['scenes']:,} of their scenes are in {gap['from']['suite']} train)"
        )
    return description + "; no reward gap, because the reward scales differ" * ("reward" not in gap)


def format_model(entry: Entry) -> str:
    """Return the method of `entry`, with its training step if it has one."""
    return entry["method"] if entry["step"] is None else f"{entry['method']}, step {entry['step']:,}"


def list_totals(run: Entry) -> list[tuple[str, str]]:
    """List the (label, value) pairs of the run's statistics that have no interval."""
    optimal_reward = " to ".join(dict.fromkeys(f"{bound:.3f}" for bound in run["optimal_reward_range"] or ()))
    unit = "state" if run["kind"] == "exact" else "turn"
    counts = ("states", "cut_off_replies", "prompt_tokens", "completion_tokens")
    totals = [("best possible reward", optimal_reward)] if optimal_reward else []
    for cause, count in run["invalid_causes"].items():
        totals.append((f"invalid: {CAUSES[cause]}", format_count(count, unit)))
    return totals + [(format_label(name), f"{run[name]:,}") for name in counts if run.get(name)]


def list_run_notes(run: Entry) -> list[str]:
    """List the caveats that apply to the run's estimates."""
    notes = [f"A win here means {run['success_means']}."] if run["success_means"] else []
    if run.get("task_selection"):
        notes.append("The tasks were chosen with --task-ids, so these are not scores of the split.")
    if run["unproved_tasks"]:
        notes.append(
            f"No shortest win is proved for {format_count(run['unproved_tasks'], 'task')}. "
            "Regret and steps over optimal leave those out."
        )
    if "regret" in run["estimates"] and (run["prompting"] or {}).get("view") == "egocentric":
        notes.append("The policy saw only part of the board. The optimum is that of one who knows all of it.")
    if unfinished_count := run.get("unfinished_episodes"):
        notes.append(
            f"{unfinished_count:,} of the episodes stop before their end. They count as not won, "
            "and their remaining steps earn the lowest possible return."
        )
    if reason := run.get("no_failures_reason"):
        notes.append(f"There is no failure analysis: {reason}.")
    if run["kind"] == "exact" and run["episodes"]:
        notes.append("Each task's score has no sampling noise. The intervals are for the choice of tasks.")
    return notes


def list_grade_notes(grades: Entry) -> list[str]:
    """List the reasons why credit grades are missing or may mislead."""
    methods = [pair for grade in grades["targets"].values() for pair in grade["methods"].items()]
    reasons: dict[str, list[str]] = {}
    for name, scores in methods:
        if reason := scores["too_few"] or scores["undefined"]:
            reasons.setdefault(reason, []).append(name)
    notes = [f"No aim for {', '.join(names)}: {reason}." for reason, names in reasons.items()]
    if grades["targets"] and not methods:
        notes.append("There is nothing to grade: the baselines need at least two rollouts of a task.")
    if grades.get("no_policy_target"):
        notes.append(f"There is no grade against the policy's own advantage: {grades['no_policy_target']}")
    return notes + [grades["warning"]] * bool(grades["warning"])
