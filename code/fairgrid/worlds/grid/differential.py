"""Differential testing: steps the engine and a MiniGrid env with the same actions and compares them."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fairgrid.errors import CheckError
from fairgrid.worlds.base import TERMINATED, TRUNCATED, State
from fairgrid.worlds.grid import native
from fairgrid.worlds.grid.rules import WAIT
from fairgrid.worlds.grid.world import GridWorld

_RANDOM_ACTION_COUNT = 48


def sample_actions(world: GridWorld, solution: Sequence[int], rng: random.Random) -> list[int]:
    """Return a prefix of `solution`, to get past doors, then random actions, including invalid ones."""
    prefix = solution[: rng.randint(0, len(solution))]
    return [*prefix, *rng.choices(range(len(world.actions) + 1), k=_RANDOM_ACTION_COUNT)]


def compare_rollout(world: GridWorld, state: State, env: Any, actions: Iterable[int], frames: bool) -> int:
    """Step the engine and `env` until the episode or `actions` ends, comparing them at each step.

    Views, rewards and end flags are compared at every step, and the full state after the last.

    Args:
        world: The world of `state`.
        state: The initial state.
        env: A MiniGrid env in `state`.
        actions: Indexes into `world.actions`; `len(world.actions)` is an invalid reply.
        frames: Whether to also compare the full state and the rendered frame at every step.

    Returns:
        The number of steps taken.

    Raises:
        CheckError: The engine and `env` differ.
    """
    simulator = world.make_simulator([], 1, "view")
    simulator.set_state(0, state)
    native_ids, step_count, outcome = (*world.spec.native_actions, WAIT), 0, 0

    def check_equal(name: str, actual: Any, expected: Any) -> None:
        if not (np.array_equal(actual, expected) if isinstance(actual, np.ndarray) else actual == expected):
            raise CheckError(f"the {name} differs from the MiniGrid env's after {step_count} steps")

    def check_full_state() -> None:
        actual = simulator.get_state(0)
        check_equal("state", actual, native.capture_with_template(env, actual))
        check_equal("outcome", outcome, world.get_outcome(actual))
        if frames:
            check_equal("frame", simulator.render(0), world.render_native(env))

    check_equal("view", simulator.observe()[0], env.gen_obs()["image"])
    for action in actions:
        if frames:
            check_full_state()
        view, reward, outcome = simulator.step_one(action)
        observation, expected_reward, terminated, truncated, _ = native.step_env(env, native_ids[action])
        step_count += 1
        check_equal("view", view, observation["image"])
        check_equal("reward", reward, expected_reward)
        check_equal("terminated flag", bool(outcome & TERMINATED), terminated)
        check_equal("truncated flag", bool(outcome & TRUNCATED), truncated)
        if outcome:
            break
    check_full_state()
    return step_count
