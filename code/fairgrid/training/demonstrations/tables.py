"""Builds the tables of demonstrations in worker processes, and writes them as Parquet files."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fairgrid.errors import InputError, LimitError
from fairgrid.files import stage_output
from fairgrid.hub.arrow import CompressedTable
from fairgrid.hub.parquet import write_tables
from fairgrid.progress import make_progress_bar, print_notice
from fairgrid.suite.workers import Workers, iter_chunks
from fairgrid.training.demonstrations.rows import DemonstrationConfig

_IMAGES_PER_TABLE = 128  # per episode step


def write_demonstrations(
    config: DemonstrationConfig, output_directory: Path, workers: int | None
) -> tuple[Path, int]:
    """Write `output_directory/SPLIT.parquet`, and return its path and row count."""
    path = output_directory / f"{config.split}.parquet"
    with stage_output(path, lambda: _check_conflicts(config, path)) as staged_path:
        row_count = write_tables(staged_path, config.schema, iter_tables(config, workers))
    return path, row_count


def _check_conflicts(config: DemonstrationConfig, path: Path) -> None:
    if path.exists():
        raise InputError(f"{path}: already exists; remove it or choose another directory")
    # Splits may differ in how they were sampled, but not in the meaning of their columns.
    split_metadata = {key: config.metadata[key] for key in ("split", "suite", "noise", "rollouts", "seed")}
    for other in path.parent.glob("*.parquet"):
        metadata = {}
        with suppress(pa.ArrowException, ValueError):
            metadata = json.loads((pq.read_schema(other).metadata or {}).get(b"fairgrid", "{}"))
        if isinstance(metadata.get("prompting"), dict):  # rows do not depend on how replies are parsed
            metadata["prompting"]["grammar"] = config.prompting.grammar
        if metadata | split_metadata != config.metadata:
            raise InputError(f"{other}: is not of this suite and settings; choose another directory")


def _build_compressed_table(config: DemonstrationConfig, indexes: Sequence[int]) -> CompressedTable:
    return CompressedTable(config.build_table(indexes))


def iter_tables(config: DemonstrationConfig, workers: int | None) -> Iterator[pa.Table]:
    """Yield the rows of all tasks in order, or raise LimitError if no task has exact values."""
    task_count, prompting = len(config.suite[config.split]), config.prompting
    images_per_step = (
        max(config.repeat_counts.values()) * config.rollouts * (1 + prompting.history + prompting.shots)
    )
    chunk_size = max(1, _IMAGES_PER_TABLE // images_per_step)
    included_count = 0
    with make_progress_bar("Demonstrating", task_count) as bar:
        for compressed in Workers(workers).map(
            _build_compressed_table, config, iter_chunks(range(task_count), chunk_size)
        ):
            yield compressed.table
            included_count += len(compressed.table["task_id"].unique())
            bar.update(min(chunk_size, task_count - bar.n))
    if not included_count:
        raise LimitError(f"no {config.split} task of {config.suite.name} has exact values to demonstrate")
    if included_count < task_count:
        print_notice(f"{task_count - included_count:,} of {task_count:,} tasks are omitted: no proved values")
