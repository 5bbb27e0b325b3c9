"""Tolerant reading of JSON and JSON Lines files, and atomic writes."""

import codecs
import os
import platform
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import platformdirs
from isal import igzip, isal_zlib

from fairgrid.errors import InputError, LimitError

MAX_LINE_BYTES = 16 * 2**20
_LOCK_TIMEOUT_SECONDS = 30
# A partial file's name includes its writer's host and pid, so that stale ones can be detected.
_HOST_HASH = f"{zlib.crc32(platform.node().encode()):08x}"
_PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{8}(?:_([0-9a-f]{8})_(\d{1,9}))?\.partial")


def get_cache_directory() -> Path:
    """Return the cache of compiled code, tiles and derived suites. It is always safe to delete."""
    return Path(os.environ.get("FAIRGRID_CACHE") or platformdirs.user_cache_dir("fairgrid"))


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _remove_path(partial_path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(partial_path) if partial_path.is_dir() else partial_path.unlink()


@contextmanager
def stage_path(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path for the file or directory that will become `path`.

    Stale partial files of killed writers in the same directory are removed first. A partial name without a
    host and pid is from fairgrid 0.1, and is always stale.

    Yields:
        The temporary path. Anything still there when the block ends is removed.

    Raises:
        OSError: The block raised it. Its `filename` is `path` instead of the temporary path.
    """
    for other_path in path.parent.glob(".*.partial"):
        if match := _PARTIAL_NAME.fullmatch(other_path.name):
            host, pid = match.groups()
            if not host or (host == _HOST_HASH and not _is_running(int(pid))):
                _remove_path(other_path)
    partial_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}_{_HOST_HASH}_{os.getpid()}.partial")
    try:
        yield partial_path
    except OSError as error:
        error.filename = error.filename if error.filename not in (None, str(partial_path)) else str(path)
        raise
    finally:
        _remove_path(partial_path)


@contextmanager
def _open_synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only if the block raises no exception."""
    with stage_path(path) as partial_path:
        with _open_synced(partial_path) as file:
            yield file
        partial_path.replace(path)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, replacing any existing file."""
    with write_atomically(path) as file:
        file.write(content)


@contextmanager
def stage_output(
    path: Path, check_conflicts: Callable[[], None], staging_directory: Path | None = None
) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` unless a concurrent writer has created a conflict.

    Args:
        path: The output file or directory.
        check_conflicts: Raises if `path` must not be written. It is called before the block, and again
            under the lock of the parent directory, immediately before the rename.
        staging_directory: The directory of the temporary path, created if missing. The default is the parent
            of `path`; with any other, that parent must exist when the block ends.

    Yields:
        The temporary path.

    Raises:
        InputError: The lock was not released within the timeout.
    """
    import filelock

    check_conflicts()
    staging_directory = staging_directory or path.parent
    staging_directory.mkdir(parents=True, exist_ok=True)
    with stage_path(staging_directory / path.name) as partial_path:
        yield partial_path
        lock_path = path.with_name(".fairgrid-rename.lock")
        try:
            # Unlike FileLock, it leaves no file in the user's directory.
            with filelock.SoftFileLock(lock_path, timeout=_LOCK_TIMEOUT_SECONDS):
                check_conflicts()
                partial_path.replace(path)
        except filelock.Timeout as error:
            raise InputError(
                f"{lock_path}: still locked after {_LOCK_TIMEOUT_SECONDS} s; delete it if no other process "
                "is writing to that directory"
            ) from error


def write_new_file(path: Path, content: bytes) -> None:
    """Write `content` atomically, or raise InputError if `path` exists with different content."""

    def check_conflicts() -> None:
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path}: already exists; remove it or choose another name")

    with stage_output(path, check_conflicts) as partial_path, _open_synced(partial_path) as file:
        file.write(content)


def read_lines(path: Path, limit: int = MAX_LINE_BYTES) -> Iterator[tuple[int, bytes]]:
    """Yield (1-based line number, stripped line) for each non-blank line of a UTF-8 or .gz file."""
    line_number = 0
    try:
        with igzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            while line := file.readline(limit + 1):
                line_number += 1
                if len(line) > limit:
                    raise LimitError(
                        f"{path}:{line_number}: the line is longer than the limit of {limit:,} bytes"
                    )
                if line := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield line_number, line
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except (EOFError, isal_zlib.error) as error:  # type: ignore[misc]  # its stub lacks `type[]`
        raise InputError(f"{path}:{line_number + 1}: {error}") from error


def parse_json(text: bytes | msgspec.Raw, location: str, target_type: Any = Any) -> Any:
    """Decode JSON as `target_type`. `location` (a file and line, or an option) prefixes any error."""
    try:
        return msgspec.json.decode(text, type=target_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{location}: {error}") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{location}: not UTF-8 JSON: {error}") from error


def convert_to_type(value: Any, target_type: Any, location: str) -> Any:
    """Convert decoded JSON data to `target_type`. `location` prefixes any error."""
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{location}: {error}") from error


def read_json(path: Path, target_type: Any = Any) -> Any:
    """Read a JSON file as `target_type`, ignoring a byte-order mark."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    return parse_json(text.removeprefix(codecs.BOM_UTF8), str(path), target_type)


def encode_pretty_json(value: Any) -> bytes:
    """Encode `value` in the format of all small JSON outputs: sorted keys, indented, with a final newline."""
    return msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=2) + b"\n"
