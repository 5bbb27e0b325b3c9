"""The simulator of a hosted world, with one instance of the class per slot."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from fairgrid.worlds.base import Simulator, SimulatorSnapshot, State, store_observations
from fairgrid.worlds.grid import text
from fairgrid.worlds.grid.cells import AGENT
from fairgrid.worlds.hosted import stored_images
from fairgrid.worlds.hosted.host import Host
from fairgrid.worlds.hosted.schema import ENDINGS

if TYPE_CHECKING:
    from fairgrid.worlds.hosted.world import HostedWorld


def _pad_to_shape(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Pad the first two axes of `array` with trailing zeros, for a board smaller than the largest."""
    if array.shape == shape:
        return array
    padded, (row_count, column_count) = np.zeros(shape, array.dtype), np.minimum(array.shape[:2], shape[:2])
    padded[:row_count, :column_count] = array[:row_count, :column_count]
    return padded


def _get_dtype_bounds(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


class HostedSimulator(Simulator):
    """Steps one `Host` per slot."""

    world: "HostedWorld"

    def __init__(
        self, world: "HostedWorld", tasks: Sequence[State], size: int, observation: str, tile_size: int | None
    ) -> None:
        self.world, self._tasks, self._observation = world, tasks, observation
        self._requested_tile_size, self._tile_size = tile_size, tile_size or world.parsed_config.tile_size
        self._hosts = [world.make_host() for _ in range(size)]
        self._started = [False] * size
        self._start_snapshots: dict[int, tuple[str, int]] = {}  # of the tasks that passed validation
        self._observe_host = getattr(self, f"_observe_{observation}")
        self.space = self._make_space()

    def _make_space(self) -> spaces.Space[Any]:
        config, host = self.world.parsed_config, self._hosts[0]
        if self._observation == "text":
            return text.make_text_space(*config.board)
        host.start(config.samples[0].seed if config.samples else 0)
        dtype: np.dtype[Any] = np.dtype(np.uint8)
        shape: tuple[int, ...] = (*config.board, 3)
        if self._observation == "view":
            dtype, shape = host.view.dtype, host.view.shape
        elif self._observation == "egocentric":
            shape = self._observe_egocentric(host).shape
        elif self._observation == "rgb" and self._tile_size == config.tile_size:
            shape = (config.image_size[1], config.image_size[0], 3)
        elif self._observation == "rgb":
            height, width, _ = host.renderer.render_frame(self._tile_size).shape
            padding = np.subtract(config.board, (host.env.grid.width, host.env.grid.height)) * self._tile_size
            shape = (height + int(padding[1]), width + int(padding[0]), 3)
        self._shape = shape
        return spaces.Box(*_get_dtype_bounds(dtype), shape, dtype.type)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.world, self._tasks, len(self._hosts), self._observation, self._requested_tile_size
        snapshots = {
            slot: (host.encode_hidden_state(), host.step_count, host.ending)
            for slot, host in enumerate(self._hosts)
            if self._started[slot]
        }
        return HostedSimulator, arguments, snapshots

    def __setstate__(self, snapshots: dict[int, tuple[str, int, int]]) -> None:
        for slot, snapshot in snapshots.items():
            self._load_slot(slot, *snapshot)

    def _load_slot(self, slot: int, hidden: str, step_count: int, ending: int) -> None:
        self._hosts[slot].load(hidden, step_count, ending)
        self._started[slot] = True

    def start(self, slots: np.ndarray, tasks: np.ndarray) -> None:
        for slot, task in zip(slots.tolist(), tasks.tolist(), strict=True):
            if start := self._start_snapshots.get(task):
                self._load_slot(slot, *start, 0)
            else:
                self.set_state(slot, state := self._tasks[task])
                self._start_snapshots[task] = state["hidden"], state["step_count"]

    def set_state(self, slot: int, state: State) -> None:
        self.world.validate_state(state)
        host = self._hosts[slot]
        checkpoint = host.save_checkpoint() if self._started[slot] else None
        try:
            host.restore(state)
        except BaseException:
            if checkpoint:
                host.restore_checkpoint(checkpoint)
            raise
        self._started[slot] = True

    def get_state(self, slot: int, copy: bool = True) -> State:
        return self._hosts[slot].get_state()

    def load_snapshot(self, slots: np.ndarray, snapshot: SimulatorSnapshot) -> None:
        """Load without validation, because a snapshot's states came from the class."""
        for slot, state in zip(slots.tolist(), snapshot.columns[0], strict=True):
            self._load_slot(slot, state["hidden"], state["step_count"], ENDINGS[state["ending"]])

    def _observe_view(self, host: Host) -> np.ndarray:
        return _pad_to_shape(host.view.copy(), self._shape)  # a copy, because `view` is part of the state

    def _observe_rgb(self, host: Host) -> np.ndarray:
        return _pad_to_shape(host.renderer.render_frame(self._tile_size), self._shape)

    def _observe_egocentric(self, host: Host) -> np.ndarray:
        return host.renderer.render_egocentric(self._requested_tile_size)

    def _observe_grid(self, host: Host) -> np.ndarray:
        env = host.env
        cells = env.grid.encode()
        cells[env.agent_pos[0], env.agent_pos[1]] = AGENT, 0, env.agent_dir
        return _pad_to_shape(cells, self._shape)

    def _observe_text(self, host: Host) -> str:
        return self.world.narrator.describe(host.get_visible_state())

    def observe(self) -> Any:
        slots = list(zip(self._hosts, self._started, strict=True))
        if self._observation == "text":
            return tuple(self._observe_text(host) if started else "" for host, started in slots)
        observations = np.zeros((len(slots), *self._shape), self.space.dtype)
        for slot, (host, started) in enumerate(slots):
            if started:
                observations[slot] = self._observe_host(host)
        return observations

    def step(
        self,
        actions: np.ndarray,
        active: np.ndarray,
        rewards: np.ndarray,
        outcomes: np.ndarray,
        out: np.ndarray | None = None,
    ) -> Any:
        rewards[:], outcomes[:] = 0, 0
        for slot in active.nonzero()[0].tolist():
            rewards[slot], outcomes[slot] = self._hosts[slot].step(actions.item(slot))
        return store_observations(self.observe(), out)

    def step_one(self, action: int) -> tuple[Any, float, int]:
        host = self._hosts[0]
        reward, outcome = host.step(action)
        return self._observe_host(host), reward, outcome

    def render(self, slot: int) -> np.ndarray:
        return self._hosts[slot].renderer.render_frame(self._tile_size)

    def encode_png(self, slot: int) -> bytes:
        return stored_images.encode_png(self._hosts[slot].renderer.render_stored_image(self._tile_size))
