import gc
import importlib.util
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

import fairgrid
from fairgrid.cli import main

MUJOCO_MODULES = {"dm_control", "dm_env", "labmaze", "memory_maze", "mujoco"}
# The last Python version on which pyproject.toml installs each module.
MAX_PYTHON_VERSIONS = {
    **dict.fromkeys([*MUJOCO_MODULES, "verl"], (3, 12)),
    **dict.fromkeys(["h5py", "minari", "verifiers"], (3, 14)),
}


def create_cache_directory():
    """Return a temporary directory that outlives the session, so that kernels are compiled only once."""
    directory = Path(tempfile.gettempdir(), f"fairgrid-tests-{os.getuid()}")
    directory.mkdir(0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise pytest.UsageError(f"{directory} belongs to another user; set TMPDIR to another directory")
    return directory


CACHE_DIRECTORY = create_cache_directory()
os.environ |= {
    "FAIRGRID_CACHE": str(CACHE_DIRECTORY / "fairgrid"),
    "HF_HOME": str(CACHE_DIRECTORY / "huggingface"),
    "HYPOTHESIS_STORAGE_DIRECTORY": str(CACHE_DIRECTORY / "hypothesis"),
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Each core has a worker already. Dask would also set this midway, for subprocesses but not for PyTorch.
    "OMP_NUM_THREADS": "1",
}
gc.set_threshold(50_000)  # a worker imports PyTorch, JAX and transformers, which each collection traverses
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_session_directory(tmp_path_factory):
    """Keep relative paths of session and module fixtures out of the checkout."""
    with chdir(tmp_path_factory.mktemp("cwd")):
        yield


@pytest.fixture(autouse=True)
def isolate_working_directory():
    """Run each test in an empty directory, so that default outputs such as `runs/` are temporary."""
    with tempfile.TemporaryDirectory(prefix="fairgrid-cwd-") as directory, chdir(directory):
        yield


@pytest.fixture(scope="session")
def doorkey():
    return fairgrid.load_suite("doorkey-8x8")


@pytest.fixture(scope="session")
def cli():
    """Runs `fairgrid ARGUMENTS` in this process. An error that would be a traceback fails the test."""
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def pytest_addoption(parser):
    parser.addoption("--steps", type=int, default=6000, help="How many steps to compare with MiniGrid.")


def get_requirements(item):
    return [name for marker in item.iter_markers("needs") for name in marker.args]


def pytest_itemcollected(item):
    if MUJOCO_MODULES.intersection(get_requirements(item)):
        item.add_marker("mujoco")
    if "verl" in get_requirements(item):
        item.add_marker("verl")


def pytest_runtest_setup(item):
    """Skip a test with a missing requirement. With FAIRGRID_TEST_ALL, fail if it could be installed."""
    missing = [
        name
        for name in get_requirements(item)
        if not shutil.which(name) and not importlib.util.find_spec(name)
    ]
    for name in missing:
        if (max_version := MAX_PYTHON_VERSIONS.get(name)) and sys.version_info[:2] > max_version:
            pytest.skip(f"{name} needs Python {max_version[0]}.{max_version[1]} or older")
        if name == "openenv" and importlib.util.find_spec("verifiers"):
            pytest.skip("OpenEnv cannot be installed beside verifiers")
    if missing:
        report_missing = pytest.fail if os.environ.get("FAIRGRID_TEST_ALL") else pytest.skip
        report_missing(f"not installed: {', '.join(missing)}")
