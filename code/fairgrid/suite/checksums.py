"""Reads, writes and checks `checksums.json`, a flat mapping from relative path to SHA-256."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from fairgrid.errors import InputError
from fairgrid.files import encode_pretty_json, read_json, write_bytes

CHECKSUMS = "checksums.json"


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_checksums(directory: Path) -> dict[str, str]:
    """Read the checksums file of `directory`."""
    return read_json(directory / CHECKSUMS, dict[str, str])


def write_checksums(directory: Path, names: Iterable[str]) -> None:
    """Write the checksums file of `directory`, covering the relative paths in `names`."""
    checksums = {name: compute_file_sha256(directory / name) for name in names}
    write_bytes(directory / CHECKSUMS, encode_pretty_json(checksums))


def check_checksums(directory: Path, required: Iterable[str]) -> Iterator[str]:
    """Yield an error message for each checksum mismatch, and for each `required` path that is not listed."""
    checksums_path = directory / CHECKSUMS
    try:
        expected = read_checksums(directory)
    except InputError as error:
        yield str(error)
        return
    for name in required:
        if name not in expected:
            yield f"{checksums_path}: does not list {name}"
    for name, digest in expected.items():
        relative_path = PurePosixPath(name)
        if relative_path.is_absolute() or ".." in relative_path.parts or "\\" in name or ":" in name:
            yield f"{checksums_path}: {name!r} is not a relative path inside the directory"
        elif not (directory / name).is_file():
            yield f"{directory / name}: missing, though {CHECKSUMS} lists it"
        elif (actual := compute_file_sha256(directory / name)) != digest.lower():
            yield f"{directory / name}: SHA-256 is {actual[:12]}, but {checksums_path} has {digest[:12]}"
