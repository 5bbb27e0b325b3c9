"""Writes a Hub dataset repository to a local directory."""

import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fairgrid.errors import CheckError, InputError
from fairgrid.files import encode_pretty_json, write_bytes
from fairgrid.hub import card
from fairgrid.hub.parquet import write_parquet
from fairgrid.suite import release
from fairgrid.suite.checksums import CHECKSUMS, check_checksums, read_checksums, write_checksums
from fairgrid.suite.locate import SuiteLike, load_suite
from fairgrid.suite.manifest import SPLITS
from fairgrid.suite.release import CARD, EXPORT, ExportManifest, list_files
from fairgrid.suite.shipped import get_release_root, get_shipped_name
from fairgrid.suite.store import Suite
from fairgrid.suite.verify import verify_suite
from fairgrid.suite.workers import Workers

_PROJECT_FILES = ("LICENSE", "CHANGELOG.md", "CITATION.cff", "pyproject.toml", "constraints.txt")
_PACKAGES = ("fairgrid", "fairgrid_tasks", "robocourier")


def _validate_output_directory(directory: Path) -> None:
    """Raise InputError unless `output_directory` is missing, empty or an unmodified export."""
    if Path.cwd().is_relative_to(directory):
        raise InputError(f"{directory}: would be replaced, so it must not contain the working directory")
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    if not (directory / EXPORT).is_file():
        raise InputError(f"{directory}: is not empty and is not an export; choose a new directory")
    paths = (path.relative_to(directory) for path in sorted(directory.rglob("*")) if not path.is_dir())
    names = [
        path.as_posix() for path in paths if path.parent.name != "__pycache__" and path != Path(CHECKSUMS)
    ]
    for problem in check_checksums(directory, names):
        raise InputError(f"{directory}: was modified after the export; choose a new directory ({problem})")


@contextmanager
def _replace_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `output_directory` if the block raises no exception."""
    staging_directory = output_directory.with_name(f".{output_directory.name}.fairgrid-export")
    staging_directory.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(staging_directory / "lock", timeout=0):
            try:
                for name in ("new", "old"):  # left by a killed export
                    shutil.rmtree(staging_directory / name, ignore_errors=True)
                yield staging_directory / "new"
                _validate_output_directory(output_directory)
                if output_directory.exists():
                    output_directory.rename(staging_directory / "old")
                (staging_directory / "new").rename(output_directory)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
    except filelock.Timeout as error:
        raise InputError(f"{output_directory}: another export is writing there") from error


def _list_source_files(is_whole_release: bool) -> dict[str, Path]:
    root, code_directory = get_release_root(), Path(__file__).resolve().parents[2]
    files = {name: root / name for name in release.VERIFIER_FILES}
    for package in _PACKAGES:
        for name in list_files(code_directory, package):
            if not name.startswith("fairgrid/release/"):
                files[f"code/{name}"] = code_directory / name
    if is_whole_release:  # with these, the card's links work and a download installs with pip
        return files | {name: root / name for name in (*_PROJECT_FILES, *list_files(root, "docs"))}
    return files | {"code/LICENSE": root / "LICENSE"}


def _check_suite(suite: Suite, workers: int | None) -> list[str]:
    """Return the problems of `suite`. For a shipped one, check only checksums and validation images."""
    if get_shipped_name(suite.directory):
        frame_matches = (
            suite.world.verifier.certify(task.initial_state, None, "cached") == task.metadata["image_sha256"]
            for task in suite["validation"]
        )
        if not any(check_checksums(suite.directory, suite.manifest.filenames)) and all(frame_matches):
            return []
    return verify_suite(suite.directory, workers=workers).problems


def _get_stored_size(suite: Suite) -> int:
    return sum(path.stat().st_size for path in suite.directory.glob("*.jsonl*"))


def _check_and_write_tables(job: tuple[Path, int | None], named_suite: tuple[str, Suite]) -> None:
    (directory, workers), (config, suite) = job, named_suite
    if problems := _check_suite(suite, workers):
        raise CheckError("\n".join([f"{suite.directory} is invalid, so nothing was exported", *problems]))
    for name, split in suite.items():
        if split:
            write_parquet(
                directory / release.get_table_path(config, name), suite.world, split, Workers(workers)
            )


def export_suites(
    directory: str | os.PathLike[str],
    suite: SuiteLike | None = None,
    *,
    revision: str | None = None,
    results: card.ResultsTable | None = None,
    workers: int | None = None,
) -> dict[str, dict[str, int]]:
    """Export one suite or all shipped suites, verifying each first.

    Args:
        directory: The output directory: new, empty, or an unmodified export.
        suite: The suite to export. The default is every shipped suite.
        revision: The commit, branch or tag, if `suite` is a Hub id.
        results: A table for the card, from `build_results_table`.
        workers: The number of processes. The default is one per core.

    Returns:
        The row count of each split of each config.

    Raises:
        CheckError: A suite is invalid.
        InputError: `directory` cannot be replaced, or `results` has a run of a suite that is not exported.
    """
    output_directory = Path(directory).expanduser().resolve()
    _validate_output_directory(output_directory)
    is_whole_release = suite is None
    names = release.list_release_suites(get_release_root()) if suite is None else [suite]
    loaded_suites = [load_suite(name, revision=revision) for name in names]
    suites = {release.make_config_name(loaded.name): loaded for loaded in loaded_suites}
    exported_digests = {loaded.digest for loaded in loaded_suites}
    for digest, name in results.suites.items() if results else ():
        if digest not in exported_digests:
            raise InputError(
                f"results has a run of {name} (digest {digest:.12}); expected runs of {', '.join(suites)}"
            )
    sizes = {
        name: {split: suites[name].manifest.get_row_info(split).count for split in SPLITS} for name in suites
    }
    export_manifest = ExportManifest(release.FORMAT, next(iter(suites)), sizes)
    # Distribute whole suites, which uses the cores better than distributing rows. The smallest is first
    # because the first chunk runs alone; the rest go largest first, so that the workers finish together.
    smallest, *others = sorted(suites.items(), key=lambda named_suite: _get_stored_size(named_suite[1]))
    with _replace_directory(output_directory) as new_directory:
        job = new_directory, 1 if is_whole_release else workers
        deque(Workers(workers).map(_check_and_write_tables, job, [smallest, *reversed(others)]), 0)
        files: dict[str, Path | bytes] = {**_list_source_files(is_whole_release)}
        for config, loaded in suites.items():
            for name in [*read_checksums(loaded.directory), CHECKSUMS]:
                files[f"{export_manifest.get_suite_path(config)}/{name}"] = loaded.directory / name
        files[EXPORT] = encode_pretty_json(export_manifest)
        if is_whole_release:
            files[CARD] = card.render_release_card(get_release_root() / CARD, export_manifest, results)
        else:
            files[CARD] = card.render_suite_card(loaded_suites[0], export_manifest, results)
            files[card.PREVIEW] = card.render_preview(loaded_suites[0])
        for name, content in files.items():
            (new_directory / name).parent.mkdir(parents=True, exist_ok=True)
            write_bytes(new_directory / name, content if isinstance(content, bytes) else content.read_bytes())
        write_checksums(new_directory, [*files, *export_manifest.table_paths])
    return sizes
