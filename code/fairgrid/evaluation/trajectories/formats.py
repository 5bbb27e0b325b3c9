"""Reading episodes from JSON Lines, a JSON document, Parquet, a directory of these, or rows in memory."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from fairgrid.errors import InputError, LimitError
from fairgrid.evaluation.runs.log import MAX_EPISODE_BYTES
from fairgrid.files import convert_to_type, parse_json, read_lines
from fairgrid.oracle.layouts import LAYOUT_FIELDS, MESSAGE_FIELDS, check_row_layout
from fairgrid.oracle.trajectories import iter_table_rows

RESERVED_FIELDS = ("task_id", "actions", "group", "rollout")
_PARQUET_SUFFIXES = (".parquet", ".pq")
# In order of precedence: a JSON file beside Parquet or JSON Lines files is metadata.
_SHARD_SUFFIXES = (_PARQUET_SUFFIXES, (".jsonl", ".jsonl.gz"), (".json", ".json.gz"))
# The first line of a JSON document: an array, an indented object, or a table stored by columns.
_DOCUMENT_START = re.compile(rb'\[|\{$|\{.*?"task_id"\s*:\s*[\[{]')
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_Defaults = Mapping[str, Any] | None  # fields that all rows share and omit, such as partition keys


class RawEpisode(NamedTuple):
    """An episode before validation."""

    location: str  # the file and line or row, for error messages
    task_id: Any
    actions: Any
    credit: Any
    group: Any
    layout_fields: Mapping[str, Any]  # holds at least the row's LAYOUT_FIELDS


def make_line_type(credit_field: str, *extra_fields: Any) -> type:
    """Return the msgspec type of an episode line, whose `credit` is read from `credit_field`."""
    fields = [
        ("task_id", str),
        ("actions", list[str | int | float | None]),
        *extra_fields,
        ("credit", list[float] | None, None),
        ("group", str | int | float | None, None),
    ]
    return msgspec.defstruct("Line", fields, rename={"credit": credit_field}, gc=False)


def read_rows(rows: Any, name: str, credit_field: str, defaults: _Defaults = None) -> Iterator[RawEpisode]:
    """Yield an episode for each row of a table or an iterable. `name` labels it in error messages."""
    try:
        rows = iter_table_rows(rows)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    for index, row in enumerate(rows):
        if isinstance(row, Mapping) and defaults:
            row = {**defaults, **row}
        location = f"{name}: row {index}"
        check_row_layout(row, location)
        if not isinstance(row, Mapping) or "task_id" not in row or "actions" not in row:
            raise InputError(f"{location}: an episode needs `task_id` and `actions`, got {row!r:.80}")
        yield RawEpisode(
            location, row["task_id"], row["actions"], row.get(credit_field), row.get("group"), row
        )


def read_file(path: Path, credit_field: str, defaults: _Defaults = None) -> Iterator[RawEpisode]:
    """Yield the episodes of a Parquet, JSON or JSON Lines file."""
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        yield from read_rows(_iter_parquet_rows(path, credit_field), str(path), credit_field, defaults)
        return
    lines = read_lines(path, MAX_EPISODE_BYTES)
    if (first := next(lines, None)) is None:
        return
    lines = itertools.chain([first], lines)
    if _DOCUMENT_START.match(first[1]) and not _is_episode(first[1]):
        yield from read_rows(_parse_document(path, lines), str(path), credit_field, defaults)
    elif defaults:
        rows = (_parse_lenient_json(line, f"{path}:{number}") for number, line in lines)
        yield from read_rows(rows, str(path), credit_field, defaults)
    else:
        yield from _parse_lines(lines, str(path), credit_field)


def read_directory(directory: Path, credit_field: str) -> Iterator[RawEpisode]:
    """Yield the episodes of each file in natural order. A FIELD=VALUE subdirectory is a Hive partition."""
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    paths = [path for path in paths if not any(part.startswith((".", "_")) for part in path.parts)]
    by_format = ([path for path in paths if path.name.lower().endswith(each)] for each in _SHARD_SUFFIXES)
    if not (shards := next(filter(None, by_format), None)):
        raise InputError(f"{directory}: not a run directory, and it has no Parquet or JSON files")
    for shard in sorted(shards, key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(20), str(path))):
        pairs = (unquote(part).split("=", 1) for part in shard.parent.parts if "=" in part)
        fields = (*RESERVED_FIELDS, *LAYOUT_FIELDS)
        defaults = {name: value for name, value in pairs if name in fields and value != _NULL_PARTITION}
        yield from read_file(directory / shard, credit_field, defaults)


def _iter_parquet_rows(path: Path, credit_field: str) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            names, read_fields = file.schema_arrow.names, {*RESERVED_FIELDS, *LAYOUT_FIELDS, credit_field}
            if "actions" not in names:  # these large columns are read only to name the layout in the error
                read_fields |= {"action", *MESSAGE_FIELDS}
            columns = [name for name in names if name in read_fields]
            for batch in file.iter_batches(1024, columns=columns or None):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not a readable Parquet file: {error}") from error


def _parse_lenient_json(text: bytes, location: str) -> Any:
    """Parse JSON that may hold NaN and Infinity, which Python's `json` writes and msgspec rejects."""
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location}: not UTF-8 JSON: {error}") from error


def _is_episode(line: bytes) -> bool:
    try:
        row = _parse_lenient_json(line, "")
    except InputError:
        return False
    return isinstance(row, dict) and isinstance(row.get("task_id"), str)


def _parse_document(path: Path, lines: Iterator[tuple[int, bytes]]) -> Any:
    text, previous_number = bytearray(), 1
    for number, line in lines:
        text += b"\n" * (number - previous_number) + line  # blank lines keep an error's line number correct
        previous_number = number
        if len(text) > MAX_EPISODE_BYTES:
            raise LimitError(f"{path}: a JSON document must be at most 1 GiB; write one episode per line")
    return _parse_lenient_json(bytes(text), str(path))


def _parse_lines(lines: Iterator[tuple[int, bytes]], name: str, credit_field: str) -> Iterator[RawEpisode]:
    layout_fields = ((field, Any, None) for field in LAYOUT_FIELDS if field != credit_field)
    line_type = make_line_type(credit_field, *layout_fields)
    for number, line in lines:
        location = f"{name}:{number}"
        try:
            row = parse_json(line, location, line_type)
        except InputError:
            decoded = _parse_lenient_json(line, location)
            check_row_layout(decoded, location)
            row = convert_to_type(decoded, line_type, location)
        yield RawEpisode(
            location, row.task_id, row.actions, row.credit, row.group, msgspec.structs.asdict(row)
        )
