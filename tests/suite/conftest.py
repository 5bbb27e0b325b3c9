import shutil

import pytest

import fairgrid


@pytest.fixture(scope="session")
def small_suite(tmp_path_factory):
    return fairgrid.build_suite(
        tmp_path_factory.mktemp("small") / "suite", seeds=range(150), validation=20, workers=1
    )


@pytest.fixture
def suite_directory(small_suite, tmp_path):
    """A copy of the small suite, to corrupt."""
    return shutil.copytree(small_suite.directory, tmp_path / "suite")
