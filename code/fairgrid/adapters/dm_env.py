"""Any suite as a DeepMind `dm_env` environment."""

from typing import Any

import numpy as np
from gymnasium import spaces

from fairgrid.errors import InputError, MissingDependencyError, UnsupportedError
from fairgrid.play.env import Step, TaskEnv
from fairgrid.suite.mixture import SuitesLike
from fairgrid.suite.shipped import DEFAULT_SUITE
from fairgrid.worlds.base import ContinuousControl

try:
    import dm_env
    from dm_env import specs
except ImportError as error:
    raise MissingDependencyError("this adapter needs dm_env: run `pip install dm-env`") from error


class ContinuousEnv(TaskEnv):
    """A Gymnasium env with continuous actions. Values outside the action space's bounds are clipped."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if not isinstance(self.simulator, ContinuousControl):
            raise UnsupportedError(f"{self.world.protocol} has no continuous actions")
        self.action_space = self._controls = self.simulator.controls

    def step(self, action: Any) -> Step:
        try:
            values = np.asarray(action, float)
        except (TypeError, ValueError):
            values = np.array(np.nan)
        if values.shape != self._controls.shape or not np.isfinite(values).all():
            raise InputError(f"action must be {self._controls.shape[0]} finite numbers, got {action!r:.80}")
        return self._advance(values)  # type: ignore[arg-type]


def _convert_space(space: spaces.Space[Any], name: str) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _convert_space(subspace, key) for key, subspace in space.items()}
    if isinstance(space, spaces.Discrete):
        return specs.DiscreteArray(int(space.n), name=name)
    if isinstance(space, spaces.Box):
        return specs.BoundedArray(space.shape, space.dtype, space.low, space.high, name)
    return specs.StringArray((), name=name)


class DmEnv(dm_env.Environment):
    """A `dm_env.Environment`. A step before the first reset or after the end starts the next episode.

    The final step's discount is 0 on termination and 1 on truncation.

    Attributes:
        env: The wrapped Gymnasium env, which has `task_id` and `get_state`.
    """

    def __init__(self, env: TaskEnv, seed: int | None = None) -> None:
        self.env, self._seed, self._running = env, seed, False

    def reset(self, **choice: Any) -> dm_env.TimeStep:
        """Start the next task, or the one that `task_id`, `index` or `state` selects."""
        observation, _ = self.env.reset(seed=self._seed, options=choice)
        self._seed, self._running = None, not self.env.world.get_outcome(self.env.get_state())
        return dm_env.restart(observation)

    def step(self, action: Any) -> dm_env.TimeStep:
        if not self._running:
            return self.reset()
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._running = not (terminated or truncated)
        step = dm_env.termination if terminated else dm_env.truncation if truncated else dm_env.transition
        return step(reward, observation)

    def observation_spec(self) -> Any:
        return _convert_space(self.env.observation_space, "observation")

    def action_spec(self) -> Any:
        return _convert_space(self.env.action_space, "action")

    def close(self) -> None:
        self.env.close()


def make(
    suite: SuitesLike = DEFAULT_SUITE,
    split: str | None = None,
    observation: str | None = None,
    *,
    seed: int | None = None,
    discrete_actions: bool = True,
    **options: Any,
) -> DmEnv:
    """Create a `dm_env` environment over a suite's tasks.

    Args:
        suite: As for `fairgrid.make`.
        split: As for `fairgrid.make`.
        observation: As for `fairgrid.make`.
        seed: The seed of the task sequence.
        discrete_actions: If False, actions are the world's continuous controls.
        **options: As for `fairgrid.make`.

    Returns:
        The environment.

    Raises:
        InputError: An argument is invalid.
        UnsupportedError: `discrete_actions` is False and the world has no continuous controls.
    """
    return DmEnv((TaskEnv if discrete_actions else ContinuousEnv)(suite, split, observation, **options), seed)
