"""The MuJoCo engine. Images are rendered on demand, at most once per step."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from gymnasium import spaces

from fairgrid.errors import LimitError
from fairgrid.worlds.base import Simulator, State, World, encode_png, store_observations
from fairgrid.worlds.maze import observations, rules, upstream
from fairgrid.worlds.maze.camera import MujocoCamera
from fairgrid.worlds.maze.episode import MujocoEpisode
from fairgrid.worlds.maze.options import MazeOptions, convert_control_rate

MAX_SLOTS = 4096


class _Slot:
    def __init__(self, state: State, options: MazeOptions) -> None:
        self.options = options
        self.episode = MujocoEpisode(convert_control_rate(state, options), options.model_options)
        self._image: Future[np.ndarray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, (self.episode.get_state(), self.options)

    @functools.cached_property
    def _camera(self) -> MujocoCamera:
        return MujocoCamera(
            self.episode.get_state(), self.options.model_options, self.options.camera_resolution
        )

    def step(self, control: Sequence[float] | np.ndarray) -> float:
        self._image = None
        return self.episode.step(control)

    def request_image(self) -> Future[np.ndarray]:
        if self._image is None:
            self._image = self._camera.render_async(self.episode.data.qpos, self.episode.hidden_landmark)
        return self._image

    def observe(self) -> dict[str, np.ndarray]:
        return observations.make_observation(self.episode, self.request_image().result().copy(), self.options)


class MujocoMazeSimulator(Simulator):
    """MuJoCo episodes. It imports no optional package until one starts, which keeps forks safe."""

    def __init__(
        self,
        world: World,
        maze_size: int,
        tasks: Sequence[State],
        slot_count: int,
        observation: str,
        options: MazeOptions,
    ) -> None:
        upstream.require_packages()
        if slot_count > MAX_SLOTS:
            raise LimitError(
                f"num_envs must be at most {MAX_SLOTS:,} with engine='mujoco', got {slot_count:,}"
            )
        self.world, self._tasks, self._observation, self._options = world, tasks, observation, options
        self.space = observations.make_space(maze_size, observation, options)
        self.controls = observations.CONTROL_SPACE
        self._slots: list[Any] = [None] * slot_count

    def start(self, slots: np.ndarray, tasks: np.ndarray) -> None:
        for slot, task in zip(slots.tolist(), tasks.tolist(), strict=True):
            self.set_state(slot, self._tasks[task])

    def set_state(self, slot: int, state: State) -> None:
        self.world.validate_state(state)
        self._slots[slot] = _Slot(state, self._options)

    def get_state(self, slot: int, copy: bool = True) -> State:
        return self._slots[slot].episode.get_state()

    def observe(self) -> Any:
        if self._observation == "rgb":
            for slot in self._slots:
                slot.request_image()
        batch = [self._observe(slot) for slot in self._slots]
        if isinstance(self.space, spaces.Dict):
            return observations.DictBatch({key: np.stack([row[key] for row in batch]) for key in self.space})
        return np.stack(batch)

    def _observe(self, slot: _Slot) -> Any:
        if self._observation == "map":
            return self.world.draw(slot.episode.get_state())
        if self._observation == "target":
            return observations.compute_target_vector(slot.episode)
        observation = slot.observe()
        if isinstance(self.space, spaces.Dict):
            return {key: observation[key] for key in self.space}
        return observation["image"]

    def step(
        self,
        actions: np.ndarray,
        active: np.ndarray,
        rewards: np.ndarray,
        outcomes: np.ndarray,
        out: np.ndarray | None = None,
    ) -> Any:
        rewards[:], outcomes[:] = 0, 0
        for index in np.flatnonzero(active).tolist():
            slot = self._slots[index]
            rewards[index] = slot.step(rules.CONTROLS_BY_INDEX[actions[index]])
            outcomes[index] = slot.episode.get_outcome()
            if self._observation == "rgb":
                slot.request_image()  # rendered while the next slot is stepped
        return store_observations(self.observe(), out)

    def step_one(self, action: int | np.ndarray) -> tuple[Any, float, int]:
        slot = self._slots[0]
        reward = slot.step(action if isinstance(action, np.ndarray) else rules.CONTROLS_BY_INDEX[action])
        return self._observe(slot), reward, slot.episode.get_outcome()

    def render(self, slot: int) -> np.ndarray:
        return self._slots[slot].observe()["image"]

    def encode_png(self, slot: int) -> bytes:
        return encode_png(self.render(slot))
