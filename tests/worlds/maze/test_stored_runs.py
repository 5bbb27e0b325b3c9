"""Runs of the fast engine's protocol v1. fairgrid 0.2.1 wrote `stored/fast-v1`."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import fairgrid
from fairgrid.errors import InputError

SUITE = "memory-maze-9x9"
V1_PROTOCOL, V2_PROTOCOL = "memory-maze-9x9-fast-v1", "memory-maze-9x9-fast-v2"
V1_DIGEST = "764e0a290ef7a3fb22436e3d3f85c3b62025e767bf863d242991f904e68e6199"


@pytest.fixture
def stored_run(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored/fast-v1", tmp_path / "stored")


def test_a_v1_run_opens_with_its_stored_scores(stored_run):
    (run,) = fairgrid.report_runs(stored_run)["runs"]
    assert (run["protocol"], run["suite_digest"]) == (V1_PROTOCOL, V1_DIGEST)
    assert (run["episodes"], run["mean_reward"], run["success_rate"]) == (2, 36, 0.5)
    assert run["metrics"] == json.loads((stored_run / "summary.json").read_text())["metrics"]


def test_v1_and_v2_runs_are_neither_pooled_nor_paired(stored_run, tmp_path):
    new_run = tmp_path / "new"
    fairgrid.run_eval(SUITE, policy="oracle", tasks=1, engine="fast", out=new_run)
    report = fairgrid.report_runs(stored_run, new_run)
    assert [run["protocol"] for run in report["runs"]] == [V1_PROTOCOL, V2_PROTOCOL]
    assert not any(comparison["tasks"] for comparison in report["comparisons"])

    labels = {stored_run: {"method": "planner", "seed": 0}, new_run: {"method": "planner", "seed": 1}}
    methods = fairgrid.report_runs(stored_run, new_run, labels=labels)["methods"]
    assert [method["seeds"] for method in methods] == [1, 1]


def test_resuming_a_v1_run_never_adds_v2_episodes(stored_run):
    arguments = {"policy": "oracle", "tasks": 3, "out": stored_run, "resume": True}
    with pytest.raises(InputError, match=V1_PROTOCOL):
        fairgrid.run_eval(SUITE, engine="fast-v2", **arguments)

    fairgrid.run_eval(SUITE, engine="fast", **arguments)
    (run,) = fairgrid.report_runs(stored_run)["runs"]
    assert (run["episodes"], run["protocol"], run["suite_digest"]) == (3, V1_PROTOCOL, V1_DIGEST)


def test_a_run_of_a_suite_loaded_with_an_engine_opens(tmp_path):
    suite = fairgrid.load_suite(SUITE, engine="fast")
    summary = fairgrid.run_eval(suite, policy="random", tasks=1, out=tmp_path)
    (run,) = fairgrid.report_runs(tmp_path)["runs"]
    assert (run["protocol"], run["mean_reward"]) == (V2_PROTOCOL, summary["mean_reward"])


@pytest.mark.needs("labmaze")
def test_v1_renders_the_pixels_of_the_released_version():
    image, _ = fairgrid.make(SUITE, "validation", engine="fast-v1").reset(options={"index": 0})
    assert hashlib.sha256(image).hexdigest()[:16] == "7ad482b3ad49c8f7"
