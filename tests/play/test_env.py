import json
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import fairgrid
from fairgrid.errors import EpisodeError, InputError


def test_reset_selects_by_id_prefix_index_state_or_seed(doorkey):
    env, task = fairgrid.make(split="validation", observation="grid"), doorkey["validation"][9]
    for options in (
        {"task_id": task.task_id},
        {"task_id": task.task_id[:9].upper()},
        {"index": 9},
        {"state": task.initial_state},
    ):
        assert env.reset(options=options)[1] == {
            "task_id": task.task_id,
            "success": False,
            "is_success": False,
        }
        assert env.get_state() == task.initial_state
    sampled_ids = [[env.reset(seed=seed)[1]["task_id"], env.reset()[1]["task_id"]] for seed in (0, 1, 0)]
    assert sampled_ids[0] == sampled_ids[2] != sampled_ids[1]


def test_env_rejects_tasks_of_another_split(doorkey):
    held_out = {"task_id": doorkey["validation"][0].task_id}
    with pytest.raises(InputError, match="not in train"):
        fairgrid.make(split="train").reset(options=held_out)
    assert fairgrid.make().reset(options=held_out)[1]["task_id"] == held_out["task_id"]


def test_single_pass_plays_each_task_once_with_per_episode_seeds(doorkey):
    env = fairgrid.make(split="validation", observation="view", order="once")
    assert [env.reset(seed=seed)[1]["task_id"] for seed in range(256)] == doorkey["validation"].task_ids
    with pytest.raises(EpisodeError, match="played once"):
        env.reset()
    assert env.reset(seed=0)[1]["task_id"] == doorkey["validation"].task_ids[0]


def test_success_on_the_last_step_is_rewarded_once(doorkey):
    env, state = fairgrid.make(observation="view"), doorkey["train"][0].initial_state
    solution = doorkey.world.solver.solve(state)
    env.reset(options={"state": state | {"step_count": 64 - len(solution)}})
    *_, (_, reward, terminated, truncated, info) = map(env.step, solution)
    assert (reward, terminated, truncated, info["success"]) == (1 - 0.9, True, True, True)
    for _ in range(2):
        with pytest.raises(EpisodeError, match="has ended"):
            env.step(2)
        env.reset(options={"state": env.get_state() | {"step_count": 30}})  # on the goal, with time left
    assert env.reset()[1]["success"] is False


@pytest.mark.parametrize("action", [5, -1, 2**70, 1.0, "left", None, np.array([0, 1])])
def test_invalid_action_is_rejected_without_side_effects(action):
    env = fairgrid.make(observation="view")
    env.reset(seed=0)
    before = env.get_state()
    with pytest.raises(InputError, match="4 toggle"):
        env.step(action)
    assert env.get_state() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task_id": "xyz"}, "unknown task"),
        ({"task_id": "0"}, "give more digits"),
        ({"task_id": 7}, "task_id must be a str"),
        ({"index": 2886}, "from 0 to 2885"),
        ({"index": -1}, "from 0 to 2885"),
        ({"index": 0, "task_id": "0"}, "not both"),
        ({"state": {}}, "schema"),
        ({"task": "00"}, "unknown reset option"),
    ],
)
def test_invalid_reset_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        fairgrid.make().reset(options=options)


@pytest.mark.parametrize(
    "arguments",
    [{"split": "test"}, {"observation": "depth"}, {"order": "best"}, {"tile": 8}, {"render_mode": "human"}],
)
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(InputError):
        fairgrid.make(**arguments)


@pytest.mark.parametrize("engine", ["fast-v1", "fast-v2", "fast"])
def test_spec_of_a_loaded_suite_recreates_its_engine(engine):
    suite = fairgrid.load_suite("memory-maze-9x9", engine=engine)
    recreated = gymnasium.make(fairgrid.make(suite).spec).unwrapped
    assert (recreated.world.protocol, recreated.suite.digest) == (suite.world.protocol, suite.digest)


def test_step_before_reset_raises():
    with pytest.raises(EpisodeError, match="reset first"):
        fairgrid.make().step(0)


def test_state_restores_in_another_process_and_in_minigrid():
    env = fairgrid.make(observation="view")
    env.reset(seed=3)
    solution = env.world.solver.solve(env.get_state())
    for action in solution[:-3]:
        env.step(action)
    script = """
import json, sys, fairgrid
state, actions = json.load(sys.stdin)
env, native = fairgrid.make(observation="view"), fairgrid.restore_native(state)
env.reset(options={"state": state})
actual = [env.step(action)[:2] for action in actions]
expected = [native.step([0, 1, 2, 3, 5][action])[:2] for action in actions]
print(json.dumps([[[o.tolist(), r] for o, r in actual], [[o["image"].tolist(), r] for o, r in expected]]))
"""
    payload = json.dumps([env.get_state(), solution[-3:]])
    result = subprocess.run(
        [sys.executable, "-c", script], input=payload, capture_output=True, text=True, check=True
    )
    expected = [[view.tolist(), reward] for view, reward, *_ in map(env.step, solution[-3:])]
    assert json.loads(result.stdout) == [expected, expected]


def test_anchors_depend_on_state_and_not_on_history():
    def play_actions(*actions, index=0):
        env = fairgrid.make(observation="view")
        env.reset(options={"index": index})
        for action in actions:
            env.step(action)
        return env

    assert play_actions(0, 1).anchor() == play_actions(1, 0).anchor() != play_actions().anchor()
    assert (
        play_actions(0, 1).anchor(time=False)
        == play_actions().anchor(time=False)
        != play_actions(0).anchor(time=False)
    )
    assert play_actions().anchor() != play_actions(index=1).anchor()
    original, restored = play_actions(0, 2), play_actions()
    restored.reset(options={"state": original.get_state(), "task_id": original.task_id})
    assert (
        restored.anchor() == original.anchor() == fairgrid.anchor_key(original.task_id, original.get_state())
    )


def test_text_observation_renders_the_board(doorkey):
    text, _ = fairgrid.make(observation="text").reset(options={"index": 0})
    assert text.splitlines()[:8] == [
        "## ## ## ## ## ## ## ##",
        "## .. .. ## .. .. .. ##",
        "## .. .. Ly .. .. .. ##",
        "## vv Ky ## .. .. .. ##",
        "## .. .. ## .. .. .. ##",
        "## .. .. ## .. .. .. ##",
        "## .. .. ## .. .. Gg ##",
        "## ## ## ## ## ## ## ##",
    ]
    assert text.endswith("Facing: south\nCarrying: nothing")


@pytest.mark.parametrize("imports", ["fairgrid, gymnasium", "gymnasium, fairgrid"])
def test_gymnasium_ids_are_registered_in_either_import_order(imports):
    script = f"""
import {imports}
assert gymnasium.make("fairgrid/DoorKey-8x8-v0").reset()[0].shape == (448, 448, 3)
envs = gymnasium.make_vec("fairgrid/Suite-v0", 3, suite="lava-crossing", observation="view")
assert type(envs).__name__ == "VectorTaskEnv" and envs.reset()[0].shape == (3, 7, 7, 3)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
