"""Downloads suites from the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from fairgrid.errors import FairgridError, InputError
from fairgrid.files import read_json
from fairgrid.suite.checksums import CHECKSUMS
from fairgrid.suite.manifest import MANIFEST, ROW_FILES, SPLITS, read_manifest
from fairgrid.suite.published import is_published_layout
from fairgrid.suite.release import EXPORT, ExportManifest
from fairgrid.suite.shipped import DATA_DIRECTORY, DEFAULT_SUITE


@contextmanager
def translate_hub_errors(location: str) -> Iterator[None]:
    """Convert any exception from the Hub client to an InputError whose message starts with `location`."""
    try:
        yield
    except FairgridError:
        raise
    except Exception as error:  # each major version of the client raises another HTTP library's errors
        raise InputError(f"{location}: {type(error).__name__}: {' '.join(str(error).split())}") from error


def download_file(repo_id: str, commit: str, name: str) -> Path:
    """Return the local path of the file `name` at `commit`, downloading it unless it is cached."""
    return Path(hub.hf_hub_download(repo_id, name, repo_type="dataset", revision=commit))


def _download_published(repo_id: str, commit: str) -> Path:
    """Download the row files of a repository in the published DoorKey layout, and return their directory."""
    directory = None
    for split, name in ROW_FILES.items():
        try:
            directory = download_file(repo_id, commit, f"{DATA_DIRECTORY}/{name}").parent
        except EntryNotFoundError as error:
            if split in SPLITS and isinstance(error, LocalEntryNotFoundError):  # the Hub is unreachable
                raise
    if directory is None or not is_published_layout(directory):
        raise InputError(f"{repo_id}: commit {commit[:12]} has neither {EXPORT} nor DoorKey rows")
    return directory


def list_commit_files(repo_id: str, commit: str) -> list[str]:
    """Return the sorted paths of the files at `commit`, excluding hidden ones."""
    with translate_hub_errors(f"{repo_id} at {commit}"):
        names = hub.HfApi().list_repo_files(repo_id, repo_type="dataset", revision=commit)
    return sorted(name for name in names if not name.startswith("."))


def download_suite(repo_id: str, revision: str, config: str | None) -> tuple[Path, str]:
    """Download the data files, and no code, of one suite, and return its directory and name."""
    with translate_hub_errors(f"{repo_id} at {revision}"):
        commit = revision.strip().lower()
        if not re.fullmatch("[0-9a-f]{40}", commit):
            # Always query the Hub: offline, the client would use a stale cached branch head.
            commit = str(hub.HfApi().dataset_info(repo_id, revision=revision.strip()).sha)
        try:
            export = read_json(download_file(repo_id, commit, EXPORT), ExportManifest)
        except EntryNotFoundError:
            if config not in (None, "default", DEFAULT_SUITE):
                raise
            return _download_published(repo_id, commit), DEFAULT_SUITE
        if (config := config or export.default) not in export.configs:
            raise InputError(f"{repo_id}: config must be one of {', '.join(export.configs)}, got {config!r}")
        prefix = export.get_suite_path(config)
        directory = download_file(repo_id, commit, f"{prefix}/{MANIFEST}").parent
        for name in [*read_manifest(directory)[0].filenames, CHECKSUMS]:
            download_file(repo_id, commit, f"{prefix}/{name}")
        return directory, config
