"""Writes a suite's files to a staging directory, and moves them into place when all are complete."""

import gzip
import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from fairgrid.errors import InputError
from fairgrid.files import encode_pretty_json, write_atomically, write_bytes
from fairgrid.progress import make_progress_bar
from fairgrid.suite import manifest as layout
from fairgrid.suite.checksums import CHECKSUMS, compute_file_sha256, read_checksums, write_checksums
from fairgrid.suite.manifest import MANIFEST, ROW_FILES, BuildInputs, Manifest, RowFileInfo, read_manifest
from fairgrid.suite.provenance import Provenance
from fairgrid.suite.selection import Candidate, Selection
from fairgrid.suite.tasks import EncodedTask, encode_row
from fairgrid.worlds.base import World


@contextmanager
def lock_staging_directory(output_directory: Path, recipe: BuildInputs) -> Iterator[Path]:
    """Yield a locked staging directory in `output_directory`. It is kept if a failed build can resume."""
    staging_directory = output_directory / layout.STAGING_DIRECTORY
    is_resumed = staging_directory.exists()
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory}: is a file, not a directory")
    if (output_directory / CHECKSUMS).exists() and (output_directory / MANIFEST).exists():
        if read_manifest(output_directory)[0].recipe != recipe:
            raise _make_conflict_error(output_directory)
    elif output_directory.exists() and any(output_directory.iterdir()) and not is_resumed:
        raise InputError(f"{output_directory}: is not empty and is not a suite; choose a new directory")
    created_directories = [path for path in staging_directory.parents if not path.exists()]
    staging_directory.mkdir(parents=True, exist_ok=True)
    lock_path = staging_directory / "lock"
    try:
        # The workers of a killed build briefly keep its lock.
        lock = filelock.FileLock(lock_path).acquire(timeout=2)
    except (filelock.Timeout, FileNotFoundError) as error:
        raise InputError(f"{output_directory}: another build is writing there") from error
    with lock:
        try:
            yield staging_directory
        except BaseException as error:
            # A rerun would raise the same InputError, so the results of a new build are not worth keeping.
            is_permanent = isinstance(error, InputError) and not is_resumed
            if is_permanent or set(staging_directory.glob("*")) <= {lock_path}:
                shutil.rmtree(staging_directory, ignore_errors=True)
                with suppress(OSError):  # not empty
                    for directory in created_directories:
                        directory.rmdir()
            raise
        shutil.rmtree(staging_directory, ignore_errors=True)


def _make_conflict_error(directory: Path) -> InputError:
    return InputError(f"{directory}: already contains another suite; delete it or choose a new directory")


def _write_rows(
    directory: Path, selection: Selection, read_task: Callable[[Candidate], EncodedTask], compress: bool
) -> dict[Any, RowFileInfo]:
    hashers = {name: hashlib.sha256() for name in ROW_FILES}
    solutions: dict[str, Sequence[int]] = {}
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        for name in ROW_FILES:
            file = stack.enter_context(write_atomically(directory / layout.get_row_filename(name, compress)))
            files[name] = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0)) if compress else file
        bar = stack.enter_context(make_progress_bar("Writing", len(selection.candidates)))
        for candidate in selection.candidates:
            (encoded_state, metadata, solution), split = read_task(candidate), selection.get_split(candidate)
            line = encode_row(encoded_state, metadata | {"split": split}) + b"\n"
            for name in files.keys() & {"candidates", split}:
                files[name].write(line)
                hashers[name].update(line)
            if solution:
                solutions[candidate.task_id] = solution
            bar.update()
    write_bytes(directory / layout.SOLUTIONS, layout.encode_solutions(solutions))
    counts = selection.record["counts"]
    return {name: RowFileInfo(counts[name], hashers[name].hexdigest()) for name in ROW_FILES}


def make_selection_record(selection: Selection, manifest: Manifest) -> dict[str, Any]:
    """Return the content of the selection file, including the hashes of the row files."""
    hashes = {filename: manifest.get_row_info(name).sha256 for name, filename in ROW_FILES.items()}
    return selection.record | {"hashes": hashes}


def write_suite(
    staging_directory: Path,
    world: World,
    recipe: BuildInputs,
    selection: Selection,
    compress: bool,
    read_task: Callable[[Candidate], EncodedTask],
    provenance: Provenance,
) -> None:
    """Write a suite to the parent of `staging_directory`, getting each row from `read_task`."""
    output_directory, new_directory = staging_directory.parent, staging_directory / "stage"
    shutil.rmtree(new_directory, ignore_errors=True)
    new_directory.mkdir()
    rows, holdout = _write_rows(new_directory, selection, read_task, compress), selection.record["holdout"]
    manifest = Manifest(layout.FORMAT, world.kind, world.config, recipe, holdout, compress, rows)
    record = make_selection_record(selection, manifest)
    documents = {manifest.selection_filename: record, layout.PROVENANCE: provenance, MANIFEST: manifest}
    for name, document in documents.items():
        write_bytes(new_directory / name, encode_pretty_json(document))
    write_checksums(new_directory, manifest.filenames)

    if (output_directory / CHECKSUMS).exists() and read_manifest(output_directory)[0] != manifest:
        raise _make_conflict_error(output_directory)
    stored_checksums = read_checksums(output_directory) if (output_directory / CHECKSUMS).exists() else {}
    for name in manifest.filenames:
        path = output_directory / name
        allowed_hashes = stored_checksums.get(name), compute_file_sha256(new_directory / name)
        if path.exists() and compute_file_sha256(path) not in allowed_hashes:
            raise InputError(f"{path}: was modified after the build; move it or choose a new directory")
    for name in [*manifest.filenames, CHECKSUMS]:  # last: without it, readers treat the suite as unfinished
        (new_directory / name).replace(output_directory / name)
