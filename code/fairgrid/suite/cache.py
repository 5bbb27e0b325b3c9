"""The cache of suites that are built on demand."""

import getpass
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from fairgrid.errors import InputError
from fairgrid.files import get_cache_directory, read_json
from fairgrid.suite.checksums import check_checksums
from fairgrid.suite.manifest import MANIFEST, Manifest
from fairgrid.suite.provenance import compute_code_digest
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import compute_sha256
from fairgrid.worlds.base import encode_canonical_json

_CACHE_SUBDIRECTORY = "derived"


def _is_writable(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory):
            return True
    return False


def _create_fallback_cache() -> Path:
    """Create a private temporary directory that all of a user's processes share, so that only one builds."""
    has_uid = hasattr(os, "getuid")
    directory = Path(tempfile.gettempdir(), f"fairgrid-{os.getuid() if has_uid else getpass.getuser()}")
    directory.mkdir(0o700, exist_ok=True)
    if has_uid and directory.lstat().st_uid != os.getuid():
        return Path(tempfile.mkdtemp(prefix="fairgrid-"))
    return directory


def _is_intact(directory: Path) -> bool:
    return not any(check_checksums(directory, [MANIFEST]))


def load_cached_suite(inputs: Any, name: str, write_suite: Callable[[Path], object]) -> Suite:
    """Open a cached suite, building it first if it is missing or corrupt.

    Args:
        inputs: JSON data that, together with fairgrid's source code, determines the suite.
        name: The name of the returned suite.
        write_suite: Writes the suite to the directory that it is given.

    Returns:
        The suite.
    """
    key = compute_sha256(encode_canonical_json([compute_code_digest(), inputs]))[:32]
    directory = get_cache_directory() / _CACHE_SUBDIRECTORY / key
    if not _is_intact(directory):
        if not _is_writable(directory.parent):
            directory = _create_fallback_cache() / key
        # All ranks of a trainer call this at once: one builds while the others wait.
        with filelock.FileLock(directory.with_suffix(".lock")):
            if not _is_intact(directory):
                shutil.rmtree(directory, ignore_errors=True)
                write_suite(directory)
    return Suite(directory, name)


def find_cached_suites(digest: str) -> Iterator[Path]:
    """Yield the directories of intact cached suites with this `digest`, from any version of the code."""
    for path in sorted((get_cache_directory() / _CACHE_SUBDIRECTORY).glob(f"*/{MANIFEST}")):
        with suppress(InputError):
            if read_json(path, Manifest).digest == digest and _is_intact(path.parent):
                yield path.parent
