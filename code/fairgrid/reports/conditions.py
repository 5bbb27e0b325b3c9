"""The conditions of an evaluation, and the setting line that states them in a paper."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import fairgrid
from fairgrid.evaluation.runs.log import RunSettings
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.reports.formatting import format_count
from fairgrid.suite.tasks import compute_sha256

HASH_DIGITS = 12  # of a hash
_COPIED_CONDITIONS = (
    "prompt",
    "policy_input",
    "policy_sha256",
    "sampling",
    "seed",
    "protocol",
    "world_sha256",
    "split",
)
DEFAULT_CONDITIONS: dict[str, Any] = {
    **dict.fromkeys(("prompt", "prompting", "grammar", "policy_input", "policy_sha256", "system_sha256")),
    **{"seed": None, "revision": None, "fairgrid": fairgrid.__version__},
    **{name: {} for name in ("sampling", "env_args", "invalid_causes")},
    **dict.fromkeys(("cut_off_replies", "prompt_tokens", "completion_tokens"), 0),
}


def get_conditions(settings: RunSettings) -> dict[str, Any]:
    """Return the conditions in `settings` as keys of a report entry."""
    conditions = settings.conditions
    prompting = conditions.prompting
    return {
        **{name: getattr(conditions, name) for name in _COPIED_CONDITIONS},
        "prompting": prompting.to_dict(),
        "grammar": prompting.grammar,
        "system_sha256": prompting.system and compute_sha256(prompting.system.encode()),
        "asked": conditions.questions,
        "env_args": settings.suite.arguments,
        "revision": settings.suite.revision,
        "rollouts": settings.rollouts,
        "fairgrid": settings.fairgrid,
    }


def get_evaluation_settings(entry: Mapping[str, Any]) -> dict[tuple[str, str], str]:
    """Return the settings that runs must share to be pooled, or to form a generalisation gap.

    The suite, the split, the policy's weights and the random seeds are excluded.

    Args:
        entry: A run of a report.

    Returns:
        Each value as text, keyed by namespace and name. Empty for a trajectory file, which records none.
    """
    if not entry["prompt"]:
        return {}
    system_sha256 = entry["system_sha256"]
    conditions = {
        "prompt": entry["prompt"],  # the version string encodes every Prompting field not listed here
        "grammar": entry["grammar"],
        "tag": entry["prompting"]["tag"],
        "system": system_sha256 and system_sha256[:HASH_DIGITS],
        "kind": entry["kind"],
        "policy_input": entry["policy_input"],
    }
    sampling = {name: value for name, value in entry["sampling"].items() if name != "seed"}
    return {
        (namespace, name): _format_setting(value)
        for namespace, values in (("condition", conditions), ("sampling", sampling))
        for name, value in values.items()
        if value is not None
    }


def _format_setting(value: Any) -> str:
    """Format a setting so that equal values, such as 1 and 1.0, give equal text."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return _format_json(value) if isinstance(value, dict | list) else str(value)


def format_setting_line(entry: dict[str, Any]) -> str:
    """Describe everything needed to reproduce a run except the policy itself, without local paths."""
    parts = _list_shared_parts(entry)
    if entry["prompt"]:
        weights = f" (SHA-256 {entry['policy_sha256'][:HASH_DIGITS]})" if entry["policy_sha256"] else ""
        parts += [f"policy {_strip_directories(entry['policy'])}{weights}"]
        parts += [f"seed {entry['seed']}"] * (entry["kind"] != "exact")
    return "; ".join(parts)


def format_pooled_setting_line(runs: Sequence[dict[str, Any]], seed_count: int) -> str:
    """Describe the settings of a method's seeds, without their weights, listing each variant."""
    lines = dict.fromkeys("; ".join(_list_shared_parts(run)) for run in runs)
    return f"{' | '.join(lines)}; {format_count(seed_count, 'training seed')}"


def _list_shared_parts(entry: dict[str, Any]) -> list[str]:
    suite = [f"digest {entry['suite_digest'][:HASH_DIGITS]}", entry["protocol"]]
    if entry["world_sha256"]:
        suite.append(f"world code SHA-256 {entry['world_sha256'][:HASH_DIGITS]}")
    suite += [f"revision {entry['revision']}"] * bool(entry["revision"])
    suite += [f"arguments {_format_json(entry['env_args'])}"] * bool(entry["env_args"])
    parts = [f"fairgrid {entry['fairgrid']}", f"suite {entry['suite']} ({', '.join(suite)})"]
    parts.append(_describe_tasks(entry))
    if entry["prompt"]:
        parts.append(_describe_prompt(entry))
    return parts + [f"sampling {_format_json(entry['sampling'])}"] * bool(entry["sampling"])


def _describe_tasks(entry: dict[str, Any]) -> str:
    if entry["kind"] == "probe":
        questions = format_count(entry["questions"], "probe question")
        return f"{questions} on {entry['split']} tasks, {_format_json(entry['asked'])}"
    if entry["kind"] == "trajectories":
        tasks = format_count(entry["tasks"], f"{entry['split']} task")
        return f"{format_count(entry['episodes'], 'episode')} of {tasks}"
    planned = entry["planned_episodes"] // entry["rollouts"]
    tasks = f"{planned:,} of {format_count(entry['split_tasks'], entry['split'] + ' task')}"
    if selection := entry.get("task_selection"):
        tasks = (
            f"{format_count(planned, f'selected {entry["split"]} task')} (SHA-256 {selection[:HASH_DIGITS]})"
        )
    rollouts = format_count(entry["rollouts"], "rollout")
    scoring = "scored exactly" if entry["kind"] == "exact" else f"{rollouts} each"
    return f"{tasks}, {scoring}" + ("" if entry["complete"] else ", INCOMPLETE")


def _describe_prompt(entry: dict[str, Any]) -> str:
    details = [f"grammar {entry['grammar']}"]
    details += [f"tag {entry['prompting']['tag']}"] * (entry["prompting"]["tag"] != Prompting().tag)
    if entry["system_sha256"]:
        details.append(f"system prompt SHA-256 {entry['system_sha256'][:HASH_DIGITS]}")
    details += ["given to a function that may have changed it"] * (entry["policy_input"] == "own")
    return f"prompt {entry['prompt']} ({', '.join(details)})"


def _strip_directories(policy: str) -> str:
    """Return the last component of a local path, which could identify the user. Hub ids are kept."""
    is_local = policy.startswith(("/", "~", ".")) or policy[1:3] == ":\\"
    return policy.replace("\\", "/").rstrip("/").rpartition("/")[2] if is_local else policy


def _format_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)
