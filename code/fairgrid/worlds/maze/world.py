"""The `World` of Memory Maze, with its dataset columns, scorer and verifier."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from types import MappingProxyType
from typing import Any, Literal

import msgspec
import numpy as np

from fairgrid.errors import InputError, UnsupportedError
from fairgrid.files import convert_to_type
from fairgrid.validation import validate_choice
from fairgrid.worlds.base import (
    Keyboard,
    Scorer,
    SimilarityLevel,
    Simulator,
    State,
    VerificationLevel,
    Verifier,
    World,
    WorldSpec,
)
from fairgrid.worlds.columns import Columns
from fairgrid.worlds.maze import native, rendering, rules, upstream
from fairgrid.worlds.maze import state as maze_state
from fairgrid.worlds.maze.narrator import MazeNarrator
from fairgrid.worlds.maze.options import MazeOptions, parse_options
from fairgrid.worlds.png import encode_flat_png

SUITE_OPTIONS = ("camera_resolution", "good_visibility", "show_path", "top_camera")  # a suite can fix these

# Upstream takes seconds to restore one task, so `verify --native` samples them by seed.
NATIVE_SEED_STRIDE, NATIVE_STEPS = 128, 60
_NATIVE_CHECK = f"tasks whose seed is a multiple of {NATIVE_SEED_STRIDE} replay identically in upstream's env"

# Engine name -> the keys that it adds to a world's config, and thereby to the suite's digest. Stored runs
# fix these values: "fast" in a config is protocol v1, while the name "fast" selects the latest version.
_ENGINE_CONFIGS = {
    "mujoco": {},
    "fast": {"engine": "fast-v2"},
    "fast-v2": {"engine": "fast-v2"},
    "fast-v1": {"engine": "fast"},
}
_KEY_BINDINGS = {
    "up": "forward",
    "left": "left",
    "right": "right",
    "up+left": "forward_left",
    "up+right": "forward_right",
}


class _MazeConfig(msgspec.Struct, forbid_unknown_fields=True):
    size: Literal[9, 11, 13, 15]
    options: dict[str, Any] = {}
    engine: Literal["mujoco", "fast", "fast-v2"] = "mujoco"


class MazeMetadata(msgspec.Struct):
    """The metadata columns of a task."""

    rooms: int
    landmark_distance: int  # the shortest path length in cells, summed over all pairs of landmarks


class MazeFeatures(msgspec.Struct):
    """The feature columns of a dataset row."""

    maze: str  # a line of text for each row of cells
    agent_x: float  # in cells
    agent_y: float
    agent_heading: float  # degrees anticlockwise from east
    target_color: str


def _compute_metadata(state: State) -> dict[str, Any]:
    cells = maze_state.get_landmark_cells(state)
    distance_maps = (
        maze_state.compute_distances(state["cells"], cells[index], cells[:index])
        for index in range(1, len(cells))
    )
    return {
        "rooms": len(set("".join(state["cells"])) - {rules.WALL, rules.CORRIDOR}),
        "landmark_distance": sum(sum(distances.values()) for distances in distance_maps),
    }


def _compute_features(state: State) -> dict[str, Any]:
    x, y = rules.to_cells(state["size"], *state["qpos"][:2])
    return {
        "maze": "\n".join(state["cells"]),
        "agent_x": x,
        "agent_y": y,
        "agent_heading": math.degrees(maze_state.get_heading(state)) % 360,
        "target_color": maze_state.get_target_color(state),
    }


class MazeWorld(World):
    """Memory Maze of one size, with one engine."""

    kind = "memory-maze"
    observations = ("rgb", "map", "target")
    actions = rules.ACTIONS
    columns = Columns(
        maze_state.MazeState,
        MazeMetadata,
        _compute_metadata,
        MazeFeatures,
        _compute_features,
        strata=("rooms",),
    )

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        parsed = convert_to_type(config, _MazeConfig, "invalid Memory Maze config")
        if unknown := sorted(set(parsed.options) - set(SUITE_OPTIONS)):
            raise InputError(
                f"invalid Memory Maze config: options must be among {SUITE_OPTIONS}, got {unknown[0]!r}"
            )
        self.size: int = parsed.size
        self._options = parsed.options
        self.narrator = MazeNarrator(self.size, self.resolve_options().top_camera)
        option_suffix = "".join(f"-{name}-{value}".lower() for name, value in sorted(parsed.options.items()))
        human_score = rules.SIZES[self.size].human_score
        self._is_fast = parsed.engine != "mujoco"
        self.spec = WorldSpec(
            cheapest_observation="target",
            keyboard=Keyboard(_KEY_BINDINGS, frames_per_second=1 / (rules.SUBSTEPS * rules.TIMESTEP)),
            limits=dict.fromkeys(("reward", "share_of_human", "share_of_oracle"), (0, math.inf)),
            native_actions=tuple(range(len(rules.ACTIONS))),
            success_means=f"scoring at the published human rate, {human_score} landmarks in a full episode",
            is_memory_heavy=not self._is_fast,
        )
        self.scorer, self.verifier = MazeScorer(self), MazeVerifier(self)
        self._protocol_version = 2 if parsed.engine == "fast-v2" else 1
        engine_suffix = f"{'-fast' * self._is_fast}-v{self._protocol_version}"
        self.protocol = f"{rules.get_env_id(self.size)}{option_suffix}{engine_suffix}"

    def resolve_options(self, **overrides: Any) -> MazeOptions:
        """Return the suite's options, updated with `overrides`."""
        return parse_options(self._options | overrides)

    def validate_state(self, state: State) -> None:
        maze_state.validate_state(state, self.size)

    def get_similarity_key(self, state: State, level: SimilarityLevel) -> bytes:
        """Return the walls up to rotation and reflection at every `level`: an agent memorizes those."""
        walls = np.frombuffer("".join(state["cells"]).encode(), np.uint8) == ord(rules.WALL)
        square = walls.reshape(self.size + 2, -1)
        return min(
            np.packbits(grid[::row_step, ::column_step]).tobytes()
            for grid, row_step, column_step in itertools.product((square, square.T), (1, -1), (1, -1))
        )

    def get_outcome(self, state: State) -> int:
        counters = state["step_count"], state["max_steps"], state["substeps"], state["score"]
        return rules.compute_outcome(self.size, *counters)

    def draw(self, state: State) -> np.ndarray:
        return rendering.render_map(state)

    def encode_png(self, state: State) -> bytes:
        return encode_flat_png(self.draw(state))

    def make_simulator(
        self, tasks: Sequence[State], slot_count: int, observation: str, copy: bool = True, **options: Any
    ) -> Simulator:
        from fairgrid.worlds.maze.fast.simulator import FastMazeSimulator
        from fairgrid.worlds.maze.simulator import MujocoMazeSimulator

        parsed = self.resolve_options(**options)
        if not parsed.discrete_actions:
            raise UnsupportedError(
                "discrete_actions must be True for this env, got False; use ContinuousEnv or "
                "make(..., discrete_actions=False) of fairgrid.adapters.dm_env"
            )
        arguments = self, self.size, tasks, slot_count, observation, parsed
        if self._is_fast:
            return FastMazeSimulator(*arguments, self._protocol_version)
        return MujocoMazeSimulator(*arguments)

    def plan(self, state: State) -> int:
        from fairgrid.worlds.maze.planner import plan_action

        return plan_action(state)

    def restore_native(self, state: State, **options: Any) -> Any:
        """Return upstream's dm_env environment, restored to `state` and ready to step.

        Args:
            state: A state of this world.
            **options: Upstream's options. `image_only_obs` defaults to False, as it does upstream.

        Returns:
            The environment. The caller must close it.

        Raises:
            InputError: An option is unknown or invalid.
            MissingDependencyError: The maze extra or an OpenGL library is not installed.
        """
        return native.restore_env(state, self.resolve_options(**{"image_only_obs": False} | options))[0]


class MazeScorer(Scorer):
    """Reports the score as a fraction of the published means, scaled to the episode's duration."""

    def get_metrics(self, state: State) -> dict[str, float]:
        size, score = state["size"], state["score"]
        fraction = rules.compute_episode_fraction(size, state["max_steps"], state["substeps"])
        return {
            "share_of_human": score / (rules.SIZES[size].human_score * fraction),
            "share_of_oracle": score / (rules.SIZES[size].oracle_score * fraction),
        }


class MazeVerifier(Verifier):
    """Replays a sample of the tasks in upstream's env, at the "native" level."""

    world: MazeWorld
    check_descriptions = MappingProxyType({"native": _NATIVE_CHECK})

    def certify(self, state: State, solution: Sequence[int] | None, level: VerificationLevel) -> str:
        if level == "native":
            upstream.require_packages()
            if state["rng_seed"] % NATIVE_SEED_STRIDE == 0:
                self._replay_upstream(state)
        return super().certify(state, solution, level)

    def _replay_upstream(self, state: State) -> None:
        simulator = self.world.make_simulator([], 1, "rgb")
        simulator.set_state(0, state)
        upstream_env, time_step = native.restore_env(state, self.world.resolve_options())
        with closing(upstream_env):
            native.compare_rollouts(simulator, upstream_env, time_step, NATIVE_STEPS)


def load_world(config: Mapping[str, Any], engine: str | None = None) -> MazeWorld:
    """Return the world of `config`. If `engine` is given, it overrides the configured one."""
    if engine is None:
        return MazeWorld(config)
    engine_config = _ENGINE_CONFIGS[validate_choice("engine", engine, _ENGINE_CONFIGS)]
    return MazeWorld({key: value for key, value in config.items() if key != "engine"} | engine_config)


def infer_world(state: State) -> MazeWorld:
    """Return the world of `state`, with the default options and engine."""
    return MazeWorld({"size": state.get("size")})
