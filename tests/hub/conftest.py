import shutil

import pytest

import fairgrid
from fairgrid.hub.export import export_suites
from fairgrid.suite.checksums import write_checksums
from fairgrid.suite.release import list_checksummed_files
from hub.stand_in import MockHubServer
from hub.users import SubprocessRunner, copy_checkout


@pytest.fixture(scope="session")
def hub():
    with MockHubServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def user(hub, tmp_path):
    return SubprocessRunner(tmp_path, hub.url)


@pytest.fixture(scope="session")
def small_suites(tmp_path_factory):
    """Small suites: plain, version 2 states in gzip without validation, and a world with floats."""
    directory = tmp_path_factory.mktemp("small")
    options = {"seeds": range(40), "workers": 1}
    return {
        "doorkey": fairgrid.build_suite(directory / "My Doors", validation=8, **options),
        "boxes": fairgrid.build_suite(
            directory / "boxes", "MiniGrid-ObstructedMaze-1Dlh-v0", validation=0, compress=True, **options
        ),
        "courier": fairgrid.build_suite(
            directory / "courier", "robocourier", {"delivery_reward": 7}, validation=4, **options
        ),
    }


@pytest.fixture(scope="session")
def checkout(small_suites, tmp_path_factory):
    """A checkout that ships the small suites. Tests change only copies of it."""
    root = copy_checkout(tmp_path_factory.mktemp("checkout"), "suites", "*.jsonl", "evaluation-*")
    shutil.copytree(small_suites["doorkey"].directory, root / "fairness", dirs_exist_ok=True)
    for name in ("boxes", "courier"):
        shutil.copytree(small_suites[name].directory, root / "fairness/suites" / name)
    (root / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: mit\r\nconfigs: []\r\n---\r\n# A card\r\n")
    write_checksums(root, list_checksummed_files(root))
    return root


@pytest.fixture(scope="session")
def release_export(checkout, tmp_path_factory):
    home = tmp_path_factory.mktemp("release")
    SubprocessRunner(home).fairgrid("export", home / "minigrid", "--workers", 1, cwd=checkout / "code")
    return home / "minigrid"


@pytest.fixture(scope="session")
def suite_export(small_suites, tmp_path_factory):
    directory = tmp_path_factory.mktemp("one") / "export"
    export_suites(directory, small_suites["doorkey"].directory, workers=1)
    return directory


@pytest.fixture(scope="session")
def published_commits(hub, release_export, suite_export, tmp_path_factory):
    """Two revisions of zhangdw/minigrid: the whole release, then one suite over it."""
    publisher = SubprocessRunner(tmp_path_factory.mktemp("publisher"), hub.url)
    return [
        publisher.fairgrid("publish", directory, "zhangdw/minigrid").stdout.strip()
        for directory in (release_export, suite_export)
    ]
