"""Checks offline, from the metadata of `hf download`, that a directory is one commit of a Hub repository."""

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from fairgrid.errors import CheckError, InputError
from fairgrid.files import read_json, read_lines
from fairgrid.suite.checksums import CHECKSUMS, compute_file_sha256, read_checksums
from fairgrid.suite.release import list_files

_METADATA_DIRECTORY = ".cache/huggingface"


class _TreeEntry(msgspec.Struct):
    blob_id: str
    lfs_sha256: str | None = None
    xet_hash: str | None = None


class _CommitTree(msgspec.Struct):
    files: dict[str, _TreeEntry]


class _DownloadRecord(NamedTuple):
    commit: str
    etag: str


def matches_hub_hash(path: Path, hub_hash: str) -> bool:
    """Return whether `path` has `hub_hash`: the SHA-256 of a large file, or the Git blob id of any other."""
    if hub_hash == compute_file_sha256(path):
        return True
    blob = b"blob %d\0%b" % (path.stat().st_size, path.read_bytes())
    return hub_hash == (hashlib.sha1 if len(hub_hash) == 40 else hashlib.sha256)(blob).hexdigest()


def _read_download_records(root: Path) -> dict[str, _DownloadRecord]:
    records, directory = {}, root / _METADATA_DIRECTORY / "download"
    for path in sorted(directory.rglob("*.metadata")):
        commit, etag, *_ = [line.decode(errors="replace") for _, line in read_lines(path)] + ["", ""]
        name = path.relative_to(directory).as_posix().removesuffix(".metadata")
        records[name] = _DownloadRecord(commit, etag)
    return records


def _infer_cache_records(snapshot: Path) -> dict[str, _DownloadRecord]:
    """Infer records in the client's cache: a snapshot is named by commit, and a link's target by hash."""
    paths = (path for path in snapshot.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
    return {
        path.relative_to(snapshot).as_posix(): _DownloadRecord(snapshot.name, path.resolve().name)
        for path in paths
    }


def _read_commit_listing(
    root: Path, metadata_directory: Path, commit: str, has_checksums: bool
) -> dict[str, str | None]:
    """Return the expected hash of each file of `commit`, or None where only its download record has one."""
    # An export's checksums file is itself checked, so it can supply what the metadata lacks:
    # older clients store no listing, and some repositories identify large files only by a Xet hash.
    get_checksums = functools.cache(lambda: read_checksums(root) if has_checksums else {})
    if not (path := metadata_directory / "trees" / f"{commit}.json").exists():
        return {CHECKSUMS: None, **get_checksums()} if has_checksums else {}
    return {
        name: entry.lfs_sha256 or (get_checksums().get(name) if entry.xet_hash else entry.blob_id)
        for name, entry in read_json(path, _CommitTree).files.items()
    }


def _is_cache_snapshot(root: Path) -> bool:
    return root.parent.name == "snapshots"  # downloaded without --local-dir


def _get_metadata_directory(root: Path) -> Path:
    return root.parents[1] if _is_cache_snapshot(root) else root / _METADATA_DIRECTORY


def has_commit_listing(root: Path, revision: str) -> bool:
    """Return whether the client recorded the file list of the commit. Older clients do not."""
    return any((_get_metadata_directory(root.resolve()) / "trees").glob(f"{revision.strip().lower()}*.json"))


def _compare_with_commit(root: Path, prefix: str, has_checksums: bool) -> Iterator[str]:
    records = _infer_cache_records(root) if _is_cache_snapshot(root) else _read_download_records(root)
    commits = {record.commit for record in records.values()}
    if not commits:
        raise CheckError(
            f"{root}: cannot check the revision without {_METADATA_DIRECTORY}; use `hf download`"
        )
    if not (matching_commits := [commit for commit in commits if commit.startswith(prefix)]):
        raise CheckError(f"{root}: was downloaded from {' and '.join(sorted(commits))}, not from {prefix}")
    commit = min(matching_commits)
    listing = _read_commit_listing(root, _get_metadata_directory(root), commit, has_checksums)
    present_files = {*list_files(root), *(name for name in records if (root / name).exists())}
    for name in sorted(present_files | listing.keys()):
        path, record = root / name, records.get(name)
        if not path.is_file():
            yield f"{path}: missing, though commit {commit[:12]} has it"
        elif record and record.commit != commit:
            yield f"{path}: comes from commit {record.commit[:12]}, not {commit[:12]}"
        elif record is None and name not in listing:
            yield f"{path}: is not part of commit {commit[:12]}"
        elif record is None:
            yield f"{path}: has no record of its download"
        elif not matches_hub_hash(path, listing.get(name) or record.etag):
            yield f"{path}: content differs from commit {commit[:12]}"


def check_revision(root: Path, revision: str, has_checksums: bool = True) -> list[str]:
    """Compare a downloaded directory with a commit.

    Args:
        root: The directory.
        revision: At least 7 digits of the commit SHA.
        has_checksums: Whether `root` has a `checksums.json` in fairgrid's format.

    Returns:
        An error message for each file that is missing, modified, added or from another commit.

    Raises:
        InputError: `revision` is not a commit SHA.
    """
    if not re.fullmatch("[0-9a-f]{7,64}", prefix := revision.strip().lower()):
        raise InputError(f"{root}: revision must be a commit SHA of 7 or more digits, got {revision!r}")
    try:
        return list(_compare_with_commit(root.resolve(), prefix, has_checksums))
    except (CheckError, InputError) as error:
        return [str(error)]
