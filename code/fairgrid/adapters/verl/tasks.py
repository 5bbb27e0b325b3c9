"""Writes the task files and the config of a verl run."""

import json
import os
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from fairgrid.adapters.verl.credit import NAME, resolve_method
from fairgrid.adapters.verl_tasks import parse_split_configs, write_task_file
from fairgrid.errors import InputError
from fairgrid.files import write_new_file
from fairgrid.suite.mixture import SuitesLike, parse_weights
from fairgrid.suite.shipped import DEFAULT_SUITE, list_shipped_suites
from fairgrid.suite.store import Suite


def write_tasks(
    output_directory: str | os.PathLike[str],
    suite: SuitesLike = DEFAULT_SUITE,
    method: str = "grpo",
    **options: Any,
) -> list[Path]:
    """Write `train.parquet`, `validation.parquet` and `fairgrid.yaml`, a config of verl's `main_ppo`.

    The training tasks of a mixture repeat by weight, and exclude the validation scenes of every member.

    Args:
        output_directory: The directory of the three files.
        suite: A shipped name, a directory, a Hub id, or a mixture as a list or dict.
        method: The name of a credit method, or "FILE.py:FUNCTION".
        **options: The settings in docs/trainers.md, without `split`. Give classes and policies by name.

    Returns:
        The paths of the three files.

    Raises:
        InputError: A setting is invalid or is not JSON data, or a file exists with different content.
        UnsupportedError: `method` needs data that verl does not give to an estimator.
    """
    directory = Path(output_directory).expanduser().resolve()
    configs = parse_split_configs(options | {"suite": suite}, "options")
    resolve_method(method, {})
    # Ray's processes need not share this working directory, so every path is absolute.
    settings = {
        "suite": {_resolve_suite_name(member): weight for member, weight in parse_weights(suite)},
        "revision": options.get("revision"),
        "env": _resolve_file_target(options.get("env")),
        "arguments": options.get("arguments", {}),
        "prompting": configs["train"].prompting.to_dict(),
        "advantage": _resolve_file_target(options.get("advantage")),
    }
    credit = {"method": _resolve_file_target(method), "options": {}}
    values = {"task_directory": str(directory), "credit": credit, NAME: settings}
    write_new_file(config_path := directory / f"{NAME}.yaml", _format_config(values).encode())
    return [*(write_task_file(directory, config, _build_columns) for config in configs.values()), config_path]


def _build_columns(suite: Suite, task_id: str) -> dict[str, Any]:
    # verl requires `prompt`, but the loop builds each turn's messages itself.
    return {"data_source": suite.name, "agent_name": NAME, "prompt": [{"role": "user", "content": ""}]}


def _resolve_suite_name(suite: Any) -> str:
    """Make the path of a suite directory absolute, and return a shipped name or a Hub id unchanged."""
    if not isinstance(suite, str | os.PathLike):
        raise InputError(f"suite must be a name or a directory, which verl's config can store, got {suite!r}")
    is_shipped = isinstance(suite, str) and suite.strip().lower() in list_shipped_suites()
    path = Path(suite).expanduser()
    return str(path.resolve() if path.is_dir() and not is_shipped else suite)


def _resolve_file_target(target: Any) -> Any:
    """Make the path in "FILE.py:NAME" absolute, and return any other value unchanged."""
    file, _, name = target.rpartition(":") if isinstance(target, str) else ("", "", "")
    return f"{Path(file.strip()).expanduser().resolve()}:{name}" if file.endswith(".py") else target


def _format_config(values: dict[str, Any]) -> str:
    """Return the shipped config, followed by the `values` that it refers to."""
    try:
        encoded = json.dumps(values)
    except TypeError as error:
        raise InputError(f"verl's config must be JSON data; give code as FILE.py:NAME ({error})") from error
    if "${" in encoded:
        raise InputError(f"settings must have no Hydra interpolation ('${{'), got {encoded}")
    template = resources.files(__package__).joinpath("config.yaml").read_text("utf-8")
    return f"{template}\n{yaml.safe_dump(json.loads(encoded), sort_keys=False, allow_unicode=True)}"
