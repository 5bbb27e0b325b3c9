"""Recognizes the DoorKey release, both as a shipped suite and in the layout of `zhangdw/minigrid`."""

import itertools
from contextlib import suppress
from pathlib import Path

from fairgrid.errors import InputError
from fairgrid.files import read_lines
from fairgrid.suite.manifest import MANIFEST, ROW_FILES, SPLITS, STAGING_DIRECTORY
from fairgrid.suite.release import EXPORT
from fairgrid.suite.shipped import DEFAULT_SUITE, find_release_root, get_release_root, list_shipped_suites
from fairgrid.suite.store import Suite
from fairgrid.suite.tasks import parse_task

_DOORKEY_PROTOCOL = "minigrid-doorkey-8x8-h64-v1"
_DOORKEY_DIGEST = "11847bb723489cb690acfd11c2c8d1d651f3360cbf17f9f899511712dd76b889"
_SAMPLED_LINE_COUNT = 16  # more than one, so that a file with a corrupt first line is still recognized


def load_doorkey_release() -> Suite | None:
    """Return the shipped `doorkey-8x8`, or None if this code is part of an export of another suite."""
    directory = list_shipped_suites()[DEFAULT_SUITE]
    suite = Suite(directory, DEFAULT_SUITE) if (directory / MANIFEST).exists() else None
    return suite if suite is not None and suite.digest == _DOORKEY_DIGEST else None


def has_doorkey_rows(path: Path) -> bool:
    """Return whether one of the first lines of `path` is a row of the DoorKey protocol."""
    with suppress(InputError):
        for _, line in itertools.islice(read_lines(path), _SAMPLED_LINE_COUNT):
            with suppress(InputError):
                if parse_task(line, "").metadata.get("protocol") == _DOORKEY_PROTOCOL:
                    return True
    return False


def is_published_layout(directory: Path) -> bool:
    """Return whether `directory` has DoorKey rows and is not a suite, an export or an unfinished build."""
    root = find_release_root(directory)
    if (directory / MANIFEST).exists() or (directory / STAGING_DIRECTORY).exists():
        return False
    if root and (root == get_release_root() or (root / EXPORT).exists()):
        return False
    return any(has_doorkey_rows(directory / ROW_FILES[name]) for name in SPLITS)
