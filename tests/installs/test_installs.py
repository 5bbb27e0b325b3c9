"""fairgrid in environments other than this one. They are made from the package index with uv."""

import json

import pytest

import fairgrid
from fairgrid.suite.shipped import list_shipped_suites
from hub.users import CHECKOUT, STOCK_DATASETS_SCRIPT, read_directory_files

pytestmark = pytest.mark.installs

REPO = "zhangdw/minigrid"
VERIFIED = "OK: 3,343 candidates = 2,886 train + 256 validation + 201 reserved"

# Follows a line that sets `splits` and `stream`.
CHECK_ROWS = """
import hashlib, json
assert splits.num_rows == {"train": 2886, "validation": 256}
rows = splits["validation"].shuffle(0).select(range(8)).filter(lambda row: True).map(lambda row: {"n": 1})
for row in [*rows, *stream.take(3)]:
    assert hashlib.sha256(row["image"].tobytes()).hexdigest() == row["metadata"]["image_sha256"]
    text = json.dumps(row["initial_state"], sort_keys=True, separators=(",", ":"))
    assert hashlib.sha256(text.encode()).hexdigest() == row["metadata"]["task_id"]
assert rows.with_format("numpy")[:2]["image"].shape == (2, 448, 448, 3)
"""
LOAD = """
import fairgrid
splits, stream = fairgrid.load_dataset(), fairgrid.load_dataset(split="train", streaming=True)
"""


@pytest.fixture(scope="module")
def pinned(make_environment):
    return make_environment("3.12", "-r", CHECKOUT / "requirements.txt")


@pytest.fixture(scope="module")
def datasets_3(make_environment):
    return make_environment("3.12", "-r", CHECKOUT / "requirements.txt", "datasets==3.6.0")


@pytest.fixture(scope="module")
def datasets_4(make_environment, wheel):
    return make_environment("3.13", wheel, "datasets>=4,<5")


@pytest.fixture(scope="module")
def revision(datasets_4):
    """Of the whole release, exported and published from an installed wheel."""
    datasets_4.fairgrid("export", "export")
    return datasets_4.fairgrid("publish", "export", REPO).stdout.strip()


def test_installed_wheel_verifies_and_loads(datasets_4):
    output = datasets_4.run(datasets_4.home / "env/bin/fairgrid", "verify").stdout
    assert VERIFIED in output
    assert "python3.13/site-packages/fairgrid/release/fairness" in output
    datasets_4.python("-c", LOAD + CHECK_ROWS)


def test_clone_that_converts_line_endings_verifies(pinned, repository, tmp_path):
    pinned.run("git", "clone", "--config", "core.autocrlf=true", repository, tmp_path)
    output = pinned.python(tmp_path / "code/restore_and_verify.py", "--bfs").stdout
    assert VERIFIED in output
    assert f"root checksums ({tmp_path})" in output


def test_pinned_versions_build_the_same_data(pinned, repository, tmp_path):
    pinned.fairgrid("build", "--out", tmp_path, cwd=repository / "code")
    built, shipped = read_directory_files(tmp_path), read_directory_files(repository / "fairness")
    assert json.loads(built["provenance.json"])["versions"]["numpy"] == "1.26.4"
    names = built.keys() - {"provenance.json", "checksums.json"}  # these record the versions
    assert len(names) == 6
    assert [name for name in names if built[name] != shipped[name]] == []


def test_script_runs_on_datasets_3(datasets_3, repository):
    load = f"""
import datasets, functools
load = functools.partial(datasets.load_dataset, {str(repository / "minigrid.py")!r}, trust_remote_code=True)
splits, stream = load(), load(split="train", streaming=True)
assert "battery" in load("robocourier", split="validation")[0]["initial_state"]
"""
    datasets_3.python("-c", load + CHECK_ROWS, cwd=repository)
    assert not list(repository.rglob("fairgrid.lock"))  # an installed package may be read-only


@pytest.mark.parametrize("reader", ["datasets_3", "datasets_4", "pinned"])
def test_stock_datasets_loads_what_a_wheel_published(request, revision, reader):
    # Each kind of state is read by all three versions, and every suite by the newest.
    kinds = {fairgrid.load_suite(name).world.columns.state_type: name for name in list_shipped_suites()}
    configs = list(list_shipped_suites() if reader == "pinned" else kinds.values())
    sizes = json.loads(
        request.getfixturevalue(reader).python("-c", STOCK_DATASETS_SCRIPT, REPO, revision, *configs).stdout
    )
    assert sizes.pop("default") == {"train": 2886, "validation": 256}
    assert list(sizes) == configs


def test_download_verifies_and_installs(make_environment, pinned, revision, repository):
    directory = pinned.download(REPO, revision, "--local-dir", "download")
    assert read_directory_files(directory / "code") == read_directory_files(repository / "code")
    output = pinned.python(directory / "code/restore_and_verify.py", "--revision", revision).stdout
    assert VERIFIED in output
    assert "complete and unmixed" in output
    make_environment("3.14", directory).python("-c", LOAD + CHECK_ROWS)
