"""Building the settings that a new run stores in run.json."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import PureWindowsPath
from typing import Any

import msgspec

import fairgrid
from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import Policy, sanitize_text
from fairgrid.evaluation.policies.credentials import get_environment_keys
from fairgrid.evaluation.runs import log as run_log
from fairgrid.evaluation.runs.log import FORMAT, SETTINGS_FILE, Conditions, Labels, RunSettings, SuiteSource
from fairgrid.files import convert_to_type
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import compute_sha256
from fairgrid.validation import validate_float


def build_settings(
    kind: run_log.RunKind,
    source: SuiteSource,
    suite: Suite,
    split: str,
    policy: Policy,
    prompting: Prompting,
    *,
    seed: int,
    tasks: int,
    system_prompt: str,
    rollouts: int = 1,
    labels: Mapping[str, Any] | None = None,
    prompt_version: str | None = None,
    questions: Mapping[str, Any] | None = None,
    first_prompt: Prompt | None = None,
) -> RunSettings:
    """Return the settings of a run, or raise InputError if a label is invalid or a value holds an API key."""
    conditions = Conditions(
        suite_digest=suite.digest,
        protocol=suite.world.protocol,
        split="train" if split == "train" else "validation",
        policy=redact_directory(policy.name),
        policy_sha256=policy.sha256,
        policy_input=policy.input_kind,
        model=policy.model and redact_directory(policy.model),
        sampling=dict(policy.sampling),
        prompt=prompt_version or prompting.version,
        prompting=prompting,
        system_prompt=system_prompt,
        seed=seed,
        questions=dict(questions or {}),
        world_sha256=suite.world.code_sha256,
    )
    labels = _validate_labels(labels or {})
    _reject_api_keys(
        policy,
        sampling=conditions.sampling,
        model=conditions.model,
        labels=labels,
        system=prompting.system,
        env_args=source.arguments,
    )
    messages = first_prompt.messages("transformers") if first_prompt else []
    version, server = fairgrid.__version__, policy.server
    return RunSettings(FORMAT, version, kind, source, conditions, tasks, rollouts, server, labels, messages)


def _reject_api_keys(policy: Policy, **values: Any) -> None:
    """Raise InputError, omitting the value, if one contains a key of `policy` or of the environment."""
    keys = [msgspec.json.encode(key)[1:-1] for key in (*policy.get_keys(), *get_environment_keys())]
    for name, value in values.items():
        if any(key in msgspec.json.encode(value) for key in keys):
            raise InputError(
                f"{name} contains an API key, and would be stored in {SETTINGS_FILE}; remove the key"
            )


def redact_directory(name: str) -> str:
    """Replace the directory in a policy or model name with a hash, if it can identify the user.

    The hash keeps `/a/final` and `/b/final` distinct. The function is idempotent.

    Args:
        name: A policy or model name. It is unchanged unless it is a path that is absolute or starts with
            "~" or "..".

    Returns:
        For example "...1f0c9a2e/policy.py:reply" for "/home/user/policy.py:reply".
    """
    path = PureWindowsPath(name)  # parses both separators and drive letters on every platform
    if len(path.parts) < 2 or not (path.root or path.parts[0] == ".." or name.startswith("~")):
        return name
    return f"...{compute_sha256(path.parent.as_posix().encode(errors='replace'))[:8]}/{path.name}"


def _validate_labels(labels: Mapping[str, Any]) -> Labels:
    validated: Labels = {}
    for name, value in convert_to_type(labels, dict[str, Any], "labels").items():
        if isinstance(value, str):
            validated[name] = sanitize_text(value)
        elif isinstance(value, Integral) and abs(int(value)) < 2**63:
            validated[name] = int(value)
        elif isinstance(value, Real) and not isinstance(value, Integral) and math.isfinite(value):
            validated[name] = float(value)
        else:
            raise InputError(f"labels[{name!r}] must be a string or a finite number, got {value!r:.60}")
    validate_float("labels['step']", validated.get("step", 0), 0)
    return validated
