"""Generates start states from MiniGrid envs: a registered id, a class or a mix of BabyAI levels."""

import copy
import io
import random
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

import gymnasium

from fairgrid.errors import CheckError, InputError, LimitError, UnsupportedError
from fairgrid.user_code import wrap_user_errors
from fairgrid.worlds.base import EnvLike, GenerationAbandonedError, ProtocolMismatchError, Source, State
from fairgrid.worlds.grid import native, rendering
from fairgrid.worlds.grid.differential import compare_rollout, sample_actions
from fairgrid.worlds.grid.envs import find_env, limit_rng_draws, seed_global_rngs
from fairgrid.worlds.grid.missions import balrog
from fairgrid.worlds.grid.missions.native import RoomGridLevel
from fairgrid.worlds.grid.missions.versions import reject_done_actions
from fairgrid.worlds.grid.rules import ACTION_NAMES, DONE
from fairgrid.worlds.grid.schema import MAX_SIDE, MISSION, V1, V2
from fairgrid.worlds.grid.supported_rules import collect_objects, infer_win_rule
from fairgrid.worlds.grid.world import GridWorld, format_protocol_name, infer_world

_SEED_ATTEMPTS = 8
# The levels of the BabyAI paper from GoToLocal on, in its order. Farama has its PutNext as PutNextS7N4.
_BABYAI_LEVELS = (
    "GoToLocal", "PutNextLocal", "PickupLoc", "GoToObjMaze", "GoTo", "Pickup", "UnblockPickup", "Open",
    "Unlock", "PutNextS7N4", "Synth", "SynthLoc", "GoToSeq", "SynthSeq", "GoToImpUnlock", "BossLevel",
)  # fmt: skip


def _get_latest_id(level: str) -> str:
    return max(env_id for env_id in gymnasium.registry if env_id.startswith(f"BabyAI-{level}-v"))


MIXES: dict[str, dict[str, EnvLike]] = {
    "babyai": {level: _get_latest_id(level) for level in _BABYAI_LEVELS},
    "babyai-balrog": {level.__name__: level for level in balrog.LEVELS},
}


def _select_levels(mix: str, names: Any) -> list[EnvLike]:
    """Return the envs of `mix` in its order. `names` is None for all, a level name or a list of names."""
    levels = MIXES[mix]
    requested = list(levels) if names is None else names if isinstance(names, list | tuple) else [names]
    folded = {str(name).lower() for name in requested}
    if not folded or not folded <= set(map(str.lower, levels)):
        raise InputError(f"levels must name one or more of {', '.join(levels)}, got {names!r}")
    return [env for level, env in levels.items() if level.lower() in folded]


class LevelGenerator:
    """Resets one MiniGrid env reproducibly. Raises UnsupportedError if the engine lacks its rules."""

    def __init__(self, env: EnvLike, arguments: Mapping[str, Any], max_steps: int | None) -> None:
        maker = find_env(env)
        self._env, self.env_id = maker.make(arguments), maker.name
        self._is_babyai = isinstance(getattr(self._env, "unwrapped", None), RoomGridLevel)
        if self._is_babyai:
            reject_done_actions()
        self.win, self._max_steps = infer_win_rule(self._env), max_steps
        self.size = width, height = self._env.width, self._env.height
        if max(self.size) > MAX_SIDE:  # checked before `reset` allocates such a board
            raise LimitError(f"env size {width}x{height} is past the limit of {MAX_SIDE} cells per side")
        self.has_fixed_max_steps = max_steps is not None or not self._is_babyai or self._env.fixed_max_steps
        self._is_builtin = type(self._env).__module__.startswith(("minigrid.", f"{__package__}.missions."))

    def reset(self, seed: int) -> Any:
        """Return the env reset with `seed`, valid until the next call. May raise GenerationAbandonedError."""
        env = self._env
        if self._is_babyai:  # some levels remember the last episode's locked room
            env = copy.copy(env) if self._is_builtin else copy.deepcopy(env)
        with limit_rng_draws(env), wrap_user_errors(f"{self.env_id}, seed {seed}"):
            if self._is_builtin:
                # MiniGrid 3.0.0 prints each retry.
                with native.disable_observations(env), redirect_stdout(io.StringIO()):
                    env.reset(seed=seed)
            else:
                with seed_global_rngs(seed):
                    env.reset(seed=seed)
        if self._max_steps is not None:
            env.max_steps = self._max_steps
        return env


def _get_requirements(env: Any, win: str) -> set[str]:
    """Return the protocol features ("v2", "drop", "key", "door") that a newly reset env requires."""
    objects = collect_objects(env, win)
    if win == "mission":
        return set()
    kinds = [obj.type for obj in objects]
    fits_v1 = win == "goal" and env.agent_view_size == 7 and not env.see_through_walls
    requirements = {
        "v2": not fits_v1 or any(obj.type == "box" and obj.contains is not None for obj in objects),
        # With one portable object the agent never needs to drop; with two it may.
        "drop": sum(map(kinds.count, ("key", "ball", "box"))) > 1,
        "key": "key" in kinds,
        "door": "door" in kinds,
    }
    return {name for name, required in requirements.items() if required}


class GridSource(Source):
    """Assigns seeds to generators round-robin. The protocol is the smallest that covers all seeds so far."""

    upstream = ("minigrid", "gymnasium", "numpy")
    world: GridWorld

    def __init__(self, generators: Sequence[LevelGenerator], name: str) -> None:
        self._generators, self._name, self._win = generators, name, generators[0].win
        for seed in range(_SEED_ATTEMPTS):
            with suppress(GenerationAbandonedError):
                self._configure_world(self._reset(seed))
                return
        raise InputError(f"{name}: the generator does not finish on any of the first {_SEED_ATTEMPTS} seeds")

    def _reset(self, seed: int) -> set[str]:
        generator = self._generators[seed % len(self._generators)]
        self._env, self._env_id = generator.reset(seed), generator.env_id
        return _get_requirements(self._env, self._win)

    def _capture_state(self) -> State:
        return native.capture_state(self._env, self._env_id, self._schema, self._win)

    def _configure_world(self, requirements: set[str]) -> None:
        self._requirements = requirements
        self._schema = MISSION if self._win == "mission" else V2 if "v2" in requirements else V1
        state, available_actions = self._capture_state(), ACTION_NAMES[: self._env.action_space.n]
        if self._schema == MISSION:
            self.world = self._infer_mission_world(state, available_actions)
            return
        self.world = infer_world(
            state,
            actions=[name for name in available_actions[:DONE] if name != "drop" or "drop" in requirements],
            milestones=[
                *filter(requirements.__contains__, ("key", "door")),
                "goal" if self._win == "goal" else "target",
            ],
            doorkey_strata=type(self._env)._gen_grid is native.DoorKeyEnv._gen_grid,
        )

    def _infer_mission_world(self, state: State, available_actions: Sequence[str]) -> GridWorld:
        sizes = {generator.size for generator in self._generators}
        width, height = map(max, zip(*sizes, strict=True))
        has_fixed_max_steps = len(self._generators) == 1 and self._generators[0].has_fixed_max_steps
        return infer_world(
            state,
            protocol=format_protocol_name(self._name, state["max_steps"] if has_fixed_max_steps else None),
            width=width,
            height=height,
            tile_size=rendering.get_default_tile_size(width, height),
            mixed_sizes=len(sizes) > 1,
            actions=[name for name in infer_world(state).actions if name in available_actions],
        )

    def generate(self, seed: int) -> State:
        requirements = self._reset(seed)
        if not requirements <= self._requirements:
            extended = copy.copy(self)
            extended._configure_world(requirements | self._requirements)
            raise ProtocolMismatchError(extended)
        return self._capture_state()

    def cross_check(self, seed: int, state: State, solution: Sequence[int] | None, thorough: bool) -> None:
        try:
            if solution is not None:
                native_actions = self.world.spec.native_actions
                native.replay_solution(self._env, [native_actions[action] for action in solution])
            if thorough:
                self._reset(seed)
                actions = sample_actions(self.world, solution or [], random.Random(seed))
                compare_rollout(self.world, state, self._env, actions, frames=False)
        except CheckError as error:
            raise UnsupportedError(f"{self._env_id} has rules that are not modelled: {error}") from error


def make_source(env: EnvLike, arguments: Mapping[str, Any], max_steps: int | None) -> GridSource:
    """Return the source for `env`. Raises UnsupportedError if the engine does not model its rules."""
    if max_steps is not None and "max_steps" in arguments:
        raise InputError(f"max_steps is given twice: {max_steps}, and {arguments['max_steps']} in env_args")
    if isinstance(env, str) and (mix := env.lower()) in MIXES:
        env_args = {key: value for key, value in arguments.items() if key != "levels"}
        levels = _select_levels(mix, arguments.get("levels"))
        return GridSource([LevelGenerator(level, env_args, max_steps) for level in levels], mix)
    generator = LevelGenerator(env, arguments, max_steps)
    return GridSource([generator], generator.env_id)
