"""Verifies a release: its suites, its root checksums, and the commit that it was downloaded from."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairgrid.errors import InputError
from fairgrid.suite import release
from fairgrid.suite.locate import SuiteLocation, locate_suite
from fairgrid.suite.published import is_published_layout
from fairgrid.suite.published_rows import verify_published_dataset
from fairgrid.suite.release import EXPORT, check_release, get_table_path, requires_root_checksums
from fairgrid.suite.revision import check_revision, has_commit_listing
from fairgrid.suite.shipped import DATA_DIRECTORY, DEFAULT_SUITE, get_release_root, list_suite_directories
from fairgrid.suite.store import Suite
from fairgrid.suite.verify import MAX_PROBLEMS, VerificationResult, verify_suite
from fairgrid.suite.workers import Workers
from fairgrid.worlds.base import EnvLike


@dataclass
class ReleaseVerificationResult:
    """The result of verifying a release. Field names are keys of `fairgrid verify --json`."""

    suites: dict[str, VerificationResult]
    root: str | None  # the tree whose root checksums were checked
    revision: str | None  # the commit that the directory was compared with
    problems: list[str]  # all of them, the suites' included
    whole: bool = True  # False if nothing in the download says which files the commit has


def _resolve_release_root(target: str | os.PathLike[str]) -> Path | None:
    """Return `target` resolved if it is the root of a release tree, even a corrupt one, or else None."""
    directory = Path(target).expanduser().resolve()
    if is_published_layout(directory / DATA_DIRECTORY):
        return None
    return directory if (directory / DATA_DIRECTORY).is_dir() or requires_root_checksums(directory) else None


def _list_suites(root: Path) -> dict[str, Path]:
    try:
        return release.list_release_suites(root)
    except InputError:  # the root checksums report the corrupt export.json
        return list_suite_directories(root, "default")


def _check_tables(root: Path, suites: dict[str, Path], workers: Workers) -> Iterator[str]:
    from fairgrid.hub.parquet import check_parquet

    for config, directory in suites.items():
        suite = Suite(directory)
        for name, split in suite.items():
            if split:
                yield from check_parquet(root / get_table_path(config, name), suite.world, split, workers)


def _verify_published(
    target: str | os.PathLike[str], location: SuiteLocation, revision: str | None, **options: Any
) -> ReleaseVerificationResult:
    result, revision_problems, is_complete = verify_published_dataset(location.directory, **options), [], True
    if location.root is None:  # only the rows were downloaded, into a directory named by its commit
        from fairgrid.suite.download import list_commit_files

        try:
            names = list_commit_files(str(target).strip().partition(":")[0], location.directory.parent.name)
            result.unchecked = [name for name in names if name not in result.row_files]
        except InputError:
            result.warnings.append("the Hub is unreachable, so the commit's other files cannot be listed")
    elif revision is not None:
        revision_problems = check_revision(location.root, revision, has_checksums=False)[:MAX_PROBLEMS]
        is_complete = has_commit_listing(location.root, revision)
    revision, problems = revision if location.root else None, result.problems + revision_problems
    return ReleaseVerificationResult({DEFAULT_SUITE: result}, None, revision, problems, is_complete)


def verify_release(
    target: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    all_suites: bool = False,
    bfs: bool = False,
    native: bool = False,
    env: EnvLike | None = None,
    workers: int | None = None,
) -> ReleaseVerificationResult:
    """Verify a suite, or a release tree with its root checksums.

    Args:
        target: A suite or a release tree. The default is the release that contains this code.
        revision: The commit that `target` must have been downloaded from, or the revision of a Hub id.
        all_suites: Whether to verify every suite of a release tree, not only its default suite.
        bfs: See `verify_suite`.
        native: See `verify_suite`.
        env: See `verify_suite`.
        workers: See `verify_suite`.

    Returns:
        The result, including the problems of each suite.

    Raises:
        InputError: `all_suites` is set, but `target` is not in a release tree.
    """
    options: dict[str, Any] = {"bfs": bfs, "native": native, "workers": workers}
    root = tree = get_release_root() if target is None else _resolve_release_root(target)
    if target is not None and tree is None:
        location = locate_suite(target, revision)
        if is_published_layout(location.directory):
            return _verify_published(target, location, revision, **options)
        root, suites = location.root, {location.name: location.directory}
        if all_suites and (root is None or not (root / DATA_DIRECTORY).is_dir()):
            raise InputError(f"{target}: is a single suite; --all requires a checkout, export or download")
        tree = root if all_suites else None
    if tree:
        suites = dict(list(_list_suites(tree).items())[: None if all_suites else 1])

    revision_problems = check_revision(root, revision) if root and revision is not None else []
    tree = tree if tree and requires_root_checksums(tree) else None
    with Workers(workers).reuse_processes() as pool:
        options["workers"] = pool
        results = {name: verify_suite(directory, env=env, **options) for name, directory in suites.items()}
    problems = [problem for result in results.values() for problem in result.problems]
    problems += list(check_release(tree) if tree else ())[:MAX_PROBLEMS] + revision_problems[:MAX_PROBLEMS]
    if tree and (tree / EXPORT).exists() and not problems:
        problems += _check_tables(tree, suites, Workers(workers))
    problems = list(dict.fromkeys(problems))
    return ReleaseVerificationResult(
        results, str(tree) if tree else None, revision if root else None, problems
    )
