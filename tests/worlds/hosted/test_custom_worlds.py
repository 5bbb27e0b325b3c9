"""Success rules, envs that own or copy `MiniGridEnv`, required arguments, and draws with no effect."""

import random
from pathlib import Path

import gymnasium
import minigrid.minigrid_env
import numpy as np
import pytest
from minigrid.core.world_object import Ball, Goal, Key
from minigrid.envs import EmptyEnv
from minigrid.envs.babyai import GoToObj

import fairgrid
from custom_worlds import Yard
from fairgrid.errors import InputError


def build_small_suite(output_directory, env, **options):
    return fairgrid.build_suite(output_directory, env, seeds=range(6), validation=0, workers=1, **options)


def play_random_episodes(suite, episode_count=30):
    """Yield the final reward, success flag and state of each episode."""
    generator = random.Random(0)
    with fairgrid.make(suite, observation="view") as env:
        for seed in range(episode_count):
            env.reset(seed=seed)
            terminated = truncated = False
            while not (terminated or truncated):
                _, reward, terminated, truncated, info = env.step(generator.randrange(4))
            yield reward, info["success"], env.get_state()


class WrongKey(Yard):
    def place_objects(self):
        self.put_obj(Goal(), 4, 2)
        self.place_obj(Key("red"), size=(4, self.height))

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.carrying:
            reward, terminated = 0.1, True
        return observation, reward, terminated, truncated, info


def create_pickup_class(get_reward):
    class TwoPickups(Yard):
        def place_objects(self):
            self.put_obj(Ball("red"), 4, 1)
            self.put_obj(Key("red"), 4, 3)

        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            if self.carrying:
                reward, terminated = get_reward(self, self.carrying.type == "ball"), True
            return observation, reward, terminated, truncated, info

    return TwoPickups


@pytest.mark.parametrize(
    "env",
    [
        WrongKey,
        create_pickup_class(lambda env, is_target: 1.0 if is_target else 0.1),
        create_pickup_class(lambda env, is_target: env._reward() if is_target else 0.1),
        create_pickup_class(lambda env, is_target: env._reward() * (1 if is_target else 0.1)),
        create_pickup_class(lambda env, is_target: 0 if is_target else -1),
    ],
)
def test_an_ambiguous_success_rule_is_refused(env, tmp_path):
    with pytest.raises(InputError, match=r"cannot infer which episodes .* --success"):
        build_small_suite(tmp_path / "suite", env)


def test_a_stated_success_rule_makes_the_wrong_key_a_loss(cli, tmp_path):
    env, output_directory = f"{__file__}:WrongKey", tmp_path / "suite"
    options = "--seeds", "6", "--validation", "0", "--workers", "1", "--out", output_directory
    assert cli("build", "--env", env, "--success", "goal", *options).exit_code == 0
    episodes = list(play_random_episodes(fairgrid.load_suite(output_directory, env=env)))
    assert {(0.1, False)} == {(reward, success) for reward, success, state in episodes if state["carrying"]}
    assert {success for _, success, state in episodes if state["agent_pos"] == [4, 2]} == {True}


@pytest.mark.parametrize("success", [None, "mission"])
def test_a_completed_mission_wins_despite_a_step_cost(success, tmp_path):
    class CostlyGoToObj(GoToObj):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward - 1, *rest

    suite = build_small_suite(tmp_path, CostlyGoToObj, env_args={"room_size": 4}, success=success)
    results = {(reward > -1, won) for reward, won, _ in play_random_episodes(suite)}
    assert (True, True) in results and results <= {(True, True), (False, False)}


class Owner(gymnasium.Env):
    """Reverses the numbering of three actions, and charges for each step."""

    def __init__(self):
        self.inner = gymnasium.make("MiniGrid-Empty-Random-5x5-v0", max_steps=20, max_episode_steps=15)
        self.action_space = gymnasium.spaces.Discrete(3)
        self.observation_space = self.inner.observation_space["image"]

    def reset(self, *, seed=None, options=None):
        observation, info = self.inner.reset(seed=seed)
        return observation["image"], info

    def step(self, action):
        observation, reward, *rest = self.inner.step(2 - action)
        return observation["image"], reward - 0.01, *rest


def assert_solutions_match_native_env(suite, native_env):
    env, oracle = fairgrid.make(suite, observation="view"), fairgrid.Oracle(suite)
    for task in suite["train"]:
        native_env.reset(seed=task.metadata["seed"])
        frame = native_env.unwrapped.__dict__.get("inner", native_env).unwrapped.get_frame
        expected_frame = frame(highlight=False, tile_size=suite.world.config["tile_size"])
        assert np.array_equal(suite.world.draw(task.initial_state), expected_frame)
        env.reset(options={"task_id": task.task_id})
        actions = suite.reference_solutions()[task.task_id]
        steps = [env.step(action) for action in actions]
        expected_rewards = [native_env.step(action)[1] for action in actions]
        assert [step[1] for step in steps] == expected_rewards and steps[-1][4]["success"]
        assert oracle.value(task.initial_state) == pytest.approx(sum(expected_rewards))


def test_an_env_that_owns_a_minigrid_env_builds(tmp_path):
    suite = build_small_suite(tmp_path, Owner)
    assert suite.world.actions == ("forward", "right", "left")
    assert suite["train"][0].initial_state["max_steps"] == 15
    assert_solutions_match_native_env(suite, Owner())


def test_an_owner_that_replaces_its_env_is_refused(tmp_path):
    class Replacing(Owner):
        def reset(self, *, seed=None, options=None):
            self.inner = EmptyEnv(size=5)
            return super().reset(seed=seed)

    with pytest.raises(InputError, match=r"Replacing\.reset replaces its MiniGrid env"):
        build_small_suite(tmp_path / "suite", Replacing)


def test_a_class_built_on_a_vendored_minigrid_env_builds(tmp_path):
    package_directory = Path(minigrid.minigrid_env.__file__).parent
    (tmp_path / "vendored_base.py").write_text((package_directory / "minigrid_env.py").read_text())
    source = (package_directory / "envs" / "empty.py").read_text()
    (tmp_path / "vendored_empty.py").write_text(source.replace("minigrid.minigrid_env", "vendored_base"))
    arguments = {"size": 5, "agent_start_pos": None, "max_steps": 20}
    suite = build_small_suite(
        tmp_path / "suite", f"{tmp_path}/vendored_empty.py:EmptyEnv", env_args=arguments
    )
    assert not isinstance(suite.world.make_host().env, minigrid.minigrid_env.MiniGridEnv)
    assert_solutions_match_native_env(suite, EmptyEnv(**arguments))


def test_a_missing_constructor_argument_names_env_args(tmp_path):
    class Sized(EmptyEnv):
        def __init__(self, size):
            super().__init__(size=size)

    with pytest.raises(InputError, match=r"""Sized requires size; pass --env-args '{"size": """):
        build_small_suite(tmp_path / "missing", Sized)
    assert build_small_suite(tmp_path / "given", Sized, env_args={"size": 5})["train"].states[0]["width"] == 5


@pytest.mark.parametrize(
    "is_slipping",
    [
        lambda env: env.np_random.random() < env.slip,
        lambda env: not env._rand_float(0, 1) <= 1 - env.slip,
        lambda env: env.slip > random.random() or np.random.rand() < env.slip,
    ],
)
def test_a_world_has_an_oracle_only_if_no_draw_changes_a_step(is_slipping, tmp_path):
    class Slippery(EmptyEnv):
        def __init__(self, slip):
            super().__init__(size=5, agent_start_pos=None, max_steps=20)
            self.slip = slip

        def step(self, action):
            return super().step(0 if is_slipping(self) else action)

    suite = build_small_suite(tmp_path / "zero", Slippery, env_args={"slip": 0.0})
    assert_solutions_match_native_env(suite, Slippery(0.0))
    assert fairgrid.run_eval(suite, policy="oracle", exact=True)["success_rate"] == 1
    rare = build_small_suite(tmp_path / "rare", Slippery, env_args={"slip": 1e-9})
    assert rare.world.solver is None and rare.world.config["chance"]
