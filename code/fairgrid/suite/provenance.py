"""`provenance.json`: the status ("fate") of each seed, and the package versions of the build."""

import functools
import hashlib
import platform
from collections.abc import Iterable
from pathlib import Path

import msgspec

import fairgrid

CANDIDATE, DUPLICATE, UNREACHABLE, ABANDONED, UNDECIDED = "cdugn"
_COMMON_STATUS_NAMES = {CANDIDATE: "candidate", DUPLICATE: "duplicate", UNREACHABLE: "unreachable"}
STATUS_NAMES = _COMMON_STATUS_NAMES | {
    ABANDONED: "abandoned",  # the generator exceeded its limit
    UNDECIDED: "undecided",  # search neither solved it within max_steps nor proved it unsolvable
}


class Provenance(msgspec.Struct):
    """The content of `provenance.json`."""

    first_seed: int
    fates: str  # one status letter per seed, so that a million seeds take 1 MB
    legend: dict[str, str]
    counts: dict[str, int]
    versions: dict[str, str]


def get_package_versions(upstream: Iterable[str]) -> dict[str, str]:
    """Return the versions of fairgrid, Python and the `upstream` packages."""
    from importlib.metadata import version

    versions = {"fairgrid": fairgrid.__version__, "python": platform.python_version()}
    return versions | {name: version(name) for name in upstream}


@functools.cache
def compute_code_digest() -> str:
    """Return a hash of fairgrid's source code, which changes in a clone more often than its version does."""
    package_directory, hasher = Path(fairgrid.__file__).parent, hashlib.sha256()
    for path in sorted(package_directory.rglob("*.py")):
        hasher.update(hashlib.sha256(path.read_bytes()).digest())
    return hasher.hexdigest()


def _make_legend(statuses: str) -> dict[str, str]:
    letters = {*_COMMON_STATUS_NAMES, *statuses}
    return {letter: name for letter, name in STATUS_NAMES.items() if letter in letters}


def count_statuses(statuses: str) -> dict[str, int]:
    """Return the number of seeds in total and with each status, given one letter per seed."""
    counts = {name: statuses.count(letter) for letter, name in _make_legend(statuses).items()}
    return {"seeds": len(statuses)} | counts


def make_provenance(
    seeds: range, seed_statuses: Iterable[tuple[int, str]], upstream: Iterable[str]
) -> Provenance:
    """Create the provenance of a build. A seed that is not in `seed_statuses` is a duplicate."""
    letters = bytearray(DUPLICATE.encode() * len(seeds))
    for seed, status in seed_statuses:
        letters[seed - seeds.start] = ord(status)
    statuses = letters.decode()
    legend, counts = _make_legend(statuses), count_statuses(statuses)
    return Provenance(seeds.start, statuses, legend, counts, get_package_versions(upstream))
