import random

import numpy as np
import pytest
from hypothesis import given, settings

import fairgrid
from robocourier import make_env
from worlds.courier.layouts import make_env_with_layout, seeds, small_arguments
from worlds.courier.reference import restore_reference

UP, DOWN, LEFT, RIGHT, STAY = range(5)


@settings(max_examples=400)
@given(small_arguments, seeds)
def test_every_step_matches_the_reference(arguments, seed):
    env, rng = make_env(**arguments), random.Random(seed)
    observation, _ = env.reset(seed=seed)
    reference = restore_reference(env.get_state())
    assert observation.tobytes() == reference.observe().tobytes()
    ended = False
    while not ended:
        path = env.world.solver.solve(env.get_state())
        action = path[0] if path and rng.random() < 0.7 else rng.randrange(reference.actions)
        actual, expected = env.step(action), reference.step(action)
        assert (actual[0].tobytes(), *actual[1:4]) == (expected[0].tobytes(), *expected[1:4])
        outcome, ended = env.world.get_outcome(env.get_state()), actual[2] or actual[3]
        assert outcome == actual[2] + 2 * actual[3] + 4 * actual[4]["success"]
        env.world.validate_state(env.get_state())


@pytest.mark.parametrize("copy", [True, False])
def test_vector_env_matches_the_reference(copy):
    envs = fairgrid.make_vec("robocourier", 67, "validation", autoreset_mode="disabled", copy=copy)
    envs.reset(seed=0)
    references, rng = list(map(restore_reference, envs.get_state())), np.random.default_rng(0)
    running, success_count = set(range(67)), 0
    while running:
        actions = rng.integers(4, size=67)
        for slot in running:
            if slot % 2 and (path := envs.world.solver.solve(envs.get_state(slot))):
                actions[slot] = path[0]
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        for slot in list(running):
            observation, *rest, _ = references[slot].step(actions[slot])
            assert observations[slot].tobytes() == observation.tobytes()
            assert [rewards[slot], terminated[slot], truncated[slot]] == rest
            if terminated[slot] or truncated[slot]:
                running.remove(slot)
                success_count += terminated[slot]
    assert success_count >= 33


@pytest.mark.parametrize(("dropoff", "charger"), [((2, 0), (2, 2)), ((2, 2), (2, 0))])
def test_an_empty_battery_fails_even_on_the_dropoff_or_the_charger(dropoff, charger):
    env = make_env_with_layout((0, 0), (1, 0), dropoff, charger, battery_max=2)
    env.step(RIGHT)
    assert env.step(RIGHT)[1:] == (
        -5.1,
        False,
        True,
        {"success": False, "is_success": False, "steps": 2, "battery": 0.0},
    )


def test_staying_on_the_charger_lasts_until_max_steps_and_costs_no_penalty():
    env = make_env_with_layout((0, 0), (5, 5), (6, 6), (1, 0), battery_max=2, use_stay=True)
    steps = [env.step(action) for action in [RIGHT] + [STAY, UP] * 99 + [STAY]]
    assert {step[1] for step in steps} == {-0.1}
    assert [step[3] for step in steps] == [False] * 199 + [True]


def test_a_delivery_on_the_last_step_is_a_success():
    env = make_env_with_layout((0, 0), (1, 0), (2, 0), (5, 5), max_steps=2)
    env.step(RIGHT)
    assert env.step(RIGHT)[1:] == (
        9.9,
        True,
        True,
        {"success": True, "is_success": True, "steps": 2, "battery": 28 / 30},
    )


def test_an_invalid_reply_costs_a_step_and_a_unit_of_battery():
    env = fairgrid.make("robocourier")
    env.reset(seed=0)
    before = env.get_state()
    assert env.skip()[1] == -0.1
    assert env.get_state() == before | {"step_count": 1, "battery": 29}
