"""One instance of a hosted env class, which can be reset, stepped, saved and restored."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from minigrid.core.grid import Grid

from fairgrid.errors import FairgridError, InputError, UnsupportedError
from fairgrid.user_code import make_user_error, wrap_user_errors
from fairgrid.worlds.base import SUCCESS, TRUNCATED, State
from fairgrid.worlds.grid.cells import CODES, EMPTY
from fairgrid.worlds.grid.envs import limit_rng_draws, seed_global_rngs
from fairgrid.worlds.hosted import rng
from fairgrid.worlds.hosted.attributes import AttributeStore
from fairgrid.worlds.hosted.checkpoint import Checkpoint
from fairgrid.worlds.hosted.layers import check_owners, find_owners, validate_grid_size
from fairgrid.worlds.hosted.lazy_draws import defer_draws
from fairgrid.worlds.hosted.program import Program
from fairgrid.worlds.hosted.renderer import HostedRenderer
from fairgrid.worlds.hosted.schema import ENDINGS, SCHEMA, SHARED_GENERATORS, HostedConfig
from fairgrid.worlds.hosted.success import Termination, decide_success

_ENDING_NAMES = {bits: name for name, bits in ENDINGS.items()}
_SUCCESS_KEYS = ("success", "is_success")


class _StepRecorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records the result of the inner env's step, before outer wrappers add bonuses and costs."""

    last_result: Any = None

    def step(self, action: Any) -> Any:
        self.last_result = result = self.env.step(action)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["env"], name)  # outer wrappers read the inner env's attributes directly


class HostCheckpoint(NamedTuple):
    """An in-memory checkpoint of a `Host`."""

    checkpoint: Checkpoint
    step_count: int
    ending: int
    view: np.ndarray


def compute_invalid_reward(results: Sequence[tuple[float, int]]) -> float:
    """Compute the reward of an invalid reply.

    Args:
        results: The reward and the ending of each action.

    Returns:
        The lowest reward of a non-terminal action, or of a losing one if all are terminal; at most 0.
    """
    rewards = [reward for reward, ending in results if not ending]
    return min([0.0, *(rewards or (reward for reward, ending in results if not ending & SUCCESS))])


class Host:
    """A running instance of `program`."""

    def __init__(self, program: Program, config: HostedConfig, detect_draws: bool = False) -> None:
        """Construct the env. With `detect_draws`, `global_rng` records which generators its steps use."""
        self.config = config
        self.layers, time_limit = program.make_layers()
        self.env, self.outermost = self.layers[0], self.layers[-1]
        self._time_limit = time_limit or math.inf
        self._recorder = None
        self._owners = find_owners(self.layers)
        depth = self.layers.index(self._owners[-1]) if self._owners else 0
        if len(self.layers) > depth + 1:
            self._recorder = self.layers[depth + 1].env = _StepRecorder(self.layers[depth])
        is_method = callable(getattr(type(self.env), "_reward", None)) and "_reward" not in vars(self.env)
        self._records_mission_reward = is_method and not (config.from_minigrid and not config.success)
        self._mission_reward: Any = None
        self.termination: Termination | None = None  # of the last episode that terminated
        self.attributes = AttributeStore(self.layers, program.allowlist)
        self.renderer = HostedRenderer(self.layers, self.preserve_state)
        shared = SHARED_GENERATORS if detect_draws else config.shared_generators
        self.global_rng = rng.SeededGlobalRng(shared, detect_draws)
        self._uses_global_rng, self._prints = bool(shared), program.prints
        self._render_rng = rng.SeededGlobalRng(config.shared_generators)
        self._render_checkpoint: Checkpoint | None = None
        self._initial_snapshot, self._is_used = self.attributes.save().text, False
        self._invalid_action = len(config.actions)
        self.step_count = self.ending = self._rng_seed = 0
        self.view = np.zeros(0)

    def start(self, seed: int) -> None:
        """Start the episode that a newly constructed env gives for `seed`."""
        env = self.env
        if self._is_used:
            self.attributes.load(self._initial_snapshot)
        self._is_used = True
        for index, generator in enumerate(self.attributes.save().parts.generators):
            rng.reseed(generator, 1000 * seed + index + 1)
        env.np_random = seeding.np_random(seed)[0]  # for a `reset` that does not pass its seed on
        for owner in self._owners:
            owner.np_random = seeding.np_random(seed)[0]
        context = f"{self.config.env_id}, seed {seed}"
        with limit_rng_draws(env), wrap_user_errors(context), seed_global_rngs(seed):
            self.view = self._extract_view(self.outermost.reset(seed=seed)[0])
        check_owners(self.layers)
        if self.config.max_steps is not None:
            env.max_steps = self.config.max_steps
        self.step_count = self.ending = 0
        self._rng_seed = seed + 1 if self.config.is_stochastic else 0
        if not self.config.is_stochastic:  # so that seeds with the same start are one task
            for generator in self.attributes.save().parts.generators:
                rng.reseed(generator, 0)

    @property
    def max_steps(self) -> int:
        return int(min(self.env.max_steps, self._time_limit))

    @property
    def outcome(self) -> int:
        return self.ending | (TRUNCATED if self.step_count >= self.max_steps else 0)

    def step(self, action: int) -> tuple[float, int]:
        """Return the reward and the outcome. An invalid reply only advances the step count."""
        if action == self._invalid_action:
            config = self.config
            reward = config.idle_reward
            if not config.has_constant_invalid_reward:
                reward = compute_invalid_reward(self.preview_actions())
            self.step_count += 1
            self.env.step_count += 1
            return reward, self.outcome
        self.step_count += 1
        try:
            self.global_rng.seed = self._rng_seed << 20 | self.step_count
            if self._prints:  # standard output may be a command's JSON
                with self.global_rng, redirect_stdout(sys.stderr):
                    result = self.call_step(action)
            elif self._uses_global_rng:
                with self.global_rng:
                    result = self.call_step(action)
            else:
                result = self.call_step(action)
            observation, reward, terminated, truncated, _ = result
            self.view, reward = self._extract_view(observation), float(reward)
            is_timed_out = self.step_count >= self.env.max_steps or self.step_count >= self._time_limit
            if terminated or (truncated and not is_timed_out):
                self.ending = self.compute_ending(result)
        except FairgridError:
            raise
        except Exception as error:
            context = f"{self.config.env_id}, action {self.config.actions[action]}"
            raise make_user_error(context, error) from error
        if not math.isfinite(reward):
            raise InputError(f"{self.config.env_id} paid {reward} for {self.config.actions[action]}")
        return reward, self.ending | TRUNCATED if is_timed_out else self.ending

    def call_step(self, action: int) -> Any:
        """Return the result of the outermost layer's `step`, and record what `_reward()` returned in it."""
        attributes, self._mission_reward = vars(self.env), None
        if self._records_mission_reward:
            attributes["_reward"] = self._record_mission_reward
        try:
            if not self.config.lazy_draws:
                return self.outermost.step(action)
            with defer_draws(self.layers):
                return self.outermost.step(action)
        finally:
            if self._records_mission_reward:
                del attributes["_reward"]

    def _record_mission_reward(self, *arguments: Any, **options: Any) -> Any:
        self._mission_reward = type(self.env)._reward(self.env, *arguments, **options)
        return self._mission_reward

    def get_unwrapped_reward(self, reward: float) -> float:
        """Return the last step's reward before wrappers, given the wrapped `reward`."""
        result = self._recorder and self._recorder.last_result
        return float(result[1]) if result else reward

    def preview_actions(self) -> list[tuple[float, int]]:
        """Return the reward and the ending of each action, and leave the episode unchanged."""
        saved, results = self.save_checkpoint(), []
        for action in range(self._invalid_action):
            try:
                results.append((self.step(action)[0], self.ending))
            finally:
                self.restore_checkpoint(saved)
        return results

    def play_to_win(self, actions: Sequence[int]) -> bool:
        """Play `actions`, and return whether the episode succeeds exactly on the last one."""
        with wrap_user_errors(self.config.env_id):
            for action in actions:
                if self.outcome:
                    return False
                self.step(action)
        return bool(self.ending & SUCCESS)

    def compute_ending(self, result: Any) -> int:
        """Return the ending bits of a step's `result`. Raises InputError if a win cannot be inferred."""
        _, reward, terminated, truncated, info = result
        if not terminated:
            return TRUNCATED if truncated else 0
        if self._recorder and self._recorder.last_result and self._recorder.last_result[2]:
            reward, self._recorder.last_result = self._recorder.last_result[1], None
        reported = next((info[key] for key in _SUCCESS_KEYS if key in (info or ())), None)
        grid = self.env.grid
        self.termination = Termination(
            reward=float(reward),
            mission_reward=None if self._mission_reward is None else float(self._mission_reward),
            cell_type=getattr(grid.get(*self.env.agent_pos), "type", None),
            front_cell_type=getattr(get_front_object(self.env), "type", None),
            has_goal=any(cell is not None and cell.type == "goal" for cell in grid.grid),
            reported_success=None if reported is None else bool(reported),
        )
        return ENDINGS["won" if decide_success(self.config, self.termination) else "lost"]

    def _extract_view(self, observation: Any) -> np.ndarray:
        view = observation.get("image") if isinstance(observation, dict) else observation
        return view if isinstance(view, np.ndarray) else np.asarray(self.env.gen_obs()["image"])

    def recompute_view(self) -> None:
        """Recompute `view` after the attributes were changed without a step."""
        with self.preserve_state():
            observation = self.env.gen_obs()
            for wrapper in self.layers[1:]:
                if isinstance(wrapper, gymnasium.ObservationWrapper):
                    observation = wrapper.observation(observation)
            view = self._extract_view(observation).copy()
        self.view = view

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Undo on exit any side effects of the class's observation or rendering code."""
        if checkpoint := self._render_checkpoint:  # it stays valid if only the agent has moved
            checkpoint.accept_changes(("agent_pos", "agent_dir", "step_count"))
        if not checkpoint or checkpoint.has_changed() or checkpoint.has_drawn():
            checkpoint = self._render_checkpoint = self.attributes.make_checkpoint()
        try:
            with wrap_user_errors(f"drawing {self.config.env_id}"), self._render_rng:
                yield
        finally:
            if checkpoint.has_changed() or checkpoint.has_drawn():
                checkpoint.restore()

    def save_checkpoint(self) -> HostCheckpoint:
        checkpoint = self.attributes.make_checkpoint()
        return HostCheckpoint(checkpoint, self.step_count, self.ending, self.view.copy())

    def restore_checkpoint(self, saved: HostCheckpoint) -> None:
        checkpoint, self.step_count, self.ending, self.view = saved
        checkpoint.restore()

    def encode_hidden_state(self) -> str:
        # The env's own count is stored as an offset, so that a state's `step_count` can be edited.
        step_offset = self.env.step_count - self.step_count
        return self.attributes.save((step_offset, self._rng_seed, self.view.copy())).text

    def get_visible_state(self) -> State:
        env, grid = self.env, self.env.grid
        width, height = validate_grid_size(grid)
        cells = (
            grid.grid if type(grid) is Grid else [grid.get(x, y) for y in range(height) for x in range(width)]
        )
        held = [*_list_objects(env.carrying), *_list_objects(getattr(env, "inventory", None))]
        objects = [*cells, *{id(obj): obj for obj in held}.values()]
        triples = [[EMPTY, 0, 0] if obj is None else [*map(int, obj.encode())] for obj in objects]
        names = {
            tuple(triple): f"{obj.color} {obj.type}"
            for obj, triple in zip(objects, triples, strict=True)
            if obj is not None and tuple(triple) not in CODES
        }
        held_triples = triples[len(cells) :]
        return {
            "schema": SCHEMA,
            "env_id": self.config.env_id,
            "mission": str(env.mission),
            "width": width,
            "height": height,
            "max_steps": self.max_steps,
            "grid": [triples[x : len(cells) : width] for x in range(width)],
            "agent_pos": [int(env.agent_pos[0]), int(env.agent_pos[1])],
            "agent_dir": int(env.agent_dir),
            "carrying": held_triples[0] if held_triples else None,
            "inventory": held_triples[1:],
            "names": [{"object": list(triple), "name": name} for triple, name in sorted(names.items())],
        }

    def get_state(self) -> State:
        try:
            return self.get_visible_state() | {
                "step_count": self.step_count,
                "ending": _ENDING_NAMES[self.ending],
                "picture": self.renderer.render_stored_image(self.config.tile_size),
                "hidden": self.encode_hidden_state(),
            }
        except FairgridError:
            raise
        except Exception as error:
            raise make_user_error(self.config.env_id, error) from error

    def load(self, hidden: str, step_count: int, ending: int) -> None:
        """Restore a trusted snapshot, without the validation of `restore`."""
        step_offset, self._rng_seed, self.view = self.attributes.load(hidden)
        vars(self.env)["step_count"] = step_count + step_offset
        self.step_count, self.ending, self._is_used = step_count, ending, True

    def restore(self, state: State) -> None:
        """Restore `state`. If it is invalid, raise InputError and leave the host in an undefined state."""
        try:
            self.load(state["hidden"], state["step_count"], ENDINGS[state["ending"]])
            if not isinstance(self.view, np.ndarray) or not isinstance(self._rng_seed, int):
                raise TypeError("it has no view")
            visible = self.get_visible_state()
        except Exception as error:
            raise InputError(f"hidden: not a state of {self.config.env_id}: {error!r}") from error
        if key := next((key for key, value in visible.items() if state[key] != value), None):
            raise UnsupportedError(
                f"the state's {key} is not what its hidden attributes give; a hosted state cannot be edited"
            )


def get_front_object(env: Any) -> Any:
    """Return the object that the agent faces, or None if that cell is empty or outside the grid."""
    x, y = env.front_pos
    return env.grid.get(x, y) if 0 <= x < env.grid.width and 0 <= y < env.grid.height else None


def _list_objects(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        holder = list(holder.values())
    objects = holder if isinstance(holder, list | tuple) else [holder]
    return [obj for obj in objects if hasattr(obj, "encode") and hasattr(obj, "type")]
