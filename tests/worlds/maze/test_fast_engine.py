"""The fast engine is deterministic, and close to MuJoCo."""

import hashlib
import json
import pickle

import numpy as np
import pytest
from PIL import Image

import fairgrid
from fairgrid.errors import InputError, UnsupportedError
from fairgrid.suite.shipped import list_shipped_suites
from fairgrid.worlds.maze.fast import lookup_tables

SUITE = "memory-maze-9x9"


def make_fast_env(observation="target", suite=SUITE, **options):
    return fairgrid.make(suite, "validation", observation, engine="fast", **options)


def iter_planner_steps(env, steps):
    for _ in range(steps):
        action = env.world.plan(env.get_state())
        yield action, *env.step(action)[:2]


def test_fast_engine_is_a_separate_protocol_on_the_same_tasks(cli, tmp_path):
    env, mujoco_suite = make_fast_env(), fairgrid.load_suite(SUITE)
    assert (env.world.protocol, mujoco_suite.world.protocol) == (
        "memory-maze-9x9-fast-v2",
        "memory-maze-9x9-v1",
    )
    assert env.suite != mujoco_suite and env.tasks.task_ids == mujoco_suite["validation"].task_ids
    env.reset(options={"index": 3})
    assert json.dumps(env.get_state(), sort_keys=True) == json.dumps(
        env.tasks[3].initial_state, sort_keys=True
    )
    with pytest.raises(InputError, match="only one engine"):
        fairgrid.make("doorkey-8x8", engine="fast")
    with pytest.raises(InputError, match=r"'mujoco', 'fast'.* got 'fast-v3'"):
        fairgrid.make(SUITE, engine="fast-v3")
    with pytest.raises(UnsupportedError, match="top_camera"):
        make_fast_env(top_camera=True)

    assert (
        cli("eval", SUITE, "-p", "oracle", "-n", 1, "-a", '{"engine": "fast"}', "-o", tmp_path).exit_code == 0
    )
    (run,) = json.loads(cli("report", tmp_path, "--json").stdout)["runs"]
    assert run["protocol"] == env.world.protocol and run["mean_reward"] > 20


def test_restored_pickled_and_vector_envs_match_bit_for_bit():
    env, envs = make_fast_env(), fairgrid.make_vec(SUITE, 2, "validation", "target", engine="fast")
    env.reset(options={"index": 0})
    list(iter_planner_steps(env, 70))
    state, copy = json.loads(json.dumps(env.get_state())), pickle.loads(pickle.dumps(env))
    envs.reset(options={"state": state})
    assert envs.anchors()[0] == fairgrid.anchor_key(
        envs.reset(options={"state": state})[1]["task_id"][0], state
    )
    for action, observation, reward in iter_planner_steps(env, 200):
        batch, rewards, *_ = envs.step([action, 0])
        assert (batch[0].tolist(), rewards[0]) == (observation.tolist(), reward)
        copy.step(action)
    assert env.get_state() == envs.get_state(0) == copy.get_state()
    assert env.get_state()["score"] > state["score"] > 0


def test_random_actions_keep_states_valid_until_truncation():
    envs = fairgrid.make_vec("memory-maze-11x11", 32, "validation", "target", engine="fast")
    envs.reset(seed=0)
    for step, actions in enumerate(np.random.default_rng(0).choice([1, 1, 1, 4, 5, 2], (2000, 32)), 1):
        truncated = envs.step(actions)[3]
        assert truncated.tolist() == [step == 2000] * 32
        for state in envs.get_state() if step % 100 == 0 else ():
            envs.world.validate_state(state)


@pytest.mark.parametrize("suite", [name for name in list_shipped_suites() if name.startswith("memory-maze")])
def test_every_shipped_suite_renders_and_scores(suite):
    envs = fairgrid.make_vec(suite, 16, "validation", engine="fast")
    initial_images, _ = envs.reset(seed=0)
    images = envs.step([4] * 16)[0]
    assert images.shape == (16, 64, 64, 3) and np.array_equal(images, envs.render())
    assert (images != initial_images).any(axis=(1, 2, 3)).all()

    env = make_fast_env("rgb", suite)
    env.reset(options={"index": 0})
    assert any(reward for *_, reward in iter_planner_steps(env, 300))


def test_textures_are_fixed_by_the_protocol_version():
    """A different hash needs a new protocol version."""
    assert hashlib.sha256(lookup_tables.build_mipmaps(2)).hexdigest()[:16] == "18ea1d550b0b8d5c"


def test_an_unknown_option_is_a_type_error():
    """TorchRL's GymEnv relies on this message to detect unsupported options."""
    with pytest.raises(TypeError, match="unexpected keyword argument 'frameskip'"):
        make_fast_env(frameskip=1)


def test_show_animates_a_task(cli, tmp_path):
    result = cli("show", "--suite", SUITE, "--engine", "fast", "--out", tmp_path / "task.gif")
    assert result.exit_code == 0, result.output
    with Image.open(tmp_path / "task.gif") as animation:
        assert animation.size == (64, 64) and animation.n_frames > 100


@pytest.mark.needs("memory_maze")
@pytest.mark.parametrize(("suite", "resolution"), [(SUITE, 64), ("memory-maze-15x15", 96)])
def test_each_step_is_close_to_mujoco(suite, resolution):
    options = {"global_observables": True, "camera_resolution": resolution}
    mujoco_env, fast_env = (
        fairgrid.make(suite, "validation", **options),
        make_fast_env("rgb", suite, **options),
    )
    mujoco_env.reset(options={"index": 1})
    fast_env.reset(options={"index": 1})
    pixel_errors, position_errors, target_matches = [], [], []
    for action, expected, reward in iter_planner_steps(mujoco_env, 120):
        actual, fast_reward, *_ = fast_env.step(action)
        position_errors.append(np.linalg.norm(actual["agent_pos"] - expected["agent_pos"]))
        if reward and fast_reward:
            target_matches.append(fast_env.get_state()["target"] == mujoco_env.get_state()["target"])
        same_pose, _ = fast_env.reset(options={"state": mujoco_env.get_state()})
        pixel_errors.append(np.abs(same_pose.pop("image").astype(int) - expected["image"]).mean())
        assert all(np.allclose(value, expected[key], atol=1e-6) for key, value in same_pose.items())
    assert np.mean(pixel_errors) < 3 and np.mean(position_errors) < 0.01
    assert target_matches and all(target_matches)


def test_planner_does_not_oscillate_on_a_waypoint():
    env = make_fast_env(suite="memory-maze-11x11")
    env.reset(options={"index": 22})
    assert sum(reward for *_, reward in list(iter_planner_steps(env, 600))[400:]) >= 3
