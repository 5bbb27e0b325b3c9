"""Batched RoboCourier episodes in compiled kernels."""

import functools
import string
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from fairgrid.worlds.base import State, TiledImages, store_observations
from fairgrid.worlds.compiled import compile_inline, compile_kernel, run_in_threads
from fairgrid.worlds.courier import narrator, rendering, rules
from fairgrid.worlds.courier.rules import BATTERY, HAS_PACKAGE, OBSERVATION_SIZE, step_episode
from fairgrid.worlds.courier.schema import pack_state, unpack_state
from fairgrid.worlds.packed import PackedSimulator
from fairgrid.worlds.tiles import BatchRenderer, TileSheet

if TYPE_CHECKING:
    from fairgrid.worlds.courier.world import CourierWorld

_ENVS_PER_THREAD = 32768


@compile_inline
def _write_observation(head: np.ndarray, scaled: np.ndarray, battery_max: int, out: np.ndarray) -> None:
    """Write the vector observation. `scaled` is a lookup table, since division would dominate a step."""
    for field in range(OBSERVATION_SIZE):
        if field == BATTERY:
            out[field] = np.float32(head[field]) / np.float32(battery_max)
        else:
            out[field] = head[field] if field == HAS_PACKAGE else scaled[np.uint32(head[field])]


@compile_kernel
def _step_slots(
    start: int,
    stop: int,
    scaled: np.ndarray,
    battery_max: int,
    reward_table: np.ndarray,
    heads: np.ndarray,
    actions: np.ndarray,
    active: np.ndarray,
    rewards: np.ndarray,
    outcomes: np.ndarray,
    out: np.ndarray,
) -> None:
    for slot in range(np.uint64(start), np.uint64(stop)):
        reward, outcome = 0.0, 0
        if active[slot]:
            reward, outcome = step_episode(heads[slot], len(scaled), battery_max, reward_table, actions[slot])
        rewards[slot], outcomes[slot] = reward, outcome
        _write_observation(heads[slot], scaled, battery_max, out[slot])


@compile_kernel
def _step_one(
    scaled: np.ndarray,
    battery_max: int,
    reward_table: np.ndarray,
    heads: np.ndarray,
    action: int,
    out: np.ndarray,
) -> tuple[float, int]:
    result = step_episode(heads[0], len(scaled), battery_max, reward_table, action)
    _write_observation(heads[0], scaled, battery_max, out)
    return result


class CourierSimulator(PackedSimulator):
    """RoboCourier episodes, with vector, image or text observations."""

    world: "CourierWorld"
    step_count_index = rules.STEP_COUNT

    def __init__(
        self,
        world: "CourierWorld",
        tasks: Sequence[State],
        slot_count: int,
        observation: str,
        copy: bool,
        tile_size: int,
    ) -> None:
        self.world, self._observation = world, observation
        grid_size, battery_max = world.arguments.grid_size, world.arguments.battery_max
        scaled = np.arange(grid_size, dtype=np.float32) / np.float32(grid_size - 1)
        self._step_constants = scaled, battery_max, world.reward_table
        self._render_args = tile_size, grid_size, battery_max
        super().__init__(tasks, slot_count, rules.HEAD_SIZE, 0)

        if observation == "text":
            self.space = spaces.Text(narrator.MAX_DESCRIPTION_LENGTH, charset=string.printable)
        elif observation == "rgb":
            self._canvas = BatchRenderer(
                functools.partial(rendering.get_tile_sheet, *self._render_args), copy
            )
            self.space = spaces.Box(0, 255, ((grid_size + 1) * tile_size, grid_size * tile_size, 3), np.uint8)
        else:
            self.space = spaces.Box(0, 1, (OBSERVATION_SIZE,), np.float32)

    def _pack(self, state: State) -> tuple[np.ndarray, int, State]:
        self.world.validate_state(state)
        return pack_state(state), 0, self.world.template

    def _unpack(self, head: np.ndarray, board: np.ndarray, template: State) -> State:
        return unpack_state(head, template)

    def step(
        self,
        actions: np.ndarray,
        active: np.ndarray,
        rewards: np.ndarray,
        outcomes: np.ndarray,
        out: np.ndarray | None = None,
    ) -> Any:
        vectors = np.empty((len(actions), OBSERVATION_SIZE), np.float32)
        arrays = self._heads, actions, active, rewards, outcomes, vectors
        run_in_threads(_step_slots, len(actions), _ENVS_PER_THREAD, *self._step_constants, *arrays)
        observations = vectors if self._observation == "vector" else self._render_observations()
        return store_observations(observations, out)

    def step_one(self, action: int) -> tuple[Any, float, int]:
        out = np.empty(OBSERVATION_SIZE, np.float32)
        scaled, battery_max, reward_table = self._step_constants
        reward, outcome = _step_one(scaled, battery_max, reward_table, self._heads, action, out)
        return out if self._observation == "vector" else self._render_observations()[0], reward, outcome

    def _get_tile_sheet(self) -> TileSheet:
        return rendering.get_tile_sheet(*self._render_args)

    def _compose_scenes(self) -> np.ndarray:
        return rendering.compose_scenes(self._heads, *self._render_args)

    def _compose_scene(self, slot: int) -> np.ndarray:
        return rendering.compose_scenes(self._heads[slot : slot + 1], *self._render_args)[0]

    def _render_observations(self) -> Any:
        if self._observation == "text":
            return tuple(map(self.world.narrator.describe, map(self.get_state, range(len(self._heads)))))
        return self._canvas.draw(self._compose_scenes())

    def get_tiled_observations(self) -> TiledImages:
        return self._get_tile_sheet().get_tiled_images(self._compose_scenes())

    def render(self, slot: int) -> np.ndarray:
        return self._get_tile_sheet().render(self._compose_scene(slot))

    def get_tiled_frame(self, slot: int) -> TiledImages:
        return self._get_tile_sheet().get_tiled_images(self._compose_scene(slot)[None])

    def encode_png(self, slot: int) -> bytes:
        return self._get_tile_sheet().encode_png(self._compose_scene(slot))
