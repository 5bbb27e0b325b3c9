import collections
import hashlib
import io
import pickle

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

from fairgrid.errors import EpisodeError, InputError
from fairgrid.worlds.registry import infer_world
from robocourier import make_env
from worlds.courier.layouts import make_env_with_layout


@pytest.mark.parametrize("observation", ["vector", "rgb", "text"])
def test_env_passes_gymnasium_check_env(observation):
    check_env(make_env(observation=observation, use_stay=True, render_mode="rgb_array"))


def test_layouts_are_uniform_and_follow_the_seed():
    env = make_env(grid_size=2, seed=1)
    samples = [env.reset()[0].tobytes() for _ in range(2400)]
    counts = collections.Counter(samples)
    assert len(counts) == 24
    assert 60 < min(counts.values()) <= max(counts.values()) < 140
    assert [env.reset(seed=1)[0].tobytes(), env.reset()[0].tobytes()] == samples[:2]


def test_restored_and_pickled_envs_continue_identically():
    env = make_env(grid_size=6, step_cost=0.25, observation="rgb")
    env.reset(seed=3)
    env.step(1)
    state, pickled = env.get_state(), pickle.loads(pickle.dumps(env))
    simulator = infer_world(state).make_simulator([], 1, "rgb")
    simulator.set_state(0, state)
    for frame, reward, *_ in (pickled.step(2), simulator.step_one(2)):
        assert reward == -0.25
        assert frame.tobytes() == env.world.draw(pickled.get_state()).tobytes()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("grid_size", value) for value in (1, 129, 4.5, "10", None, True)),
        *(("step_cost", value) for value in (-0.1, float("nan"), float("inf"), 10**400, False)),
        ("battery_max", 0),
        ("use_stay", "false"),
        ("max_steps", 0),
        ("gridsize", 10),
        ("observation", "view"),
    ],
)
def test_error_names_the_invalid_argument(name, value):
    with pytest.raises(InputError, match=name):
        make_env(**{name: value})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"robot": [10, 0]}, r"robot must have coordinates < grid_size \(10\), got \[10, 0\]"),
        ({"charger": [-1, 0]}, "charger"),
        ({"charger": [1, 0]}, "different cells"),
        ({"battery": 31}, r"battery must be <= battery_max \(30\), got 31"),
        ({"step_count": 201}, r"step_count must be <= max_steps \(200\), got 201"),
        ({"robot": [1, 0]}, "has_package must be true on the pickup"),
        ({"robot": [5, 5], "battery": 3}, "battery must be 30 on the charger, got 3"),
        ({"grid_size": 12}, "grid_size must be 10 in this world, got 12"),
        ({"colour": 1}, "unknown field"),
    ],
)
def test_impossible_state_is_rejected_without_side_effects(change, message):
    env = make_env_with_layout((0, 0), (1, 0), (2, 0), (5, 5))
    state = env.get_state()
    with pytest.raises(InputError, match=message):
        env.reset(options={"state": state | change})
    assert env.get_state() == state


def test_steps_outside_an_episode_and_unknown_actions_are_rejected():
    env = make_env(max_steps=1)
    with pytest.raises(EpisodeError):
        env.step(0)
    env.reset(seed=0)
    for action in (4, -1, 1.0, "up"):
        with pytest.raises(InputError, match="0 up, 1 down, 2 left, 3 right"):
            env.step(action)
    env.step(np.int32(0))
    with pytest.raises(EpisodeError):
        env.step(0)


@pytest.mark.parametrize("observation", ["rgb", "text"])
def test_nonterminal_states_have_distinct_observations(observation):
    env = make_env_with_layout((0, 0), (1, 0), (2, 2), (0, 2), grid_size=3)
    world, start = env.world, env.get_state()
    graph = world.solver.build_graph([start])
    states = [graph.get_state(node, 0, start) for node in np.flatnonzero(graph.outcome == 0)]
    observe_state = (
        world.narrator.describe
        if observation == "text"
        else lambda state: hashlib.sha256(world.draw(state)).digest()
    )
    assert len(set(map(observe_state, states))) == len(states) > 300


def test_png_decodes_to_the_frame():
    env = make_env_with_layout((0, 0), (1, 0), (2, 0), (5, 5))
    assert np.array_equal(Image.open(io.BytesIO(env.world.encode_png(env.get_state()))), env.render())


def test_feedback_describes_each_transition():
    env = make_env_with_layout((0, 0), (1, 0), (3, 0), (2, 0), use_stay=True)
    feedback = []
    for action in (0, 4, 3, 3, 1, 3, 0):
        before = env.get_state()
        env.step(action)
        feedback.append(env.world.narrator.describe_transition(before, action, env.get_state()))
    assert feedback == [
        *("blocked by the edge", "stayed", "picked up the package", "recharged"),
        *("moved", "moved", "delivered the package"),
    ]
    assert env.world.scorer.get_milestones(env.get_state()) == ("package", "delivery")
