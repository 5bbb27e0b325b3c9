import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile

import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.files import get_cache_directory
from fairgrid.suite import cache
from fairgrid.suite.audit import audit_suite
from fairgrid.suite.derive import derive_suite
from fairgrid.suite.verify import verify_suite
from suite import generators


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path / "cache")


def test_deriving_with_other_arguments(small_suite, tmp_path):
    assert derive_suite(small_suite, {"size": 8}) is small_suite
    smaller = derive_suite(small_suite, {"size": 6})
    assert smaller["validation"][0].initial_state["width"] == 6
    assert smaller != small_suite and derive_suite(small_suite, {"size": 6}).directory == smaller.directory

    user_suite = fairgrid.build_suite(tmp_path / "own", generators.Paraphrased, seeds=range(30), workers=1)
    with pytest.raises(InputError, match="never run from a suite"):
        derive_suite(user_suite, {"size": 7})


@pytest.mark.parametrize(
    ("env", "holdout", "unit", "changes"),
    [
        (
            "MiniGrid-DoorKey-8x8-v0",
            "state",
            "scene",
            [{"max_steps": 17}, {"agent_view_size": 5}, {"size": 6}, {"size": 6, "max_steps": 13}],
        ),
        (
            "MiniGrid-DoorKey-8x8-v0",
            "layout",
            "layout",
            [
                {"max_steps": 20},
                {"size": 5},
                {"size": 5, "max_steps": 30},
                {"size": 6},
                {"size": 6, "max_steps": 14},
            ],
        ),
        (
            "robocourier",
            "layout",
            "layout",
            [{"battery_max": 31}, {"grid_size": 6, "battery_max": 12}, {"grid_size": 6, "battery_max": 14}],
        ),
        ("doorkey-8x8-varied", "layout", "layout", [{"max_steps": 14}]),
    ],
)
def test_derived_sets_agree_with_their_parent_and_each_other_and_verify(
    tmp_path, env, holdout, unit, changes
):
    parent = fairgrid.build_suite(tmp_path / "parent", env, seeds=range(200), holdout=holdout, workers=1)
    family = [parent, *(derive_suite(parent, arguments) for arguments in changes)]
    for suite, other in itertools.product(family, family):
        shared, total = audit_suite(suite, other)[unit]
        assert shared == 0 < total, (suite.name, other.name)
    for suite in family:
        assert verify_suite(suite.directory, workers=1).problems == []


@pytest.mark.parametrize("arguments", [{"max_steps": 100}, {"agent_view_size": 5}])
def test_rule_changes_keep_the_parent_validation_seeds(small_suite, arguments):
    family = derive_suite(small_suite, arguments), small_suite
    derived_seeds, parent_seeds = (
        {task.metadata["seed"] for task in suite["validation"]} for suite in family
    )
    assert derived_seeds == parent_seeds


def test_no_argument_turns_a_suite_into_one_that_trains_on_the_published_validation(doorkey, tmp_path):
    parent = fairgrid.build_suite(tmp_path / "s", "MiniGrid-DoorKey-6x6-v0", seeds=range(200), workers=1)
    assert audit_suite(doorkey, derive_suite(parent, {"size": 8}))["scene"].shared == 0


def test_cache_is_keyed_by_code_and_rebuilt_if_corrupt(small_suite, monkeypatch):
    first = derive_suite(small_suite, {"size": 5})
    (first.directory / "train.jsonl").unlink()
    assert derive_suite(small_suite, {"size": 5})["train"]
    monkeypatch.setattr(cache, "compute_code_digest", lambda: "other code")
    assert derive_suite(small_suite, {"size": 5}).directory != first.directory


def test_unwritable_cache_falls_back_to_a_temporary_directory(small_suite, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file, in which not even root can create a directory")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    derived = derive_suite(small_suite, {"size": 5})
    assert derived["validation"] and derive_suite(small_suite, {"size": 5}).directory == derived.directory


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_daemonic_process_can_derive(small_suite, monkeypatch):
    monkeypatch.setattr("fairgrid.suite.workers.CORE_COUNT", 2)
    child = multiprocessing.get_context("fork").Process(
        target=derive_suite, args=(small_suite, {"size": 6}), daemon=True
    )
    child.start()
    child.join()
    assert child.exitcode == 0


def test_processes_can_derive_the_same_suite_at_once(small_suite, tmp_path):
    script = "import fairgrid, sys; from fairgrid.suite.derive import derive_suite; "
    script += "print(derive_suite(fairgrid.load_suite(sys.argv[1]), {'max_steps': 90}).digest)"
    environment = os.environ | {
        "FAIRGRID_CACHE": str(tmp_path),
        "NUMBA_CACHE_DIR": str(get_cache_directory()),
    }
    command = [sys.executable, "-c", script, small_suite.directory]
    runs = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    # Stored run logs find a derived suite again by its digest.
    assert [run.communicate()[0][:16] for run in runs] == ["39f0e64eae146bf8"] * 2
