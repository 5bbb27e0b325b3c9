import functools

import pytest

import fairgrid


@pytest.fixture(scope="session")
def build_cached_suite(tmp_path_factory):
    """Return a function that builds a small suite of an env once, with its class loaded."""

    @functools.cache
    def build(env, seeds=12):
        directory = tmp_path_factory.mktemp("hosted") / "suite"
        return fairgrid.build_suite(directory, env, seeds=range(seeds), validation=2, workers=1)

    return build
