"""Compatibility with code that expects Farama's MiniGrid, such as `minigrid.wrappers`."""

import string
from typing import Any, NoReturn

import gymnasium
from gymnasium import spaces

from fairgrid.errors import UnsupportedError
from fairgrid.suite.mixture import get_member
from fairgrid.worlds.base import World

_HINT = (
    "MiniGrid's wrappers and attributes need Farama's own env: use fairgrid.as_minigrid(env). For speed, "
    'ask fairgrid.make for observation="view" in place of ImgObsWrapper, "grid" for FullyObsWrapper, "rgb" '
    'for RGBImgObsWrapper or "egocentric" for RGBImgPartialObsWrapper'
)


def _raise_hint(*arguments: Any) -> NoReturn:
    raise AttributeError(_HINT)


class MiniGridHints:
    """Makes access to an attribute of Farama's env raise an error that names the alternative."""

    width = height = grid = agent_pos = agent_dir = front_pos = actions = property(_raise_hint, _raise_hint)


class _HintingBox(spaces.Box):
    spaces = property(_raise_hint)

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError(_HINT)


def add_minigrid_hints(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Return an equal space that raises a descriptive error if it is used as MiniGrid's Dict space."""
    if type(space) is not spaces.Box:
        return space
    hinting_space = object.__new__(_HintingBox)
    vars(hinting_space).update(vars(space))
    return hinting_space


class _MissionSpace(spaces.Text):
    def __init__(self) -> None:
        super().__init__(256, charset=string.ascii_lowercase + " ")

    def contains(self, text: Any) -> bool:
        return isinstance(text, str)


def _get_initial_observation(env: Any) -> Any:
    if not isinstance(env, gymnasium.Wrapper):
        return env.gen_obs()
    observation = _get_initial_observation(env.env)
    return env.observation(observation) if isinstance(env, gymnasium.ObservationWrapper) else observation


class _FrozenMiniGrid(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Wraps a new Farama env after each reset, so that `unwrapped` is always the active env."""

    def __init__(self, tasks: Any) -> None:
        self.tasks = tasks
        world = get_member(tasks.suite, tasks.tasks.task_ids[0]).world
        super().__init__(self._restore_native_env(world, tasks.tasks[0].initial_state))
        space = self.env.observation_space
        if isinstance(space, spaces.Dict) and "mission" in space.spaces:
            space = spaces.Dict({**space.spaces, "mission": _MissionSpace()})
        self.observation_space, self.action_space = space, self.env.action_space

    def _restore_native_env(self, world: World, state: dict[str, Any]) -> Any:
        env = world.restore_native(state)
        vars(env.unwrapped).update(highlight=True, tile_size=32)  # Farama's defaults
        self._steps_left = state["max_steps"] - state["step_count"]
        return env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self.tasks.reset(seed=seed, options=options)
        self.env = self._restore_native_env(self.tasks.world, self.tasks.get_state())
        if self.unwrapped._np_random is None:  # for stochastic wrappers; a hosted state has its own RNG
            self.np_random = self.tasks.np_random.spawn(1)[0]
        return _get_initial_observation(self.env), {"task_id": self.tasks.task_id}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps_left -= 1
        info = info | {"task_id": self.tasks.task_id}
        return observation, reward, terminated, truncated or self._steps_left <= 0, info

    def close(self) -> None:
        self.tasks.close()


def as_minigrid(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """Play the tasks of `env` in Farama's MiniGrid, so that all of MiniGrid's wrappers work.

    Args:
        env: An env from `fairgrid.make`, for a MiniGrid, BabyAI or hosted suite.

    Returns:
        An env like that of `gymnasium.make` for a MiniGrid id, at the same speed: observations with `image`,
        `direction` and `mission`, MiniGrid's action ids, and an `unwrapped` with `grid` and `agent_pos`. Only
        `reset` differs: it selects a frozen task as `env` would, and takes the same options.

    Raises:
        UnsupportedError: `env` is not a fairgrid env of such a suite.
    """
    world = getattr(env.unwrapped, "world", None)
    if world is None or not {"view", "grid"} <= set(world.observations):
        raise UnsupportedError(f"env must be fairgrid.make's env of a MiniGrid suite, got {env}")
    return _FrozenMiniGrid(env.unwrapped)
