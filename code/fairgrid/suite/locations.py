"""Records a suite directory in a run without its absolute path, and resolves it again."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fairgrid.files import get_cache_directory, write_bytes
from fairgrid.suite.tasks import compute_sha256

_RELATIVE_PREFIX = "./"  # distinguishes a directory from a shipped name or a Hub id


def _get_index_path(location: str, digest: str) -> Path:
    return get_cache_directory() / "locations" / compute_sha256(f"{digest}:{location}".encode())[:32]


def register_location(suite_directory: Path, digest: str) -> str:
    """Store the absolute path of a suite in the user's cache, and return the location that a run records.

    Args:
        suite_directory: The resolved directory of the suite.
        digest: The digest that the run records, which is that of a derived suite if it plays one.

    Returns:
        "./" followed by the path relative to the working directory. It is only the directory's name if the
        suite is outside the working directory, or if the working directory is above the home directory.
    """
    working_directory = Path.cwd()
    home_directory = Path(os.path.expanduser("~")).resolve()  # noqa: PTH111 (`Path.home` may raise)
    if working_directory in suite_directory.parents and working_directory not in home_directory.parents:
        location = _RELATIVE_PREFIX + suite_directory.relative_to(working_directory).as_posix()
    else:
        location = _RELATIVE_PREFIX + suite_directory.name
    index_path = _get_index_path(location, digest)
    with suppress(OSError):  # without a writable cache, the other search paths and --suite still apply
        index_path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(index_path, os.fsencode(suite_directory))
    return location


def resolve_location(location: str, digest: str, run_directory: Path) -> Iterator[str]:
    """Yield the arguments for `load_suite` that a recorded location can refer to, in search order.

    Args:
        location: A result of `register_location`. A shipped name, a Hub id or an absolute path is yielded
            unchanged.
        digest: The digest that the run records.
        run_directory: The run. `location` is resolved against it and its ancestors, then against the working
            directory, and last through the user's cache.

    Yields:
        `location`, or the existing directories that it can refer to.
    """
    if not location.startswith(_RELATIVE_PREFIX):
        yield location
        return
    run_directory = run_directory.resolve()
    directories = [base / location for base in (run_directory, *run_directory.parents, Path.cwd())]
    with suppress(OSError):
        directories.append(Path(os.fsdecode(_get_index_path(location, digest).read_bytes())))
    yield from filter(os.path.isdir, dict.fromkeys(map(str, directories)))
