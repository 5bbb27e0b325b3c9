"""`repeat_run`: running an evaluation again from its run.json, which is untrusted input."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import Policy, format_excerpt
from fairgrid.evaluation.policies.endpoint import Endpoint
from fairgrid.evaluation.policies.local_model import LocalModel
from fairgrid.evaluation.policies.resolution import PolicyLike
from fairgrid.evaluation.runs.directory import list_changes
from fairgrid.evaluation.runs.log import SETTINGS_FILE, Conditions, RunSettings, read_settings
from fairgrid.evaluation.runs.plan import open_plan
from fairgrid.evaluation.runs.run import execute_plan
from fairgrid.evaluation.runs.session import OnStart
from fairgrid.evaluation.runs.tasks import get_suite_location, load_run_suite
from fairgrid.files import convert_to_type
from fairgrid.oracle.policy_names import parse_policy_name
from fairgrid.suite.locate import SuiteLike
from fairgrid.worlds.base import EnvLike

# Text in any other field could be a URL that a gateway forwards the key to, or a template that a server runs.
_TRUSTED_TEXT_FIELDS = ("stop", "reasoning_effort", "verbosity", "service_tier")
_REDACTED_PATH = re.compile(r"\.\.\.[0-9a-f]{8}/")  # see `redact_directory`


class _LocalSampling(msgspec.Struct):
    """`LocalModel.sampling`, whose keys are arguments of `LocalModel`."""

    choose: bool
    temperature: float
    dtype: str
    max_tokens: int | None = None
    processor_options: dict[str, Any] = {}


def repeat_run(
    run: str | os.PathLike[str],
    *,
    policy: PolicyLike | None = None,
    hf: str | os.PathLike[str] | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    sampling: Mapping[str, Any] | None = None,
    suite: SuiteLike | None = None,
    env: EnvLike | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    concurrency: int | None = None,
    dry_run: bool = False,
    max_tokens_total: int | None = None,
    on_start: OnStart | None = None,
) -> dict[str, Any]:
    """Evaluate again with the tasks, policy, prompt, sampling arguments, seed and labels of a run.json.

    Code and server addresses come only from the arguments and the environment, never from the file.

    Args:
        run: A run directory of `run_eval`, or its run.json. No other file of the run is needed.
        policy: The policy, as for `run_eval`. It is required if the run evaluated a function.
        hf: The directory or Hub id of a local model that has moved.
        base_url: The URL of an endpoint; by default OPENAI_BASE_URL.
        api_key: The key of an endpoint; by default OPENAI_API_KEY.
        sampling: The logged request fields or processor options that contain text, other than `stop`,
            `reasoning_effort`, `verbosity` and `service_tier`. They are used only if they are repeated here.
        suite: The suite, if it has moved.
        env: The class that a hosted world may run, or its "FILE.py:Class".
        out: See `run_eval`.
        resume: See `run_eval`.
        concurrency: See `run_eval`.
        dry_run: See `run_eval`.
        max_tokens_total: See `run_eval`.
        on_start: See `run_eval`.

    Returns:
        The same as `run_eval`.

    Raises:
        InputError: A required argument is missing, or a condition differs from the logged one, such as the
            hash of the policy's code or weights.
        IncompleteRunError: See `run_eval`.
    """
    path = Path(run).expanduser()
    directory = path.parent if path.is_file() else path
    stored = read_settings(directory, path.name if path.is_file() else SETTINGS_FILE)
    conditions = stored.conditions
    if stored.kind == "probe":
        raise InputError(f"{path}: kind must be 'episodes' or 'exact', got 'probe'; use `fairgrid probe`")
    options = {"hf": hf, "base_url": base_url, "api_key": api_key, "sampling": sampling or None}
    _reject_unused_options(conditions.policy if policy is None else None, options)
    loaded_suite, source = load_run_suite(directory, stored, suite, env), stored.suite
    if suite is not None or source.location.startswith("./"):  # it was relative to the original run
        source = msgspec.structs.replace(source, location=get_suite_location(loaded_suite, loaded_suite))
    if policy is None:
        policy = _restore_policy(stored, path, hf, base_url, api_key, sampling or {})
    with open_plan(
        loaded_suite,
        source,
        policy,
        stored.prompting,
        exact=stored.kind == "exact",
        split=conditions.split,
        tasks=stored.tasks,
        task_ids=stored.task_ids,
        rollouts=stored.rollouts,
        seed=conditions.seed,
        labels=stored.labels,
    ) as plan:
        if changes := list_changes(stored, plan.settings, _get_ignored_conditions(conditions, plan.policy)):
            raise InputError(
                f"{path}: was run with another {', '.join(changes)}; use `fairgrid eval` for a different run"
            )
        return execute_plan(plan, out, resume, concurrency, dry_run, max_tokens_total, on_start)


def _reject_unused_options(logged_policy: str | None, options: Mapping[str, Any]) -> None:
    used_names = {"endpoint": ("base_url", "api_key", "sampling"), "local": ("hf", "sampling")}
    for name, value in options.items():
        if value is not None and name not in used_names.get(logged_policy or "", ()):
            reason = f"on a run of {logged_policy!r:.80}" if logged_policy else "together with policy"
            raise InputError(f"{name} has no effect {reason}")


def _get_ignored_conditions(conditions: Conditions, policy: Policy) -> tuple[str, ...]:
    """Return the conditions that hold a path, if a hash identifies the policy wherever it is."""
    if conditions.policy_sha256:
        return "policy", "model"
    return ("policy",) if conditions.policy_input == policy.input_kind == "own" else ()


def _restore_policy(
    stored: RunSettings,
    path: Path,
    hf: str | os.PathLike[str] | None,
    base_url: str | None,
    api_key: str | None,
    sampling: Mapping[str, Any],
) -> PolicyLike:
    """Return the logged policy, or raise InputError if only the log names its code or server."""
    conditions, model = stored.conditions, stored.conditions.model or ""
    if conditions.policy == "endpoint":
        if not (base_url or os.environ.get("OPENAI_BASE_URL")):
            raise InputError(
                f"{path}: the server in a log ({format_excerpt(stored.server or 'none', 80)}) is never "
                "contacted; pass --base-url (base_url=), or set OPENAI_BASE_URL"
            )
        fields = _merge_sampling(conditions.sampling, sampling, path)
        return Endpoint(model, base_url, fields, api_key, choose=stored.prompting.choose)
    if conditions.policy == "local":
        if hf is None and _REDACTED_PATH.match(model):
            raise InputError(f"{path}: does not record the directory of {model!r:.80}; pass it with --hf")
        logged = convert_to_type(conditions.sampling, _LocalSampling, f"{path}: sampling")
        logged.processor_options = _merge_sampling(logged.processor_options, sampling, path)
        return LocalModel(hf or model, seed=conditions.seed, **msgspec.structs.asdict(logged))
    if conditions.policy_input == "state" and parse_policy_name(conditions.policy).kind != "callable":
        return conditions.policy
    raise InputError(
        f"{path}: code that only a log names is never run. If you trust {conditions.policy!r:.120}, pass it "
        "with --policy (policy=)"
    )


def _merge_sampling(logged: Mapping[str, Any], confirmed: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return `logged` with `confirmed`, or raise InputError if an untrusted field is only in `logged`."""
    trusted_names = {*confirmed, *_TRUSTED_TEXT_FIELDS}
    if names := [name for name in logged if name not in trusted_names and _contains_text(logged[name])]:
        raise InputError(
            f"{path}: the sampling arguments {names!r:.200} contain text, which could name a server or code. "
            "If you trust their values, repeat them with --sampling-args (sampling=)"
        )
    return {**logged, **confirmed}


def _contains_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_contains_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)
