"""Writes and checks Parquet files with PNG images, for the Hub's viewer and for plain `datasets`."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fairgrid.files import write_atomically
from fairgrid.gc_control import disable_gc
from fairgrid.hub.arrow import CompressedTable, build_task_table, get_row_schema, make_png_cell
from fairgrid.progress import make_progress_bar
from fairgrid.suite.split import Split
from fairgrid.suite.tasks import parse_task
from fairgrid.suite.workers import Workers, iter_chunks
from fairgrid.worlds.base import World

_ROW_GROUP_SIZE = 500  # streaming reads a row group at a time
_MAX_PAGE_ROWS = 100  # with the page index, a viewer reads only the pages of the rows that it shows
_VALUES_PER_BATCH = 2**16  # the default of 1,024 is less than one large board
# `datasets` infers the other columns. They cannot be declared: 3.6 and 4 serialize lists differently.
_FEATURES = {"huggingface": '{"info": {"features": {"image": {"_type": "Image"}}}}'}


@disable_gc()
def _build_png_table(world: World, lines: Sequence[bytes]) -> pa.Table:
    tasks = [parse_task(line, "a row") for line in lines]
    return build_task_table(world, tasks, make_png_cell, get_row_schema(world).with_metadata(_FEATURES))


def write_tables(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> int:
    """Write `tables` atomically as one Parquet file, and return its row count."""
    row_count = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        write_atomically(path) as file,
        pq.ParquetWriter(
            file,
            schema,
            compression="zstd",
            use_dictionary=False,  # after zstd, dictionaries save no space, and take a quarter of the time
            write_batch_size=_VALUES_PER_BATCH,
            write_page_index=True,
            max_rows_per_page=_MAX_PAGE_ROWS,
        ) as writer,
    ):
        for table in filter(len, tables):
            writer.write_table(table)
            row_count += len(table)
    return row_count


def _build_compressed_table(world: World, lines: Sequence[bytes]) -> CompressedTable:
    return CompressedTable(_build_png_table(world, lines))


def write_parquet(path: Path, world: World, split: Split, workers: Workers) -> None:
    """Render the tasks of `split` and write them to `path`."""
    chunks = iter_chunks(split.lines, _ROW_GROUP_SIZE)

    def iter_tables() -> Iterator[pa.Table]:
        for compressed in workers.map(_build_compressed_table, world, chunks):
            yield compressed.table
            bar.update(len(compressed.table))

    with make_progress_bar(f"Rendering {path.parent.name} {split.name}", len(split)) as bar:
        write_tables(path, get_row_schema(world).with_metadata(_FEATURES), iter_tables())


def _is_same_image(actual: Any, expected: dict[str, Any]) -> bool:
    """Compare two image cells by pixels, since another zlib may compress them to different bytes."""
    with suppress(OSError, KeyError, TypeError, ValueError, SyntaxError):
        first, second = (Image.open(io.BytesIO(cell["bytes"])) for cell in (actual, expected))
        return (first.mode, first.size) == (second.mode, second.size) and first.tobytes() == second.tobytes()
    return False


def _find_first_difference(world: World, chunk: tuple[int, Sequence[bytes], pa.Table]) -> str | None:
    start, lines, stored = chunk
    expected = _build_png_table(world, lines)
    for name in expected.column_names:
        if name not in stored.column_names:
            return f"has no column {name}"
        if not stored[name].equals(expected[name]):
            cells = zip(stored[name].to_pylist(), expected[name].to_pylist(), strict=True)
            for row_index, (actual, cell) in enumerate(cells, start):
                if actual != cell and not (name == "image" and _is_same_image(actual, cell)):
                    return f"row {row_index}: {name} differs from the suite's row"
    return None


def check_parquet(path: Path, world: World, split: Split, workers: Workers) -> Iterator[str]:
    """Yield an error message if the Parquet file, which plain `datasets` serves, differs from `split`."""

    def iter_stored_chunks(file: pq.ParquetFile) -> Iterator[tuple[int, Sequence[bytes], pa.Table]]:
        start = 0
        for batch in file.iter_batches(_ROW_GROUP_SIZE):
            yield start, split.lines[start : start + len(batch)], pa.Table.from_batches([batch])
            start += len(batch)

    try:
        with pq.ParquetFile(path) as file:
            differences = workers.map(_find_first_difference, world, iter_stored_chunks(file))
            if file.metadata.num_rows != len(split):
                yield f"{path}: has {file.metadata.num_rows:,} rows, but {split.path.name} has {len(split):,}"
            elif problem := next(filter(None, differences), None):
                yield f"{path}: {problem}"
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        yield f"{path}: not a readable Parquet file: {error}"
