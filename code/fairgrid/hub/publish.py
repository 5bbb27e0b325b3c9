"""Uploads an export to the Hub."""

import os
import re
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.hf_api import RepoFile

from fairgrid.errors import CheckError, InputError
from fairgrid.files import read_json
from fairgrid.suite.checksums import CHECKSUMS, compute_file_sha256, read_checksums
from fairgrid.suite.download import download_file, translate_hub_errors
from fairgrid.suite.release import CARD, EXCLUSIVE_DIRECTORIES, EXPORT, check_release
from fairgrid.suite.revision import matches_hub_hash

# The Hub creates and extends this file, so no export has it. Our line disables newline conversion.
_ATTRIBUTES = ".gitattributes"
_NO_CONVERSION = b"* -text"
_MAX_COMMIT_FILES = 100  # the Hub validates each file within one request, and larger commits can time out
# These describe the other files, so they go last. Until then, the previous checksums identify stale files.
_INDEX_FILES = (CARD, EXPORT, CHECKSUMS)


class _RemoteCommit:
    """The files of a dataset repository at one commit."""

    def __init__(self, api: hub.HfApi, repo_id: str, commit: str) -> None:
        self.repo_id, self.commit = repo_id, commit
        entries = api.list_repo_tree(repo_id, repo_type="dataset", revision=commit, recursive=True)
        self.files = {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}
        self.published_checksums: dict[str, str] = {}  # of the last export there
        if {EXPORT, CHECKSUMS} <= self.files.keys():
            checksums_path = self.download(CHECKSUMS)
            self.published_checksums = read_json(checksums_path, dict[str, str])
            self.published_checksums[CHECKSUMS] = compute_file_sha256(checksums_path)

    def download(self, name: str) -> Path:
        return download_file(self.repo_id, self.commit, name)

    def has_same_file(self, name: str, path: Path) -> bool:
        if (entry := self.files.get(name)) is None:
            return False
        is_large = entry.lfs or getattr(entry, "xet_hash", None)  # older clients lack the field
        return matches_hub_hash(path, self._get_sha256(name) if is_large else entry.blob_id)

    def _get_sha256(self, name: str) -> str:
        lfs = self.files[name].lfs
        return lfs.sha256 if lfs else compute_file_sha256(self.download(name))

    def is_unmodified_export_file(self, name: str) -> bool:
        """Return whether an earlier export added the file and it has not been modified since."""
        return name in self.published_checksums and self.published_checksums[name] == self._get_sha256(name)


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _plan_operations(
    root: Path, names: list[str], remote: _RemoteCommit, overwrite: bool
) -> list[hub.CommitOperation]:
    changed = [name for name in names if not remote.has_same_file(name, root / name)]
    remote_only = sorted(remote.files.keys() - set(names))
    stale = [name for name in remote_only if remote.is_unmodified_export_file(name)]
    script = f"{remote.repo_id.partition('/')[2]}.py"  # `datasets` refuses a repository that has one
    exclusive_prefixes = tuple(f"{directory}/" for directory in EXCLUSIVE_DIRECTORIES)
    if blocking := [
        name
        for name in remote_only
        if name not in stale and (name == script or name.startswith(exclusive_prefixes))
    ]:
        raise InputError(
            f"{remote.repo_id}: with {_format_names(blocking)} there the dataset would not load or verify. "
            "fairgrid deletes only its own files: remove these on the Hub, or choose another repository"
        )
    conflicting = [
        name
        for name in changed
        if name in remote.files and not overwrite and not remote.is_unmodified_export_file(name)
    ]
    if conflicting:
        raise InputError(
            f"{remote.repo_id}: someone else added or modified {_format_names(conflicting)}; "
            "--overwrite replaces them, and the repository's history keeps them"
        )
    operations: list[hub.CommitOperation] = [
        *(hub.CommitOperationAdd(name, root / name) for name in changed),
        *(hub.CommitOperationDelete(name, is_folder=False) for name in stale),
    ]
    attributes = remote.download(_ATTRIBUTES).read_bytes() if _ATTRIBUTES in remote.files else b""
    if _NO_CONVERSION not in attributes.splitlines():
        operations.insert(0, hub.CommitOperationAdd(_ATTRIBUTES, _NO_CONVERSION + b"\n" + attributes))
    return operations


def _batch_operations(operations: list[hub.CommitOperation]) -> list[list[hub.CommitOperation]]:
    """Split `operations` into commits. The last one is filled first, and contains all `_INDEX_FILES`."""
    ordered = sorted(operations, key=lambda operation: operation.path_in_repo in _INDEX_FILES)
    stops = reversed(range(len(ordered), 0, -_MAX_COMMIT_FILES))
    return [ordered[max(0, stop - _MAX_COMMIT_FILES) : stop] for stop in stops]


def publish_export(
    directory: str | os.PathLike[str], repo_id: str, *, public: bool = False, overwrite: bool = False
) -> str:
    """Upload an export to the main branch of a dataset repository.

    Only the files in the export's checksums are uploaded. After an interruption, a second call uploads the
    remaining files.

    Args:
        directory: The export.
        repo_id: The repository, as OWNER/NAME.
        public: Whether a newly created repository is public.
        overwrite: Whether to replace files that someone else added or modified.

    Returns:
        The SHA of the last commit.

    Raises:
        InputError: An argument is invalid, a remote file conflicts with the export, or a request fails.
        CheckError: The export has been modified, or the Hub dropped a file.
    """
    root = Path(directory).expanduser()
    if not re.fullmatch(r"[^/]+/[^/]+", repo_id):
        raise InputError(f"repo_id must have the form OWNER/NAME, got {repo_id!r}")
    if not (root / EXPORT).is_file():
        raise InputError(f"{root}: is not an export; write one with `fairgrid export`")
    if problems := list(check_release(root)):
        raise CheckError(
            "\n".join([f"{root} was modified after the export, so nothing was uploaded", *problems])
        )
    names = [*read_checksums(root), CHECKSUMS]
    with translate_hub_errors(repo_id):
        api = hub.HfApi()
        api.create_repo(repo_id, repo_type="dataset", private=not public, exist_ok=True)
        remote = _RemoteCommit(api, repo_id, str(api.dataset_info(repo_id).sha))
        if not (operations := _plan_operations(root, names, remote, overwrite)):
            return remote.commit
        commit, batches = remote.commit, _batch_operations(operations)
        for part_number, batch in enumerate(batches, 1):
            suffix = f" (part {part_number} of {len(batches)})" if len(batches) > 1 else ""
            commit = api.create_commit(
                repo_id,
                batch,
                commit_message=f"Publish a fairgrid export{suffix}",
                repo_type="dataset",
                parent_commit=commit,
            ).oid
        result = _RemoteCommit(api, repo_id, commit)
        missing = [name for name in names if not result.has_same_file(name, root / name)]
    # The Hub silently drops files that a .gitignore in the repository matches.
    if missing:
        raise CheckError(
            f"{repo_id}: commit {commit} lacks {_format_names(missing)}; does a .gitignore there match them?"
        )
    return commit
