"""Runs that fairgrid 0.1.0 stored find their suites again, though those are now split another way."""

import json
from pathlib import Path

import pytest

import fairgrid
from fairgrid.errors import InputError
from fairgrid.suite import cache
from fairgrid.suite.derive import derive_suite
from fairgrid.suite.run_lookup import find_run_suite

STORED = Path(__file__).parent / "stored_runs_v1"


@pytest.fixture(scope="module", autouse=True)
def use_empty_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "get_cache_directory", lambda: directory)
        yield


@pytest.mark.parametrize("name", sorted(directory.name for directory in STORED.iterdir()))
def test_stored_run_finds_its_tasks_and_they_give_its_rewards(name):
    settings = json.loads((STORED / name / "run.json").read_text())
    logged, digest = settings["suite"], settings["conditions"]["suite_digest"]
    suite = find_run_suite(logged["location"], logged["revision"], logged["arguments"], digest)
    assert (suite.digest, suite.name) == (digest, logged["name"])
    env = fairgrid.make(suite, "validation")
    for episode in map(json.loads, (STORED / name / "episodes.jsonl").read_text().splitlines()):
        env.reset(options={"task_id": episode["task_id"]})
        rewards = [env.step(suite.world.actions.index(action))[1] for action in episode["actions"]]
        assert sum(rewards) == pytest.approx(episode["reward"])


def test_moved_parent_is_accepted_and_another_suite_is_rejected(tmp_path):
    parent = fairgrid.build_suite(tmp_path / "moved", seeds=range(60), workers=1)
    digest = derive_suite(parent, {"size": 5}).digest
    assert find_run_suite("gone", None, {"size": 5}, digest, parent.directory).digest == digest
    with pytest.raises(InputError, match="no such directory"):
        find_run_suite("gone", None, {"size": 5}, digest)
    with pytest.raises(InputError, match="not the suite that was played"):
        find_run_suite(str(parent.directory), None, {"size": 5}, "0" * 64)
