"""The settings and the Parquet task files that verl and verl-agent have in common."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fairgrid.adapters.config import AdapterConfig, parse_adapter_config
from fairgrid.errors import InputError
from fairgrid.files import write_new_file
from fairgrid.suite.mixture import get_member
from fairgrid.suite.store import Suite


def parse_split_configs(options: Mapping[str, Any], location: str) -> dict[str, AdapterConfig]:
    """Validate settings that apply to both splits.

    Args:
        options: The settings in docs/trainers.md, without `split`.
        location: The name of `options`, for the error message.

    Returns:
        The config of "train", and that of "validation", which always uses the world's own rewards.

    Raises:
        InputError: `options` has a `split`, or an unknown or invalid setting.
    """
    if "split" in options:
        raise InputError(f"{location} must not set split, since both are used, got {options['split']!r}")
    train = parse_adapter_config({**options, "split": "train"})
    return {"train": train, "validation": dataclasses.replace(train, split="validation", advantage=None)}


def write_task_file(
    output_directory: str | os.PathLike[str],
    config: AdapterConfig,
    build_columns: Callable[[Suite, str], dict[str, Any]],
) -> Path:
    """Write `SPLIT.parquet`, with one row per entry of `config.epoch`.

    Args:
        output_directory: The directory of the file.
        config: The suite and the split.
        build_columns: Returns the trainer's own columns, given the suite that contains a task and its id.

    Returns:
        The path of the file.

    Raises:
        InputError: The file exists with different content.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    task_ids = config.tasks.task_ids
    rows = [
        build_columns(get_member(config.suite, task_id), task_id)
        | {"extra_info": {"split": config.split, "index": index}, "env_kwargs": {"task_id": task_id}}
        for index, task_id in enumerate(map(task_ids.__getitem__, config.epoch))
    ]
    # A plain list is the only encoding of this feature that old and new versions of `datasets` both read.
    features = {"images": [{"_type": "Image"}]} if rows and "images" in rows[0] else {}
    table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, sink := pa.BufferOutputStream())
    write_new_file(path := Path(output_directory) / f"{config.split}.parquet", sink.getvalue().to_pybytes())
    return path
