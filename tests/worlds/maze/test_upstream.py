"""Differential tests against the unmodified `memory-maze` package, whose envs take seconds to create."""

import json
import os
from contextlib import closing

import numpy as np
import pytest

import fairgrid
from fairgrid.errors import CheckError
from fairgrid.worlds.maze import episode, rules, upstream
from fairgrid.worlds.maze.native import compare_rollouts
from fairgrid.worlds.registry import make_source

pytestmark = pytest.mark.needs("memory_maze")


def open_upstream_env(size, seed, **options):
    return closing(getattr(upstream.import_tasks(), f"memory_maze_{size}x{size}")(seed=seed, **options))


def assert_rollouts_match(env, upstream_env, targets, transform_action=lambda action: action):
    """Compare both envs until the score is `targets`. A burst of random actions causes wall contacts."""
    rng = np.random.default_rng(0)
    for step_index in range(600):
        state = env.get_state()
        if state["score"] == targets:
            return
        action = transform_action(int(rng.integers(6)) if 10 <= step_index < 30 else env.world.plan(state))
        observation, reward, _, truncated, _ = env.step(action)
        step = upstream_env.step(action)
        np.testing.assert_equal(observation, step.observation)
        assert observation in env.observation_space
        assert (reward, truncated) == (step.reward, step.last())
        assert env.get_state()["qvel"] == upstream_env.physics.data.qvel.tolist()
    pytest.fail("the planner reached too few targets")


# Seed 68 starts with its target in the center cell, for which upstream rewards the first step.
@pytest.mark.parametrize(("size", "seed", "targets"), [(9, 68, 5), (11, 1, 2), (13, 2, 2), (15, 3, 2)])
def test_shipped_task_matches_upstream_with_the_same_seed(get_shipped_state, size, seed, targets):
    env = fairgrid.make(rules.get_env_id(size), image_only_obs=False)
    observation, _ = env.reset(options={"state": get_shipped_state(size, seed)})
    with open_upstream_env(size, seed) as upstream_env:
        np.testing.assert_equal(observation, upstream_env.reset().observation)
        assert round(upstream_env._time_limit * 4) == env.get_state()["max_steps"]
        assert_rollouts_match(env, upstream_env, targets)


def test_global_observables_and_the_options_that_change_the_view():
    options = {
        "global_observables": True,
        "show_path": True,
        "good_visibility": True,
        "camera_resolution": 128,
    }
    source = make_source("memory-maze-9x9", {"randomize_colors": True, "good_visibility": True}, None)
    env = fairgrid.make("memory-maze-9x9", **options)
    observation, _ = env.reset(options={"state": source.generate(5)})
    with open_upstream_env(9, 5, randomize_colors=True, **options) as upstream_env:
        np.testing.assert_equal(observation, upstream_env.reset().observation)
        assert_rollouts_match(env, upstream_env, 2)


def test_continuous_actions_at_another_rate_from_the_top_camera(get_shipped_state):
    from fairgrid.adapters.dm_env import ContinuousEnv  # needs the maze extra

    options = {"control_freq": 8, "top_camera": True, "target_color_in_image": False, "image_only_obs": False}
    env, rng = ContinuousEnv("memory-maze-9x9", **options), np.random.default_rng(1)
    observation, _ = env.reset(options={"state": get_shipped_state(9, 4)})
    assert env.get_state()["max_steps"] == 2000
    with open_upstream_env(9, 4, discrete_actions=False, **options) as upstream_env:
        np.testing.assert_equal(observation, upstream_env.reset().observation)
        controls = np.array(list(rules.CONTROLS.values()))
        assert_rollouts_match(env, upstream_env, 1, lambda action: controls[action] + rng.normal(0, 0.1, 2))


def test_a_state_restores_in_a_differently_seeded_env_in_another_process(run_python):
    env = fairgrid.make("memory-maze-9x9", observation="target")
    env.reset(options={"state": make_source("memory-maze-9x9", {"randomize_colors": True}, 170).generate(0)})
    for _ in range(45):
        env.step(env.world.plan(env.get_state()))
    state, actions, expected = env.get_state(), [], []
    assert state["score"] and any(state["qvel"])
    while not env.world.get_outcome(env.get_state()):
        actions.append(env.world.plan(env.get_state()))
        _, reward, _, truncated, _ = env.step(actions[-1])
        expected.append([reward, truncated, env.get_state()["target"], env.get_state()["qpos"]])
    assert sum(step[0] for step in expected) >= 3

    # The subprocess renders with OSMesa, so it compares images there.
    script = """
        import json, sys
        import fairgrid
        from fairgrid.worlds.maze import native, options

        state, actions = json.load(sys.stdin)
        upstream_env, step = native.restore_env(state, options.MazeOptions(), seed=999)
        env = fairgrid.make("memory-maze-9x9")
        assert (env.reset(seed=5, options={"state": state})[0] == step.observation).all()
        steps = []
        for action in actions:
            step = upstream_env.step(action)
            assert (env.step(action)[0] == step.observation).all()
            assert env.get_state()["qpos"] == upstream_env.physics.data.qpos.tolist()
            target = upstream_env.task._current_target_ix
            steps.append([step.reward, step.last(), target, env.get_state()["qpos"]])
        upstream_env.close()
        print(json.dumps(steps))
    """
    osmesa = os.environ | {"MUJOCO_GL": "osmesa", "PYOPENGL_PLATFORM": "osmesa"}
    assert json.loads(run_python(script, input=json.dumps([state, actions]), env=osmesa)) == expected


def test_restore_native_gives_upstreams_env_and_leaves_it_usable(get_shipped_state):
    state, env = get_shipped_state(9, 68), fairgrid.make("memory-maze-9x9", image_only_obs=False)
    env.reset(options={"state": state})
    with closing(fairgrid.restore_native(state)) as upstream_env:
        assert type(upstream_env).__module__ == "memory_maze.wrappers"
        assert_rollouts_match(env, upstream_env, 2)
        restored = str(upstream_env.task._maze_arena.maze.variations_layer)
        assert upstream_env.reset().first()
        assert str(upstream_env.task._maze_arena.maze.variations_layer) != restored

        # The comparison used by builds and `verify --native` detects a different maze.
        simulator = env.world.make_simulator([], 1, "rgb")
        simulator.set_state(0, state)
        step = upstream_env.step(0)
        with pytest.raises(CheckError, match="image and position"):
            compare_rollouts(simulator, upstream_env, step._replace(observation=step.observation["image"]), 5)


def test_native_certification_detects_a_changed_rule(maze, get_shipped_state, monkeypatch):
    monkeypatch.setattr(
        episode, "sample_next_target", lambda seed, draws, count, reached, _: (reached, draws)
    )
    with pytest.raises(CheckError, match=r"target at step [1-9]"):
        maze.world.verifier.certify(get_shipped_state(9, 128), None, "native")
