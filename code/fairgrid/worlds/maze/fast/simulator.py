"""The fast engine: batched maze episodes in compiled kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from fairgrid.errors import UnsupportedError
from fairgrid.worlds.base import SimulatorSnapshot, State, World, encode_png, store_observations
from fairgrid.worlds.compiled import run_in_threads
from fairgrid.worlds.maze import observations, rules
from fairgrid.worlds.maze.fast import lookup_tables, packing, physics, raycast
from fairgrid.worlds.maze.fast.packing import MAX_STEPS, RNG_DRAWS, SCORE, STEP_COUNT, SUBSTEPS, TARGET
from fairgrid.worlds.maze.options import MazeOptions, convert_control_rate
from fairgrid.worlds.maze.state import copy_state
from fairgrid.worlds.maze.targets import sample_next_target
from fairgrid.worlds.packed import PackedSimulator
from fairgrid.worlds.tiles import validate_frames_shape

_BALLS_PER_THREAD, _IMAGES_PER_THREAD = 1024, 8
_CONTROLS = np.array(rules.CONTROLS_BY_INDEX)
_COLORS = np.array(list(rules.COLORS.values())) / rules.COLOR_SCALE
_MUJOCO_ONLY_OPTIONS = ("top_camera", "good_visibility", "show_path")


class FastMazeSimulator(PackedSimulator):
    """Maze episodes, stepped by `physics` and rendered by `raycast`."""

    step_count_index = STEP_COUNT

    def __init__(
        self,
        world: World,
        maze_size: int,
        tasks: Sequence[State],
        slot_count: int,
        observation: str,
        options: MazeOptions,
        protocol_version: int,
    ) -> None:
        if unsupported := [name for name in _MUJOCO_ONLY_OPTIONS if getattr(options, name)]:
            raise UnsupportedError(
                f"the fast engine does not support {unsupported[0]}=True; use engine='mujoco'"
            )
        self.world, self._maze_size, self._observation, self._options = world, maze_size, observation, options
        self._protocol_version, self._landmark_count = protocol_version, rules.SIZES[maze_size].landmark_count
        self.space = observations.make_space(maze_size, observation, options)
        self.controls = observations.CONTROL_SPACE
        super().__init__(tasks, slot_count, packing.HEAD_SIZE, 2 * (maze_size + 2) ** 2)

    def _pack(self, state: State) -> tuple[np.ndarray, np.ndarray, State]:
        self.world.validate_state(state)
        state = convert_control_rate(state, self._options)
        return *packing.pack_state(state), copy_state(state)

    def _unpack(self, head: np.ndarray, board: np.ndarray, template: State) -> State:
        return packing.unpack_state(head, template)

    # Node keys are computed from states, so that both engines give the same keys.

    def get_node_key(self, slot: int) -> bytes:
        return self.world.get_node_key(self.get_state(slot))

    def get_node_keys(
        self, snapshot: SimulatorSnapshot, unpadded: bool = False
    ) -> tuple[list[bytes], np.ndarray]:
        states = map(self._unpack, *snapshot.columns)
        return list(map(self.world.get_node_key, states)), snapshot.columns[0][:, STEP_COUNT]

    def _get_array_views(self, slots: slice = slice(None)) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        heads, side = self._heads[slots], self._maze_size + 2
        return heads, heads.view(np.float64), self._boards[slots].reshape(-1, 2, side, side)

    def step(
        self,
        actions: np.ndarray,
        active: np.ndarray,
        rewards: np.ndarray,
        outcomes: np.ndarray,
        out: np.ndarray | None = None,
    ) -> Any:
        self._advance(_CONTROLS[actions], active, rewards, outcomes)
        return store_observations(self._observe(), out)

    def step_one(self, action: int | np.ndarray) -> tuple[Any, float, int]:
        control = (
            np.nan_to_num(action).clip(-1.0, 1.0) if isinstance(action, np.ndarray) else _CONTROLS[action]
        )
        rewards, outcomes = np.empty(1), np.empty(1, np.uint8)
        self._advance(control[None], np.ones(1, bool), rewards, outcomes)
        return self._observe()[0], rewards.item(), outcomes.item()

    def _advance(
        self, controls: np.ndarray, active: np.ndarray, rewards: np.ndarray, outcomes: np.ndarray
    ) -> None:
        heads, touched = self._heads, np.empty(len(active), np.int32)
        views = self._get_array_views()
        run_in_threads(physics.step_slots, len(heads), _BALLS_PER_THREAD, *views, controls, active, touched)
        rewards[:], outcomes[:] = touched >> heads[:, TARGET] & 1, 0
        count = self._landmark_count
        for slot in rewards.nonzero()[0].tolist():
            head, seed = heads[slot], self._templates[self._template_indexes[slot]]["rng_seed"]
            indexes = [index for index in range(count) if touched[slot] >> index & 1]
            head[TARGET], head[RNG_DRAWS] = sample_next_target(
                seed, head[RNG_DRAWS], count, head[TARGET], indexes
            )
            head[SCORE] += 1
        for slot in (active & (heads[:, STEP_COUNT] >= heads[:, MAX_STEPS])).nonzero()[0].tolist():
            outcomes[slot] = rules.compute_outcome(
                self._maze_size, *heads[slot, [STEP_COUNT, MAX_STEPS, SUBSTEPS, SCORE]].tolist()
            )

    def _observe(self) -> Any:
        if self._observation == "map":
            return np.stack([self.world.draw(self.get_state(slot)) for slot in range(len(self._heads))])
        if self._observation == "target":
            observables = self._compute_observables()
            return np.concatenate([observables[key] for key in observations.TARGET_KEYS], axis=1)
        if not isinstance(self.space, spaces.Dict):
            return self._render_images()
        observables = self._compute_observables() | {"image": self._render_images()}
        return observations.DictBatch({key: observables[key] for key in self.space})

    def _compute_observables(self) -> dict[str, np.ndarray]:
        """Return upstream's observables other than the image, as in `compute_global_observables`."""
        (heads, balls, planes), size = self._get_array_views(), self._maze_size
        landmarks = heads[:, packing.LANDMARKS :].reshape(len(heads), -1, 3)[:, : self._landmark_count]
        positions = landmarks[..., :2] * [1, -1] + [-0.5, size + 0.5]
        agent = balls[:, : packing.UP] / rules.CELL_SIZE + size / 2
        forward = np.exp(-1j * balls[:, packing.STEER, None])
        vectors = ((positions - agent[:, None]).view(complex)[..., 0] * 1j / forward)[..., None].view(float)
        target = np.arange(len(heads)), heads[:, TARGET]
        return {
            "agent_pos": agent,
            "agent_dir": forward.view(float),
            "targets_pos": positions,
            "targets_vec": vectors,
            "target_pos": positions[target],
            "target_vec": vectors[target],
            "target_color": _COLORS[landmarks[target][:, 2]],
            "maze_layout": (planes[:, 0, -2:0:-1, 1:-1] == 0).view(np.uint8),
        }

    def _render_images(self, slots: slice = slice(None)) -> np.ndarray:
        arrays, resolution = self._get_array_views(slots), self._options.camera_resolution
        tables = lookup_tables.build_ray_tables(resolution)
        border = observations.get_border_width(resolution) * self._options.target_color_in_image
        images = np.empty(validate_frames_shape((len(arrays[0]), resolution, resolution, 3)), np.uint8)
        mipmaps, ray_count = lookup_tables.build_mipmaps(self._protocol_version), len(tables.ray_slopes)

        def render_range(start: int, stop: int) -> None:
            depths, hits = np.empty(ray_count), np.empty((ray_count, raycast.HIT_FIELDS), np.int32)
            colors = np.empty((resolution, resolution), np.uint32)
            raycast.render_slots(start, stop, *arrays, tables, mipmaps, border, images, depths, hits, colors)

        run_in_threads(render_range, len(images), _IMAGES_PER_THREAD)
        return images

    def render(self, slot: int) -> np.ndarray:
        return self._render_images(slice(slot, slot + 1))[0]

    def encode_png(self, slot: int) -> bytes:
        return encode_png(self.render(slot))
