"""Farama's wrappers on frozen tasks."""

import random
from importlib.metadata import version

import gymnasium
import pytest
from minigrid import wrappers
from numpy.testing import assert_equal

import custom_worlds
import fairgrid
from fairgrid.errors import UnsupportedError
from fairgrid.play.wrappers import as_minigrid

# Before MiniGrid 3.4, one drops the options of `reset` and the other violates its observation space.
FAULTY_IN_OLD_MINIGRID = ("DirectionObsWrapper", "SymbolicObsWrapper")
OBSERVATION_WRAPPERS = [
    item
    for item in vars(wrappers).values()
    if isinstance(item, type)
    and issubclass(item, gymnasium.ObservationWrapper)
    and item.__module__ == wrappers.__name__
    and not (version("minigrid") < "3.4" and item.__name__ in FAULTY_IN_OLD_MINIGRID)
]


@pytest.mark.parametrize("wrapper", [*OBSERVATION_WRAPPERS, wrappers.PositionBonus, wrappers.ActionBonus])
def test_a_wrapper_behaves_as_on_the_registered_id(doorkey, wrapper):
    actual_env, rng = wrapper(as_minigrid(fairgrid.make(doorkey, "validation"))), random.Random(0)
    native_env = wrapper(gymnasium.make("MiniGrid-DoorKey-8x8-v0", max_steps=64))
    for index, task in enumerate(doorkey["validation"][:2]):
        observation, info = actual_env.reset(options={"index": index})
        assert_equal(observation, native_env.reset(seed=task.metadata["seed"])[0])
        assert info["task_id"] == task.task_id and observation in actual_env.observation_space
        for action in rng.choices(range(7), k=64):
            assert_equal(actual_env.step(action)[:4], native_env.step(action)[:4])


def test_a_hosted_suite_has_its_own_class_inside(build_cached_suite):
    suite = build_cached_suite(custom_worlds.KeyBonus)
    env = wrappers.FullyObsWrapper(as_minigrid(fairgrid.make(suite)))
    env.reset(options={"index": 0})
    steps = [env.step(action) for action in suite.reference_solutions()[suite["train"][0].task_id]]
    assert steps[-1][2] and isinstance(env.unwrapped, custom_worlds.KeyBonus)


@pytest.mark.parametrize("wrapper", OBSERVATION_WRAPPERS)
def test_a_wrapper_on_a_fairgrid_env_suggests_as_minigrid(doorkey, wrapper):
    with pytest.raises((AttributeError, TypeError), match="as_minigrid"):
        wrapper(fairgrid.make(doorkey, observation="view"))


def test_other_worlds_are_refused():
    with pytest.raises(UnsupportedError, match="MiniGrid suite"):
        as_minigrid(gymnasium.make("CartPole-v1"))
