"""Wrappers, time dependence, rare randomness and unusual attributes: hosted exactly, or rejected."""

import collections
import dataclasses
import enum
import itertools
import logging
import random
from random import uniform

import gymnasium
import numpy as np
import pytest
from minigrid import wrappers
from minigrid.core.world_object import Goal, Lava

import fairgrid
from custom_worlds import TwoCells, Yard
from fairgrid.errors import InputError, LimitError
from fairgrid.worlds.hosted import config_inference


class Walk(Yard):
    """Three actions, with hooks that transform the action and the reward."""

    def __init__(self, **options):
        super().__init__(height=4, max_steps=20, **options)
        self.action_space = gymnasium.spaces.Discrete(3)

    def place_objects(self):
        self.place_obj(Goal(), top=(4, 0))

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(self.transform_action(action))
        return observation, self.transform_reward(reward, truncated), terminated, truncated, info

    def transform_action(self, action):
        return action

    def transform_reward(self, reward, truncated):
        return reward


def make_walk_class(**methods):
    return type("WalkVariant", (Walk,), methods)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (
            make_walk_class(transform_reward=lambda self, reward, truncated: reward or -truncated),
            "the last step's reward",
        ),
        (
            make_walk_class(transform_reward=lambda self, reward, truncated: reward - 0.01 * self.step_count),
            "a reward",
        ),
        (make_walk_class(_reward=lambda self: 0.9**self.step_count), "a reward"),
        (
            make_walk_class(transform_action=lambda self, action: 0 if self.step_count == 17 else action),
            "what an action does",
        ),
        (
            make_walk_class(transform_action=lambda self, action: action if random.random() < 0.999 else 0),
            "draw at random",
        ),
        (
            make_walk_class(transform_action=lambda self, action: int(uniform(0, 2) + random.random())),
            "draw at random",
        ),
        (
            make_walk_class(
                transform_action=lambda self, action: max(action, self.action_space.sample() - 1)
            ),
            "draw at random",
        ),
        (
            make_walk_class(
                transform_reward=lambda self, reward, truncated: reward and reward * np.random.rand()
            ),
            "draw at random",
        ),
    ],
)
def test_a_time_dependent_or_stochastic_world_has_no_solver(env, cause, tmp_path, capsys):
    suite = fairgrid.build_suite(tmp_path, env, seeds=range(6), workers=1)
    assert suite.world.solver is None and cause in capsys.readouterr().err


def test_randomness_in_a_late_seed_is_detected(tmp_path):
    class Rare(Walk):
        def reset(self, *, seed):
            self.is_slippery = seed == 37
            return super().reset(seed=seed)

        def transform_action(self, action):
            return self._rand_int(0, 3) if self.is_slippery else action

    assert fairgrid.build_suite(tmp_path / "few", Rare, seeds=range(30), workers=1).world.solver
    suites = [fairgrid.build_suite(tmp_path / str(n), Rare, seeds=range(40), workers=n) for n in (1, 2)]
    assert suites[0] == suites[1] and suites[0].world.solver is None and suites[0].world.config["chance"]


def test_a_large_world_keeps_its_shortest_wins(tmp_path, monkeypatch):
    monkeypatch.setattr(config_inference, "_MAX_GRAPH_STEPS", 20)
    suite = fairgrid.build_suite(tmp_path, Walk, seeds=range(20), workers=1)
    assert fairgrid.run_eval(suite, policy="oracle")["success_rate"] == 1
    with pytest.raises(LimitError, match="too many states"):
        fairgrid.Oracle(suite).value(suite["train"][0].initial_state)


def make_wrapped_env():
    env = wrappers.NoDeath(
        gymnasium.make("MiniGrid-Dynamic-Obstacles-6x6-v0", max_episode_steps=9), ("ball",)
    )
    return wrappers.ImgObsWrapper(wrappers.ViewSizeWrapper(wrappers.MoveActionWrapper(env), 3))


def make_bonus_env():
    return wrappers.PositionBonus(wrappers.StochasticActionWrapper(TwoCells(), 0.7))


@pytest.mark.skipif(not hasattr(wrappers, "MoveActionWrapper"), reason="needs a newer MiniGrid's wrappers")
@pytest.mark.parametrize("make", [make_wrapped_env, make_bonus_env])
def test_wrappers_are_part_of_the_world(make, tmp_path):
    suite, rng = (
        fairgrid.build_suite(tmp_path, make, seeds=range(8), validation=0, workers=1),
        random.Random(0),
    )
    actual_env = fairgrid.make(suite, observation="view")
    assert actual_env.action_names[:2] == (
        ("east", "south") if make is make_wrapped_env else ("left", "right")
    )
    for task in suite["train"]:
        native_env, ended = make(), False
        native_env.reset(seed=task.metadata["seed"]), actual_env.reset(options={"task_id": task.task_id})
        while not ended:
            actual_env.reset(options={"state": actual_env.get_state()})
            observation, *expected, _ = native_env.step(action := rng.randrange(4))
            view, *actual, info = actual_env.step(action)
            assert actual == expected and np.array_equal(
                view, observation if make is make_wrapped_env else observation["image"]
            )
            ended = any(actual[1:])
        if make is make_bonus_env:  # the bonus on a losing step is no win
            assert info["success"] == (
                tuple(native_env.unwrapped.agent_pos) == native_env.unwrapped.win_position
            )


def test_search_goes_through_wrappers(tmp_path):
    def make():
        env = wrappers.ImgObsWrapper(gymnasium.wrappers.TimeLimit(Walk(), 10))
        return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward - 0.1)

    suite = fairgrid.build_suite(tmp_path, make, seeds=range(4), validation=0, workers=1)
    for task in suite["train"]:
        length = task.metadata["shortest_length"]
        expected_value = 2 * (1 - 0.9 * length / 20) - 0.1 * length
        assert task.initial_state["max_steps"] == 10
        assert fairgrid.Oracle(suite).value(task.initial_state) == pytest.approx(expected_value)


def test_rendering_never_changes_the_episode(tmp_path):
    class MutatingRenderer(Walk):
        def place_objects(self):
            super().place_objects()
            self.render_draws = []

        def get_full_render(self, highlight, tile_size):
            self.render_draws.append(self._rand_int(0, 9))
            return super().get_full_render(highlight, tile_size)

        def transform_reward(self, reward, truncated):
            return reward + len(self.render_draws)

    env = fairgrid.make(
        fairgrid.build_suite(tmp_path, MutatingRenderer, seeds=range(3), validation=0), tile_size=4
    )
    for _ in range(2):
        env.reset(options={"index": 0})
        start = env.get_state()
        assert [env.step(0)[1] for _ in range(4)] == [0] * 4 and env.get_state() == start | {"step_count": 4}


class Direction(enum.Enum):
    LEFT, OTHER = "left", "other"


@dataclasses.dataclass(slots=True)
class Accumulator:
    total: float = 0.5


Step = collections.namedtuple("Step", "action direction")


class ManyAttributes(Walk):
    def __init__(self):
        super().__init__()
        self.log, self.own_rng, self.accumulator = (
            logging.getLogger("many_attributes"),
            random.Random(),
            Accumulator(),
        )
        self.visits = np.zeros((6, 4), np.float32)

    def place_objects(self):
        self.put_obj(goal := Goal(), 4, self.own_rng.randint(1, 2))
        self.recent, self.counts, overlap_calls = (
            collections.deque(maxlen=2),
            collections.defaultdict(int),
            [],
        )
        self.alias, self.seen, self.bound_method = self.recent, set(), self.transform_reward
        goal.can_overlap = lambda: overlap_calls.append(self.accumulator.total) or len(overlap_calls) > 1

    def transform_action(self, action):
        self.recent.append(Step(action, Direction.OTHER if action else Direction.LEFT))
        self.counts[self.recent[0]] += 1
        self.seen.add(tuple(self.agent_pos))
        self.visits[tuple(self.agent_pos)] += self.own_rng.random()
        self.accumulator.total += (
            len(self.alias) + max(self.counts.values()) + len(self.seen) + float(self.visits.sum())
        )
        return action

    def transform_reward(self, reward, truncated):
        return self.accumulator.total


def test_attributes_of_every_usual_kind_are_restored(tmp_path):
    first, second = (
        fairgrid.build_suite(tmp_path / name, ManyAttributes, seeds=range(4), validation=0) for name in "ab"
    )
    assert first == second
    env, clone = fairgrid.make(first, observation="text"), fairgrid.make(second, observation="text")
    env.reset(seed=0)
    for action in (2, 0, 2, 1, 1, 2):
        clone.reset(options={"state": env.get_state()})
        assert clone.step(action)[:4] == env.step(action)[:4]
    native_env = first.world.restore_native(env.get_state())
    assert (
        native_env.alias is native_env.recent
        and native_env.recent[-1] == Step(2, Direction.OTHER)
        and native_env.bound_method.__self__ is native_env
    )


def test_boards_of_several_sizes_share_one_observation_space(tmp_path):
    class Growing(Walk):
        def reset(self, *, seed):
            self.width = 6 + (seed > 8)
            return super().reset(seed=seed)

    suite = fairgrid.build_suite(tmp_path, Growing, seeds=range(12), validation=0, workers=1)
    assert {state["width"] for state in suite["train"].states} == {6, 7}
    envs = fairgrid.make_vec(suite, len(suite["train"]), observation="grid", order="once")
    assert envs.reset()[0] in envs.observation_space


def test_info_success_defines_a_win(tmp_path):
    class ReportedSuccess(Walk):
        def place_objects(self):
            self.put_obj(Goal(), 4, 1), self.put_obj(Lava(), 4, 2)

        def step(self, action):
            observation, reward, terminated, truncated, _ = super().step(action)
            return observation, -1, terminated, truncated, {"success": reward > 0}

    suite = fairgrid.build_suite(tmp_path, ReportedSuccess, seeds=range(6), validation=0, workers=1)
    assert all(task.metadata["shortest_length"] for task in suite["train"])


def test_the_goal_wins_in_a_world_that_only_has_costs(tmp_path):
    suite = fairgrid.build_suite(
        tmp_path, make_walk_class(transform_reward=lambda *_: -1), seeds=range(4), validation=0, workers=1
    )
    for task in suite["train"]:
        assert fairgrid.Oracle(suite).value(task.initial_state) == -task.metadata["shortest_length"]


def test_hosted_prints_go_to_stderr(tmp_path, capsys):
    printing_class = make_walk_class(transform_action=lambda self, action: print("stepping") or action)
    env = fairgrid.make(
        fairgrid.build_suite(tmp_path, printing_class, seeds=range(3), workers=1), observation="view"
    )
    env.reset(), env.step(0)
    output = capsys.readouterr()
    assert output.out == "" and "stepping" in output.err


SHARED = [0]


def increment_module_counter(self, reward, truncated):
    SHARED[0] += 1
    return SHARED[0]


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (make_walk_class(transform_reward=increment_module_counter), "cannot be restored exactly"),
        (
            make_walk_class(place_objects=lambda self: setattr(self, "iterator", itertools.cycle("ab"))),
            "WalkVariant.iterator holds a cycle",
        ),
        (
            make_walk_class(transform_reward=lambda self, reward, truncated: 1 / 0),
            r"test_edge_cases.py:\d+: ZeroDivisionError",
        ),
        (make_walk_class(transform_reward=lambda self, reward, truncated: float("nan")), "paid nan"),
        (make_walk_class(place_objects=lambda self: None), "nothing is solvable"),
        (make_walk_class(action_names=["a", "a", "b"]), "3 different names"),
    ],
)
def test_an_unsupported_class_is_rejected(env, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        fairgrid.build_suite(tmp_path / "suite", env, seeds=range(8), workers=1)
    assert list(tmp_path.iterdir()) == []
