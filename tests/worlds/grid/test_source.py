"""Building suites from registered and custom MiniGrid envs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

import custom_worlds
import fairgrid
from fairgrid.errors import InputError
from fairgrid.suite.verify import verify_suite
from fairgrid.worlds.registry import make_source

FILE = Path(custom_worlds.__file__)
EXCLUDED = ("Dynamic", "Fetch", "GoTo", "Memory", "PutNear", "RedBlue", "Playground", "WFC")
# The first id of each class; examples/gallery.py builds them all.
IDS = {
    spec.entry_point: name
    for name, spec in reversed(gymnasium.registry.items())
    if name.startswith("MiniGrid-") and not any(word in name for word in EXCLUDED)
}


@pytest.mark.parametrize("env_id", IDS.values())
def test_every_class_without_a_mission_builds(env_id, tmp_path):
    suite = fairgrid.build_suite(tmp_path / "suite", env_id, seeds=range(3), validation=0, workers=1)
    assert verify_suite(suite.directory, bfs=True, workers=1).problems == []
    task = suite["train"][0]
    native_env = gymnasium.make(env_id).unwrapped
    native_env.reset(seed=task.metadata["seed"])
    assert (task.initial_state["grid"], task.initial_state["mission"]) == (
        native_env.grid.encode().tolist(),
        native_env.mission,
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("OwnStep", "OwnStep has its own step"),
        ("OwnReward", "OwnReward has its own _reward"),
        ("OwnObject", "Ice has its own can_overlap"),
        ("PatchedObject", "Goal has its own can_overlap"),
        ("LinkedDoors", "linked doors"),
        ("Hurried", "rules that are not modelled"),
    ],
)
def test_custom_rules_are_hosted_with_a_reason(name, message, cli, tmp_path):
    small = '{"width": 6, "height": 5, "max_steps": 30}'
    result = cli("build", "--env", f"{FILE}:{name}", "--env-args", small, "--seeds", "4", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert message in result.output and f"{name} is hosted" in result.output
    assert fairgrid.load_suite(tmp_path).world.kind == "hosted"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("BareObject", "WorldObj has no render method"),
        ("Unrepeatable", "depend on its seed alone"),
        ("NoGoal", "nothing is solvable"),
        ("OpenEdge", "walls do not enclose"),
        ("Broken", r"custom_worlds.py:\d+: AssertionError: mauve"),
        ("Absent", "defines no 'Absent'"),
    ],
)
def test_invalid_envs_are_rejected_without_output(name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fairgrid.build_suite(tmp_path / "suite", f"{FILE}:{name}", seeds=range(40), workers=1)
    assert list(tmp_path.iterdir()) == []


def test_suite_loads_without_its_source_file(tmp_path, cli):
    source_file = Path(shutil.copy(FILE, tmp_path / "my world.py"))
    arguments = '{"agent_view_size": 5, "see_through_walls": true}'
    built = cli(
        "build",
        "--env",
        f"{source_file}:BoxedKey",
        "--env-args",
        arguments,
        "--seeds",
        "0:300",
        "--out",
        tmp_path / "s",
    )
    assert built.exit_code == 0, built.output
    source_file.unlink()
    subprocess.run(
        [sys.executable, "-m", "fairgrid", "verify", "--bfs", "--native", "s"], cwd=tmp_path, check=True
    )

    suite = fairgrid.load_suite(tmp_path / "s")
    assert str(tmp_path) not in (suite.directory / "suite.json").read_text()
    assert "drop" in suite.world.actions
    assert len({task.initial_state["mission"] for task in suite["train"]}) == 3
    assert suite["train"][0].initial_state["contents"][0]["object"] == [5, 0, 0]
    assert fairgrid.make(suite, observation="view").reset()[0].shape == (5, 5, 3)
    check_env(fairgrid.make(suite, observation="text"))
    assert fairgrid.make(suite).reset()[0].shape == (6 * 49, 9 * 49, 3)


def test_protocol_is_extended_for_a_late_seed(tmp_path):
    assert "drop" not in make_source(custom_worlds.RareBox, {}, None).world.actions
    suites = [
        fairgrid.build_suite(
            tmp_path / str(workers), custom_worlds.RareBox, seeds=range(600), workers=workers
        )
        for workers in (1, 2)
    ]
    assert suites[0] == suites[1] and "drop" in suites[0].world.actions
    assert any(task.initial_state["contents"] for task in suites[0].candidates)


def test_generators_with_global_rngs_are_deterministic(tmp_path):
    first, second = (
        fairgrid.build_suite(tmp_path / name, custom_worlds.GlobalRandom, seeds=range(60)) for name in "ab"
    )
    assert first == second


def test_tasks_longer_than_max_steps_are_counted_and_excluded(tmp_path):
    suite = fairgrid.build_suite(tmp_path / "s", seeds=range(200), max_steps=15)
    assert max(task.metadata["shortest_length"] for task in suite.candidates) == 15
    counts = json.loads((suite.directory / "provenance.json").read_text())["counts"]
    assert counts["unreachable"] > 50 and counts["candidate"] == len(suite.candidates)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "MiniGrid-LavaGapS5-v0", "--validation", "3"], "too few distinct states"),
        (["--env", "MiniGrid-Playground-v0"], "nothing is solvable"),
        (["--env", "MiniGrid-DoorKy-8x8-v0"], "Did you mean"),
        (["--env", "CartPole-v1"], "not a MiniGridEnv"),
        (["--env", "nowhere.py:Env"], "no such file"),
        (["--env", FILE], "name the class too"),
        (["--env-args", '{"sise": 6}'], "unexpected keyword argument 'sise'"),
        (["--env-args", '{"size": 6, "size": 7}'], "given twice"),
        (["--env-args", "{'size': 6}"], "not valid JSON"),
        (["--env-args", '{"size": 300}'], "past the limit of 128"),
        (["--seeds", "9:3"], "non-empty range"),
        (["--seeds", "0:99999999999"], "limit of 10,000,000"),
    ],
)
def test_invalid_build_arguments_exit_2_with_the_cause(cli, tmp_path, arguments, message):
    result = cli("build", "--out", tmp_path / "s", "--seeds", "0:50", *arguments)
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_env_args_accept_json_lists_as_positions(cli, tmp_path):
    arguments = [
        "--env",
        "minigrid.envs:EmptyEnv",
        "--env-args",
        '{"agent_start_pos": [2, 3]}',
        "--validation",
        "0",
    ]
    assert cli("build", *arguments, "--seeds", "4", "--out", tmp_path / "s").exit_code == 0
    assert [state["agent_pos"] for state in fairgrid.load_suite(tmp_path / "s")["train"].states] == [[2, 3]]
