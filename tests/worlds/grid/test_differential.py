"""Differential tests of the engine against Farama's MiniGrid. `--steps 1000000` extends them."""

import random

import numpy as np
import pytest
from minigrid.wrappers import FullyObsWrapper, RGBImgObsWrapper

import fairgrid
from boards import make_random_state
from fairgrid.errors import CheckError, LimitError
from fairgrid.worlds.grid.differential import compare_rollout, sample_actions
from fairgrid.worlds.grid.world import infer_world


def test_random_boards_match_minigrid(request):
    rng, steps, wins = random.Random(0), 0, set()
    while steps < request.config.getoption("steps"):
        state = make_random_state(rng)
        world = infer_world(state, tile_size=5)
        try:
            solution = world.solver.solve(state) if state["width"] * state["height"] <= 49 else None
        except LimitError:
            solution = None
        follows_solution = solution and rng.random() < 0.5
        actions = solution if follows_solution else sample_actions(world, solution or [], rng)
        steps += compare_rollout(world, state, world.restore_native(state), actions, frames=True)
        wins |= {state["win"]} if follows_solution else set()
    assert wins == {"goal", "pickup", "open"}


def test_compare_rollout_detects_a_modified_reward(doorkey):
    state = doorkey["train"][0].initial_state
    env = fairgrid.restore_native(state)
    env._reward = lambda: 1.0
    with pytest.raises(CheckError, match="reward differs"):
        compare_rollout(doorkey.world, state, env, doorkey.world.solver.solve(state), frames=False)


@pytest.mark.parametrize(
    ("observation", "options", "wrap"),
    [
        ("rgb", {}, lambda env: RGBImgObsWrapper(env, tile_size=56)),
        ("rgb", {"tile_size": 7, "copy": False}, lambda env: RGBImgObsWrapper(env, tile_size=7)),
        ("view", {}, lambda env: env),
        ("grid", {}, FullyObsWrapper),
    ],
)
def test_vector_observations_match_minigrid(doorkey, observation, options, wrap):
    size = 4 if observation == "rgb" else 70  # more than one block of views
    envs = fairgrid.make_vec(doorkey, size, "validation", observation, autoreset_mode="disabled", **options)
    actual, _ = envs.reset(seed=1)
    rng = random.Random(2)
    native_envs = [wrap(fairgrid.restore_native(state)) for state in envs.get_state()]
    plans = [
        doorkey.world.solver.solve(state)[:-2] + rng.choices(range(5), k=64) for state in envs.get_state()
    ]
    assert np.array_equal(actual, [native.reset()[0]["image"] for native in native_envs])
    active = set(range(size))
    for step in range(64):
        actual, rewards, terminated, truncated, _ = envs.step([plan[step] for plan in plans])
        for slot in sorted(active):
            expected, *result, _ = native_envs[slot].step(
                doorkey.world.spec.native_actions[plans[slot][step]]
            )
            assert np.array_equal(actual[slot], expected["image"])
            assert [rewards[slot], terminated[slot], truncated[slot]] == result
            active -= {slot} if any(result[1:]) else set()
    assert not active
