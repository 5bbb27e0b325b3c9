"""Finds the suite that a logged run used."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from fairgrid.errors import InputError
from fairgrid.suite.locate import SuiteLike, is_local_suite, load_suite
from fairgrid.suite.store import Suite


def _iter_candidate_suites(parent: Suite, arguments: Mapping[str, Any], digest: str) -> Iterator[Suite]:
    """Yield the suites that `parent` and `arguments` can refer to, the cheapest to build first."""
    yield parent
    from fairgrid.suite.cache import find_cached_suites
    from fairgrid.suite.derive import derive_suite, format_derived_name, resplit_legacy_suite
    from fairgrid.suite.inheritance import inherit_legacy_split

    for directory in find_cached_suites(digest):
        yield Suite(directory, format_derived_name(parent.name, arguments))
    with suppress(InputError):  # the legacy rule can split some candidates that the current one cannot
        yield derive_suite(parent, arguments)
    yield derive_suite(parent, arguments, inherit_legacy_split)
    yield derive_suite(resplit_legacy_suite(parent), arguments, inherit_legacy_split)


def _iter_engine_variants(suite: Suite) -> Iterator[Suite]:
    """Yield `suite`, then its tasks under each version of the fast engine, which only the digest records."""
    yield suite
    with suppress(InputError):  # the world has one engine
        yield from map(suite.with_engine, ("fast", "fast-v1"))


def find_run_suite(
    location: str,
    revision: str | None,
    arguments: Mapping[str, Any],
    digest: str,
    suite_override: SuiteLike | None = None,
) -> Suite:
    """Find the suite that a run's log refers to, reproducing a legacy split if necessary.

    Args:
        location: The logged `suite` argument of `load_suite`.
        revision: The logged `revision` argument of `load_suite`.
        arguments: The env arguments of a derived suite.
        digest: The logged digest.
        suite_override: The suite, or its parent, to use instead of `location`.

    Returns:
        The suite with this `digest`.

    Raises:
        InputError: No such suite can be found or derived.
    """
    if suite_override is not None:
        parent = load_suite(suite_override)
    else:  # the digest identifies a local suite, even if other files of its download have changed
        parent = load_suite(location, revision=None if is_local_suite(location) else revision)
    for candidate_suite in _iter_candidate_suites(parent, arguments, digest):
        for suite in _iter_engine_variants(candidate_suite):
            if suite.digest == digest:
                return suite
    raise InputError(f"{parent.directory} is not the suite that was played, whose digest is {digest[:12]}")
