"""Resolves a shipped name, a directory or a Hub id to a suite."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from fairgrid.errors import CheckError, InputError
from fairgrid.suite.published import is_published_layout
from fairgrid.suite.release import list_release_suites, read_export
from fairgrid.suite.revision import check_revision
from fairgrid.suite.shipped import DATA_DIRECTORY, DEFAULT_SUITE, find_release_root, get_release_root
from fairgrid.suite.store import Suite
from fairgrid.worlds.base import EnvLike

SuiteLike = Suite | str | os.PathLike[str]

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")


class SuiteLocation(NamedTuple):
    """The directory and name of a suite."""

    directory: Path
    name: str
    root: Path | None  # the enclosing release tree, otherwise `directory`; None for a Hub id


def locate_suite(suite: str | os.PathLike[str], revision: str | None = None) -> SuiteLocation:
    """Resolve `suite` as a shipped name, a directory, or a Hub id if there is a `revision`, in that order."""
    if not isinstance(suite, str | os.PathLike):
        raise InputError(
            f"suite must be one suite name, directory path or Suite, got {type(suite).__name__} {suite!r:.80}"
        )
    shipped = list_release_suites(get_release_root())
    if isinstance(suite, str) and (name := suite.strip().lower()) in shipped:
        return SuiteLocation(shipped[name], name, get_release_root())
    directory = Path(suite).expanduser()
    if (directory / DATA_DIRECTORY).is_dir():
        root, export_manifest = directory.resolve(), read_export(directory)
        name = export_manifest.default if export_manifest else root.name
        return SuiteLocation(directory / DATA_DIRECTORY, name, root)
    if directory.is_dir():
        return SuiteLocation(directory, directory.resolve().name, find_release_root(directory) or directory)
    hub_id = _HUB_ID.fullmatch(suite.strip()) if isinstance(suite, str) else None
    if hub_id and revision:
        from fairgrid.suite.download import download_suite

        return SuiteLocation(*download_suite(hub_id[1], revision, hub_id[2] and hub_id[2].lower()), None)
    hint = "; a Hub id needs a revision, such as a commit SHA or main" if hub_id else ""
    raise InputError(f"{suite}: no such directory, and not a shipped suite ({', '.join(shipped)}){hint}")


def is_local_suite(suite: str) -> bool:
    """Return whether `suite` is a shipped name or a directory, as opposed to a Hub id."""
    shipped = list_release_suites(get_release_root())
    return suite.strip().lower() in shipped or Path(suite).expanduser().is_dir()


def _open_suite(suite: str | os.PathLike[str], revision: str | None) -> Suite:
    location = locate_suite(suite, revision)
    is_published = is_published_layout(location.directory)
    if revision is not None and location.root:
        for problem in check_revision(location.root, revision, has_checksums=not is_published):
            raise CheckError(problem)
    if not is_published:
        return Suite(location.directory, location.name)
    from fairgrid.suite.published_rows import open_published_dataset

    return open_published_dataset(location.directory)


def load_suite(
    suite: SuiteLike = DEFAULT_SUITE,
    *,
    revision: str | None = None,
    env: EnvLike | None = None,
    engine: str | None = None,
) -> Suite:
    """Open a suite: frozen tasks with a fixed split, as `suite["train"]` and `suite["validation"]`.

    Args:
        suite: A shipped name, a directory, or with `revision` a Hub id: OWNER/NAME or OWNER/NAME:CONFIG. The
            DoorKey dataset in its author's layout opens as `doorkey-8x8` after its rows are checked.
        revision: The commit, branch or tag of a Hub id. For a directory, the commit that it was downloaded
            from.
        env: The class that a hosted world may run, as a class or as "FILE.py:Class".
        engine: An alternative engine for the same tasks, if the world has one: "fast" for Memory Maze.

    Returns:
        The suite. Its rows are read and checked on first access.

    Raises:
        InputError: The suite does not exist, or one of its files has been modified.
        CheckError: The directory is not a download of `revision`.
    """
    loaded = suite if isinstance(suite, Suite) else _open_suite(suite, revision)
    if engine is not None:
        loaded = loaded.with_engine(engine)
    return loaded if env is None else loaded.with_env(env)
