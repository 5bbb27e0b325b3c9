"""The batched, compiled `Simulator` of MiniGrid worlds."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from fairgrid.worlds.base import SimulatorSnapshot, State, TiledImages, store_observations
from fairgrid.worlds.compiled import compile_inline, compile_kernel, run_in_threads
from fairgrid.worlds.grid import egocentric, packing, rendering, text, view
from fairgrid.worlds.grid.missions.rules import step_board
from fairgrid.worlds.grid.packing import get_packed_size, get_size, resize_board, unpack_state
from fairgrid.worlds.grid.rendering import FittedScene, fit_scene
from fairgrid.worlds.grid.rules import HEAD_SIZE, STEP_COUNT, WAIT, finish_step
from fairgrid.worlds.grid.text_batch import TextWriter
from fairgrid.worlds.packed import PackedSimulator, encode_node_key, make_idle_step_arguments
from fairgrid.worlds.tiles import BatchRenderer

if TYPE_CHECKING:
    from fairgrid.worlds.grid.world import GridWorld

_ENVS_PER_THREAD = 4096
_MAX_CACHED_CELLS = 2**18  # summed over the states that `get_state(copy=False)` caches

# The kernels' constants are one int64 array, `params`, because each extra argument slows a call from Python.
# It holds these fields, the native id of each action, and then the lane offsets.
_WIDTH, _HEIGHT, _OBSERVATION_BYTES, _ACTIONS = range(4)
_LANE_OFFSETS = _ACTIONS + WAIT + 1
_NO_ACTION = -1  # `_step_one` only observes

# Numba removes the branches that an argument of None excludes, so a simulator compiles only what it uses:
# `mission_offset` is None without a mission, `out` without a symbolic observation, `scratch` without an
# egocentric view, and `view_size` unless that view has a non-default size.


@compile_inline
def _write_observations(
    params: np.ndarray,
    view_size: int | None,
    heads: np.ndarray,
    boards: np.ndarray,
    start: int,
    stop: int,
    scratch: np.ndarray | None,
    thread: int,
    out: np.ndarray | None,
) -> None:
    if out is None:
        return
    width, height, stride = params[_WIDTH], params[_HEIGHT], params[_OBSERVATION_BYTES]
    if scratch is None:
        for slot in range(start, stop):
            view.write_full_grid(heads[slot], boards[slot], width, height, out[stride * slot :])
    else:
        offsets, views = params[_LANE_OFFSETS:], out[stride * start :]
        view.write_views(
            heads[start:stop], boards[start:stop], width, height, view_size, offsets, scratch[thread], views
        )


@compile_kernel
def _step_batch(
    start: int,
    stop: int,
    params: np.ndarray,
    mission_offset: int | None,
    view_size: int | None,
    heads: np.ndarray,
    boards: np.ndarray,
    scratch: np.ndarray | None,
    actions: np.ndarray,
    active: np.ndarray,
    rewards: np.ndarray,
    outcomes: np.ndarray,
    out: np.ndarray | None,
) -> None:
    width, height, thread = params[_WIDTH], params[_HEIGHT], start // _ENVS_PER_THREAD
    for first in range(start, stop, view.BLOCK_SIZE):
        last = min(first + view.BLOCK_SIZE, stop)
        for slot in range(np.uint64(first), np.uint64(last)):
            reward, outcome = 0.0, 0
            if active[slot]:
                action = params[np.uint64(_ACTIONS + actions[slot])]
                result = step_board(heads[slot], boards[slot], width, height, mission_offset, action)
                reward, outcome = finish_step(heads[slot], result)
            rewards[slot], outcomes[slot] = reward, outcome
        _write_observations(params, view_size, heads, boards, first, last, scratch, thread, out)


@compile_kernel
def _step_one(
    params: np.ndarray,
    mission_offset: int | None,
    view_size: int | None,
    heads: np.ndarray,
    boards: np.ndarray,
    scratch: np.ndarray | None,
    action: int,
    out: np.ndarray | None,
) -> tuple[float, int]:
    reward, outcome = 0.0, 0
    if action != _NO_ACTION:
        head, native_action = heads[0], params[_ACTIONS + action]
        result = step_board(head, boards[0], params[_WIDTH], params[_HEIGHT], mission_offset, native_action)
        reward, outcome = finish_step(head, result)
    _write_observations(params, view_size, heads, boards, 0, 1, scratch, 0, out)
    return reward, outcome


class GridSimulator(PackedSimulator):
    """Steps a batch of packed MiniGrid states."""

    world: "GridWorld"
    step_count_index = STEP_COUNT

    def __init__(
        self,
        world: "GridWorld",
        tasks: Sequence[State],
        size: int,
        observation: str,
        copy: bool,
        tile_size: int,
    ) -> None:
        self.world, self._observation, self._tile_size = world, observation, tile_size
        width, height, side = world.width, world.height, world.view_size
        has_view = observation in ("view", "egocentric")
        shape = (side, side, 3) if has_view else (width, height, 3) if observation == "grid" else (0,)
        actions = [*world.spec.native_actions, *[WAIT] * (WAIT + 1 - len(world.actions))]
        self._renders_per_slot = world.mixed_sizes and observation == "rgb"  # tile sizes differ by board
        lane_offsets = view.compute_lane_offsets(width, height)
        params = np.concatenate([[width, height, math.prod(shape), *actions], lane_offsets], dtype=np.int64)
        mission_offset = packing.get_mission_offset(world.schema, width, height)
        view_size = side if has_view and side != view.DEFAULT_VIEW_SIZE else None
        scratch_shape = 1 + size // _ENVS_PER_THREAD, view.get_scratch_size(side)
        scratch = np.zeros(scratch_shape, np.uint8) if has_view else None
        super().__init__(tasks, size, HEAD_SIZE, get_packed_size(world.schema, width, height))
        self._kernel_arguments = params, mission_offset, view_size, self._heads, self._boards, scratch

        self._shape, self._batch_shape = shape, (size, *shape)
        self._state_cache: dict[tuple[Any, ...], tuple[State, State]] = {}
        self._symbolic = observation in ("view", "grid")
        self._writes_cells = has_view or self._symbolic
        if observation == "text":
            self.space = text.make_text_space(width, height)
            self._writer = TextWriter(world.size, world.mixed_sizes)
        elif not self._symbolic:
            rows, columns = (height, width) if observation == "rgb" else (side, side)
            self._scenes = np.empty((size, rows, columns), np.uint16)
            self._canvas = BatchRenderer(functools.partial(rendering.get_tile_sheet, tile_size), copy)
            self.space = spaces.Box(0, 255, (rows * tile_size, columns * tile_size, 3), np.uint8)
        else:
            self.space = spaces.Box(0, 255, shape, np.uint8)

    def disable_observations(self) -> None:
        params, mission_offset, *_ = self._kernel_arguments
        self._kernel_arguments = params, mission_offset, None, self._heads, self._boards, None
        self._shape, self._batch_shape = (0,), (len(self._heads), 0)
        self._symbolic, self._writes_cells = True, False

    def _pack(self, state: State) -> tuple[np.ndarray, np.ndarray, State]:
        return *self.world.pack(state), state | {"grid": None}

    def _unpack(self, head: np.ndarray, board: np.ndarray, template: State) -> State:
        return unpack_state(head, resize_board(board, self.world.size, get_size(template)), template)

    def get_state(self, slot: int, copy: bool = True) -> State:
        """Return the state of `slot`. Without `copy`, reuse the cached board: few steps change it."""
        if copy:
            return super().get_state(slot)
        x, y, direction, *held, step_count, _, _ = self._heads[slot].tolist()
        template = self._templates[self._template_indexes.item(slot)]
        key = id(template), self._boards[slot].tobytes(), *held
        if (cached := self._state_cache.get(key)) is None:
            if len(self._state_cache) * self.world.width * self.world.height > _MAX_CACHED_CELLS:
                self._state_cache.clear()
            cached = self._state_cache[key] = self.get_state(slot), template  # keeps id(template) unique
        return cached[0] | {"agent_pos": [x, y], "agent_dir": direction, "step_count": step_count}

    def get_node_keys(
        self, snapshot: SimulatorSnapshot, unpadded: bool = False
    ) -> tuple[list[bytes], np.ndarray]:
        if not (unpadded and self.world.mixed_sizes):
            return super().get_node_keys(snapshot)
        keys = [
            encode_node_key(head, resize_board(board, self.world.size, get_size(template)), STEP_COUNT)
            for head, board, template in zip(*snapshot.columns, strict=True)
        ]
        return keys, snapshot.columns[0][:, STEP_COUNT]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state_cache": {}}  # the keys hold object ids, which a copy invalidates

    def step(
        self,
        actions: np.ndarray,
        active: np.ndarray,
        rewards: np.ndarray,
        outcomes: np.ndarray,
        out: np.ndarray | None = None,
    ) -> Any:
        views = out if self._symbolic and out is not None else np.empty(self._batch_shape, np.uint8)
        self._step_slots(views, actions, active, rewards, outcomes)
        if self._symbolic:
            return views
        if out is None or self._renders_per_slot:
            return store_observations(self._render_observations(views), out)
        rendering.get_tile_sheet(self._tile_size).render_batch(self._compose_scenes(views), out)
        return out

    def _step_slots(self, out: np.ndarray, *arrays: np.ndarray) -> None:
        cells = out.ravel() if self._writes_cells else None
        run_in_threads(_step_batch, len(out), _ENVS_PER_THREAD, *self._kernel_arguments, *arrays, cells)

    def step_one(self, action: int) -> tuple[Any, float, int]:
        out = np.empty(self._shape, np.uint8)
        cells = out.ravel() if self._writes_cells else None
        params, mission_offset, view_size, heads, boards, scratch = self._kernel_arguments  # faster than `*`
        reward, outcome = _step_one(params, mission_offset, view_size, heads, boards, scratch, action, cells)
        return out if self._symbolic else self._render_observations(out[None])[0], reward, outcome

    def _compute_views(self) -> np.ndarray:
        """Return the symbolic observations of all slots. A single env never compiles `_step_batch`."""
        views = np.empty(self._batch_shape, np.uint8)
        if self._writes_cells and len(views) == 1:
            _step_one(*self._kernel_arguments, _NO_ACTION, views.ravel())
        elif self._writes_cells:
            self._step_slots(views, *make_idle_step_arguments(len(views)))
        return views

    def observe(self) -> Any:
        views = self._compute_views()
        return views if self._symbolic else self._render_observations(views)

    def get_tiled_observations(self) -> TiledImages | None:
        if self._renders_per_slot:
            return None
        scenes = self._compose_scenes(self._compute_views())
        return rendering.get_tile_sheet(self._tile_size).get_tiled_images(scenes)

    def _render_observations(self, views: np.ndarray) -> Any:
        if self._observation == "text":
            templates = self._templates.take(self._template_indexes).tolist()
            return self._writer.format_batch(self._heads, self._boards, templates, self.get_state)
        if self._renders_per_slot:
            return np.stack([self.render(slot) for slot in range(len(self._heads))])
        return self._canvas.draw(self._compose_scenes(views))

    def _compose_scenes(self, views: np.ndarray) -> np.ndarray:
        if self._observation == "egocentric":
            egocentric.compose_scenes(views, self._scenes)
        else:
            rendering.compose_scenes(self._heads, self._boards, self._scenes)
        return self._scenes

    def _fit_scene(self, slot: int) -> FittedScene:
        scene = rendering.compose_scene(self._heads[slot], self._boards[slot], *self.world.size)
        return fit_scene(scene, get_size(self._templates[self._template_indexes.item(slot)]), self._tile_size)

    def render(self, slot: int) -> np.ndarray:
        scene, tile_size = self._fit_scene(slot)
        return rendering.get_tile_sheet(tile_size).render(scene)

    def get_tiled_frame(self, slot: int) -> TiledImages:
        scene, tile_size = self._fit_scene(slot)
        return rendering.get_tile_sheet(tile_size).get_tiled_images(scene[None])

    def encode_png(self, slot: int) -> bytes:
        scene, tile_size = self._fit_scene(slot)
        return rendering.get_tile_sheet(tile_size).encode_png(scene)
