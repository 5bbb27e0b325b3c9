import os
import shutil
import sys
from pathlib import Path

import pytest

from hub.stand_in import MockHubServer
from hub.users import CHECKOUT, SubprocessRunner, copy_checkout


@pytest.fixture(scope="session")
def hub():
    with MockHubServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def make_environment(hub, tmp_path_factory):
    """Return a factory of users who have only the given requirements, each in a new directory."""

    def make_user(version, *requirements):
        home = tmp_path_factory.mktemp("user")
        user = SubprocessRunner(home, hub.url, home / "env/bin/python")
        user.env.pop("PYTHONPATH", None)
        user.env["PYTHONDONTWRITEBYTECODE"] = ""
        # uv reads neither pip's settings nor the versions that pyenv has but has not selected.
        if links := os.environ.get("PIP_FIND_LINKS"):
            user.env.setdefault("UV_FIND_LINKS", links)
        interpreters = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
        user.run(
            sys.executable,
            "-m",
            "uv",
            "venv",
            "--python",
            interpreters[-1] if interpreters else version,
            home / "env",
        )
        user.run(sys.executable, "-m", "uv", "pip", "install", "--python", user.python_path, *requirements)
        return user

    return make_user


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The checkout as it is now, committed to a repository of its own."""
    root = copy_checkout(tmp_path_factory.mktemp("repository"))
    shutil.copy(CHECKOUT / "checksums.json", root)
    git = ("git", "-c", "user.name=Tests", "-c", "user.email=tests@example.org", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        SubprocessRunner(root).run(*git, *command)
    return root


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    """Built by way of a source distribution, so that both are tried."""
    output_directory = tmp_path_factory.mktemp("dist")
    SubprocessRunner(output_directory).run(
        sys.executable,
        "-m",
        "uv",
        "build",
        "--python",
        sys.executable,
        "--out-dir",
        output_directory,
        repository,
    )
    return next(output_directory.glob("*.whl"))
