"""Nothing that validation shows is in training, within a suite or across the shipped ones."""

import json
from pathlib import Path

import pytest

import fairgrid
from fairgrid.suite.audit import audit_suite
from fairgrid.suite.build import reselect_suite
from fairgrid.suite.shipped import list_shipped_suites
from fairgrid.suite.verify import verify_suite
from suite import generators

LEAKING_SUITE = Path(__file__).parent / "format-1-paraphrased"  # Paraphrased, as fairgrid 0.1.0 split it


def collect_image_hashes(split):
    return {task.metadata["image_sha256"] for task in split}


def collect_scenes(split):
    return {json.dumps([state["grid"], state["agent_pos"]]) for state in split.states}


@pytest.mark.parametrize(
    ("env", "arguments"),
    [(generators.Paraphrased, {}), (generators.Paraphrased, {"wordings": 99}), (generators.PaintedLava, {})],
)
def test_scene_or_image_stays_on_one_side(tmp_path, env, arguments):
    suite = fairgrid.build_suite(tmp_path / "built", env, arguments, seeds=range(400), workers=1)
    train, validation = suite.values()
    assert validation and 2 * len(train) >= len(suite.candidates)
    assert not collect_image_hashes(train) & collect_image_hashes(validation) and not collect_scenes(
        train
    ) & collect_scenes(validation)
    result = verify_suite(suite.directory, workers=1)
    assert result.problems == result.warnings == []
    assert reselect_suite(suite, tmp_path / "again") == suite


def test_legacy_leak_is_reported_and_removed_by_reselection(cli, tmp_path):
    suite = fairgrid.load_suite(LEAKING_SUITE)
    train_hashes = collect_image_hashes(suite["train"])
    leaked = sum(task.metadata["image_sha256"] in train_hashes for task in suite["validation"])
    overlaps = audit_suite(suite)
    assert overlaps["group"].shared == 0 < leaked == overlaps["picture"].shared <= overlaps["scene"].shared
    result = cli("verify", LEAKING_SUITE, "--workers", 1)
    assert result.exit_code == 0 and "share a scene or an image with training" in result.stdout
    assert audit_suite(reselect_suite(suite, tmp_path / "repaired"))["scene"].shared == 0


def test_no_shipped_suite_trains_on_what_the_two_doorkey_tests_hold_out(doorkey):
    varied = fairgrid.load_suite("doorkey-8x8-varied")
    layouts = {varied.world.get_similarity_key(state, "layout") for state in varied["validation"].states}
    assert len(layouts) >= 40
    validation_scenes = collect_scenes(doorkey["validation"])
    for name in list_shipped_suites():
        suite = fairgrid.load_suite(name)
        if suite.world.kind == "minigrid":
            lines = (line for line in suite["train"].lines if b'"width":8' in line)
            states = [json.loads(line)["initial_state"] for line in lines]
            assert validation_scenes.isdisjoint(
                json.dumps([state["grid"], state["agent_pos"]]) for state in states
            ), name
            assert layouts.isdisjoint(suite.world.get_similarity_key(state, "layout") for state in states), (
                name
            )


def test_audit_detects_overlap_despite_different_rules(cli, small_suite, doorkey, tmp_path):
    other = fairgrid.build_suite(tmp_path / "s", seeds=range(150), max_steps=99, validation=0, workers=1)
    report = json.loads(cli("audit", small_suite.directory, "--against", other.directory, "--json").stdout)
    assert report.keys() == {"suite", "digest", "overlap"}
    fractions = {key: overlap["share"] for key, overlap in report["overlap"].items()}
    assert fractions == dict.fromkeys(fractions, 1.0) | {"task": 0.0, "group": 0.0}
    assert audit_suite(small_suite, fairgrid.load_suite("robocourier"))["layout"] == (0, 20)


def test_keep_out_is_recorded_and_survives_reselection(cli, doorkey, small_suite, tmp_path):
    assert audit_suite(doorkey, small_suite)["scene"].shared
    options = "--seeds", 150, "--validation", 20, "--keep-out", "doorkey-8x8", "--workers", 1
    assert cli("build", "--out", tmp_path / "built", *options).exit_code == 0
    suite = fairgrid.load_suite(tmp_path / "built")
    assert suite["validation"].lines == small_suite["validation"].lines
    assert suite == reselect_suite(small_suite, tmp_path / "selected", keep_out=[doorkey])
    assert verify_suite(suite.directory, workers=1).problems == []
    for selected in (suite, reselect_suite(suite, tmp_path / "other", 5, "layout")):
        assert not collect_scenes(selected["train"]) & collect_scenes(doorkey["validation"])


@pytest.mark.parametrize(("turns", "tasks"), [(False, 1), (True, 4)])
def test_world_of_one_scene_builds_with_nothing_held_out(cli, tmp_path, turns, tasks):
    env = "--env", f"{generators.__file__}:OneLayout", "--env-args", json.dumps({"turns": turns})
    result = cli("build", "--out", tmp_path, *env, "--seeds", 64, "--workers", 1)
    assert result.exit_code == 0 and "Nothing is held out" in result.stdout
    suite = fairgrid.load_suite(tmp_path)
    assert (len(suite["train"]), len(suite["validation"]), suite.scored_split) == (tasks, 0, "train")
    assert cli("verify", tmp_path, "--bfs").exit_code == cli("audit", tmp_path).exit_code == 0
    fairgrid.make(tmp_path).reset()
