"""Nine common patterns of custom MiniGrid class, each compared with the class run directly."""

import copy
import functools
import json
import pickle
import random

import gymnasium
import numpy as np
import pytest
from minigrid import wrappers
from minigrid.core.grid import Grid

import custom_worlds
import fairgrid
from custom_worlds import DETERMINISTIC, PATTERNS
from fairgrid.errors import UnsupportedError
from fairgrid.suite.verify import verify_suite

OBSTACLES = "MiniGrid-Dynamic-Obstacles-Random-6x6-v0"


def make_native_env(env, task):
    native_env = gymnasium.make(env).unwrapped if isinstance(env, str) else env()
    return native_env, native_env.reset(seed=task.metadata["seed"])[0]


@pytest.mark.parametrize("env", [*DETERMINISTIC, OBSTACLES])
def test_rollouts_equal_the_native_class(build_cached_suite, env):
    suite, rng = build_cached_suite(env), random.Random(0)
    actual_env, solutions = fairgrid.make(suite, observation="view"), suite.reference_solutions()
    assert suite.world.kind == "hosted"
    for task in suite.candidates:
        native_env, observation = make_native_env(env, task)
        assert np.array_equal(actual_env.reset(options={"task_id": task.task_id})[0], observation["image"])
        start = solutions.get(task.task_id, [])[: rng.randrange(20)]
        for action in [*start, *rng.choices(range(native_env.action_space.n), k=200)]:
            observation, *expected, _ = native_env.step(action)
            view, *actual, info = actual_env.step(action)
            assert actual == expected and np.array_equal(view, observation["image"])
            if any(actual[1:]):
                break
        assert info["success"] == (expected[1] and expected[0] > 0)
        assert actual_env.get_state()["grid"] == native_env.grid.encode().tolist()


@pytest.mark.parametrize("env", [*PATTERNS, OBSTACLES])
def test_every_state_restores_exactly(build_cached_suite, env):
    suite, rng = build_cached_suite(env), random.Random(1)
    first, second = (fairgrid.make(suite, observation="view") for _ in range(2))
    for index in range(3):
        first.reset(options={"index": index})
        for _ in range(25):
            second.reset(options={"state": json.loads(json.dumps(first.get_state()))})
            random.seed(rng.random())  # the caller's draws must not affect the episode
            action = rng.choice([2, 2, *range(first.action_space.n)])
            step, restored_step = first.step(action), second.step(action)
            assert step[1:4] == restored_step[1:4] and np.array_equal(step[0], restored_step[0])
            assert first.get_state() == second.get_state()
            if any(step[2:4]):
                break


@pytest.mark.parametrize("env", PATTERNS)
def test_the_suite_verifies_with_and_without_its_class(build_cached_suite, env):
    directory = build_cached_suite(env).directory
    assert verify_suite(directory, workers=1).problems == []
    assert verify_suite(directory, bfs=True, native=True, workers=1, env=env).problems == []


@pytest.mark.parametrize("env", [custom_worlds.Inventory, custom_worlds.Trail])
def test_images_equal_the_native_rendering(build_cached_suite, env, monkeypatch):
    suite = build_cached_suite(env)
    task, without_class = suite["train"][0], fairgrid.load_suite(suite.directory).world
    actual_env, (native_env, _) = fairgrid.make(suite, tile_size=8), make_native_env(env, task)
    frame = actual_env.reset(options={"index": 0})[0]
    for action in suite.reference_solutions()[task.task_id]:
        monkeypatch.setattr(Grid, "tile_cache", {})  # MiniGrid's would show the gate as it first was
        assert np.array_equal(frame, native_env.get_frame(highlight=False, tile_size=8))
        frame = actual_env.step(action)[0]
        native_env.step(action)
    assert frame in actual_env.observation_space
    large = native_env.get_frame(highlight=False, tile_size=suite.world.config["tile_size"])
    assert np.array_equal(without_class.draw(actual_env.get_state()), large)


def test_a_custom_object_does_not_share_the_tile_of_its_base_class(build_cached_suite):
    state = build_cached_suite(custom_worlds.Wanderers)["train"][0].initial_state
    size, frame = (
        state["picture"]["tile_size"],
        fairgrid.load_suite(build_cached_suite(custom_worlds.Wanderers).directory).world.draw(state),
    )
    keys = np.argwhere(np.array(state["grid"])[..., 0] == 5)
    corners = [tuple(frame[(y + 1) * size - 1, (x + 1) * size - 1]) for x, y in keys]
    assert sorted(corners) == [(0, 0, 0), (250, 100, 180)]


@pytest.mark.parametrize("observation", ["grid", "egocentric"])
def test_other_observations_equal_the_minigrid_wrappers(build_cached_suite, observation):
    suite = build_cached_suite(custom_worlds.Trail)
    wrapper = wrappers.FullyObsWrapper if observation == "grid" else wrappers.RGBImgPartialObsWrapper
    native_env, actual_env = (
        wrapper(custom_worlds.Trail()),
        fairgrid.make(suite, observation=observation, tile_size=8),
    )
    native_env.reset(seed=suite["train"][0].metadata["seed"]), actual_env.reset(options={"index": 0})
    for action in (2, 0, 2, 0):
        assert np.array_equal(actual := actual_env.step(action)[0], native_env.step(action)[0]["image"])
    assert actual in actual_env.observation_space


def compute_optimal_return(native_env, gamma):
    """Return the optimal return and the earliest winning step, by exhaustive search over env copies."""

    def get_key(env):
        held = len(getattr(env, "inventory", ())), bool(env.carrying), getattr(env, "is_bonus_paid", None)
        return env.grid.encode().tobytes(), tuple(env.agent_pos), env.agent_dir, env.step_count, held

    values, wins = {}, []

    def compute_value(env):
        if (state_key := get_key(env)) not in values:
            returns = []
            for action in range(env.action_space.n):
                after = copy.copy(env)
                episode = {
                    name: item
                    for name, item in vars(env).items()
                    if "space" not in name and "random" not in name
                }
                vars(after).update(pickle.loads(pickle.dumps(episode)))
                _, reward, terminated, truncated, _ = after.step(action)
                wins.extend([after.step_count] * bool(terminated and reward > 0))
                returns.append(reward + (0 if terminated or truncated else gamma * compute_value(after)))
            values[state_key] = max(returns)
        return values[state_key]

    return compute_value(native_env), min(wins, default=None)


@pytest.mark.parametrize("env", DETERMINISTIC)
def test_the_oracle_equals_exhaustive_search(build_cached_suite, env):
    suite = build_cached_suite(env)
    task = min(suite.candidates, key=lambda task: abs(task.metadata["shortest_length"] - 4))
    native_env, length = make_native_env(env, task)[0], task.metadata["shortest_length"]
    native_env.step_count = start_step = native_env.max_steps - min(length + 1, 8)
    expected_value, first_win = compute_optimal_return(native_env, 0.9)
    assert fairgrid.Oracle(suite).value(
        task.initial_state | {"step_count": start_step}, 0.9
    ) == pytest.approx(expected_value)
    assert first_win == (start_step + length if length <= 8 else None)


@pytest.mark.parametrize("env", [custom_worlds.Wanderers, OBSTACLES])
def test_a_stochastic_world_has_no_exact_values(build_cached_suite, env):
    suite = build_cached_suite(env)
    assert {task.metadata["shortest_length"] for task in suite.candidates} == {None}
    for create in (fairgrid.Oracle, functools.partial(fairgrid.run_eval, policy="oracle")):
        with pytest.raises(UnsupportedError, match="no exact values"):
            create(suite)


def test_playing_preserves_the_global_rng_state(build_cached_suite):
    env = fairgrid.make(build_cached_suite(custom_worlds.Wanderers))
    random.seed(5), np.random.seed(5)
    env.reset(seed=0), env.step(0), env.step(1), env.get_state()
    assert (random.random(), np.random.rand()) == (random.Random(5).random(), np.random.RandomState(5).rand())


@pytest.mark.parametrize(
    ("env", "expected_reward"), [(OBSTACLES, 0), (custom_worlds.FaceTarget, 0), (custom_worlds.Shaped, -0.01)]
)
def test_an_invalid_reply_only_costs_a_step(build_cached_suite, env, expected_reward):
    env = fairgrid.make(build_cached_suite(env), observation="text")
    text, start = env.reset(seed=0)[0], env.get_state()
    steps = [env.skip() for _ in range(start["max_steps"])]
    assert {step[:3] for step in steps} == {(text, expected_reward, False)}
    assert [step[3] for step in steps[-2:]] == [False, True]
    assert env.get_state() == start | {"step_count": start["max_steps"]}


def test_states_reached_by_different_paths_are_equal(build_cached_suite):
    env, anchors = fairgrid.make(build_cached_suite(custom_worlds.KeyBonus), observation="view"), set()
    for actions in ([], [0, 1], [1, 1, 1, 1], [6]):
        env.reset(options={"index": 0})
        for action in actions:
            env.step(action)
        anchors.add(env.anchor(time=False))
    assert len(anchors) == 1


@pytest.mark.parametrize("env", [custom_worlds.RightPickup, OBSTACLES])
def test_no_validation_scene_is_in_training(build_cached_suite, env):
    suite = build_cached_suite(env, 200)
    train, validation = (
        {json.dumps([state["grid"], state["agent_pos"]]) for state in suite[split].states} for split in suite
    )
    assert validation and not train & validation
    if env is custom_worlds.RightPickup:  # which has tasks that differ only in what is hidden
        assert len(train) < len(suite["train"])
