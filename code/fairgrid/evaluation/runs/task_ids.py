"""Reading and resolving the `task_ids` argument, which selects the tasks of a run."""

import codecs
import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from fairgrid.errors import InputError, LimitError
from fairgrid.files import parse_json
from fairgrid.suite.split import Split

TaskIdsLike = Iterable[str] | str | os.PathLike[str]
MAX_FILE_BYTES = 2**28
_ID_COLUMN = "task_id"


class _TaskRow(msgspec.Struct):
    task_id: str


def resolve_task_ids(split: Split, task_ids: TaskIdsLike | None) -> list[str] | None:
    """Expand task ids or unique prefixes to full ids.

    Args:
        split: The split that must contain every task.
        task_ids: The ids, the path of a file that lists them, or None.

    Returns:
        The distinct ids in sorted order, or None if `task_ids` is None or covers all of `split`.

    Raises:
        InputError: There is no id, or one is unknown or ambiguous.
        LimitError: The file is larger than `MAX_FILE_BYTES`.
    """
    if task_ids is None:
        return None
    entries: Iterable[tuple[str, Any]]
    if isinstance(task_ids, str | os.PathLike):
        name, entries = os.fspath(task_ids), _read_entries(Path(task_ids).expanduser())
    else:
        name, entries = "task_ids", ((f"task_ids[{index}]", each) for index, each in enumerate(task_ids))
    indexes = set[int]()
    for location, prefix in entries:
        try:
            indexes.add(split.get_index(prefix))
        except InputError as error:
            raise InputError(f"{location}: {error!s:.400}") from error
    if not indexes:
        raise InputError(f"{name}: expected at least one task id, got none")
    return None if len(indexes) == len(split) else [split.task_ids[index] for index in sorted(indexes)]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:  # it may be a pipe, whose size is 0
            is_too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            content = b"" if is_too_large else file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    if is_too_large or len(content) > MAX_FILE_BYTES:
        raise LimitError(f"{path}: is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell redirects
    return content.decode("utf-16" if is_utf16 else "utf-8", "replace").replace("\ufeff", "")


def _read_entries(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each id in a plain list, a CSV or TSV table, or a JSON file."""
    text = _read_text(path)
    if text.lstrip().startswith("["):
        prefixes = parse_json(text.encode(), str(path), list[str])
        yield from ((f"{path}[{index}]", prefix) for index, prefix in enumerate(prefixes))
        return
    header: list[str] | None = None
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        location = f"{path}:{line_number}"
        if not (first_character := line.lstrip()[:1]) or first_character == "#":
            continue
        if first_character == "{":
            yield location, parse_json(line.encode(), location, _TaskRow).task_id
            continue
        cells = _split_cells(line if header else _strip_comment(line), location)
        if header is None and _ID_COLUMN in cells:
            header = cells
        elif header and any(cells):
            if not (prefix := dict(zip(header, cells, strict=False)).get(_ID_COLUMN)):
                raise InputError(f"{location}: expected a value in the {_ID_COLUMN} column, got none")
            yield location, prefix
        elif len(prefixes := list(filter(None, cells))) > 1:
            raise InputError(f"{location}: expected one id or a header with {_ID_COLUMN}, got {line!r:.80}")
        elif prefixes:
            yield location, prefixes[0]


def _strip_comment(line: str) -> str:
    return re.split(r"\s#", line, maxsplit=1)[0]


def _split_cells(line: str, location: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=max(",\t;", key=line.count)))
    except csv.Error as error:
        raise InputError(f"{location}: {error}") from error
    return [cell.strip().strip("'\"").lower() for cell in cells]
