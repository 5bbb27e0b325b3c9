"""The `World` of a hosted MiniGrid env. Only stepping needs the env's class."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from fairgrid.errors import CheckError, InputError, UnsupportedError, reject_unknown_options
from fairgrid.files import convert_to_type
from fairgrid.worlds.base import (
    TRUNCATED,
    EnvLike,
    Keyboard,
    Scorer,
    SimilarityLevel,
    Simulator,
    State,
    VerificationLevel,
    Verifier,
    World,
    WorldSpec,
    encode_png,
)
from fairgrid.worlds.columns import Columns
from fairgrid.worlds.grid import features
from fairgrid.worlds.grid.cells import DIRECTIONS
from fairgrid.worlds.grid.envs import EnvMaker, find_env
from fairgrid.worlds.grid.world import KEYBOARD
from fairgrid.worlds.hosted import samples, stored_images
from fairgrid.worlds.hosted.host import Host
from fairgrid.worlds.hosted.narrator import HostedNarrator, get_held_names
from fairgrid.worlds.hosted.program import Program, find_minigrid_env, validate_argument_limits
from fairgrid.worlds.hosted.samples import RewardFloor, measure_reward_floor
from fairgrid.worlds.hosted.schema import ENDINGS, HostedConfig, HostedFeatures, HostedMetadata, HostedState
from fairgrid.worlds.hosted.simulator import HostedSimulator
from fairgrid.worlds.hosted.solver import HostedSolver
from fairgrid.worlds.solver import require_solver
from fairgrid.worlds.tiles import validate_tile_size


def _get_features(state: State) -> dict[str, Any]:
    return {
        "mission": state["mission"],
        "agent_position": list(state["agent_pos"]),
        "agent_direction": DIRECTIONS[state["agent_dir"]],
        "holding": ", ".join(get_held_names(state)) or None,
    }


class HostedWorld(World):
    """A world that runs the env's own class."""

    kind = "hosted"
    observations = ("rgb", "view", "grid", "text", "egocentric")
    columns = Columns(HostedState, HostedMetadata, lambda state: {}, HostedFeatures, _get_features)
    solver: HostedSolver | None

    def __init__(self, config: Mapping[str, Any], program: Program | None = None) -> None:
        """Create the world. `program` is None until the user names the class."""
        super().__init__(config)
        self.parsed_config = parsed = convert_to_type(self.config, HostedConfig, "not a hosted world")
        self.protocol, self.actions = parsed.protocol, tuple(parsed.actions)
        self._user_program, self._lock = program, threading.RLock()
        keyboard = KEYBOARD
        if not set(self.actions) <= set(keyboard.keys.values()):
            keyboard = Keyboard(dict(zip("1234567890", self.actions, strict=False)))
        reason = "its steps draw at random" if parsed.is_stochastic else "its states cannot be searched"
        self.spec = WorldSpec(
            cheapest_observation="view",
            keyboard=keyboard,
            milestones=("mission",),
            native_actions=tuple(range(len(self.actions))),
            is_runnable=program is not None or self._find_minigrid_env() is not None,
            # User classes inherit a `reward_range` that they do not respect.
            limits={"reward": (-1.0, 1.0)} if parsed.from_minigrid else {},
            no_solver_reason=reason,
        )
        self.scorer, self.verifier = HostedScorer(self), HostedVerifier(self)
        self.narrator = HostedNarrator(self.actions, parsed.briefing)
        self.egocentric = _HostedCamera(self)
        self.solver = None if parsed.search == "nothing" else HostedSolver(parsed, self.make_host)

    def __reduce__(self) -> tuple[Any, ...]:
        return HostedWorld, (self.config, self._user_program)

    def __deepcopy__(self, memo: Any) -> HostedWorld:
        return self

    def _find_minigrid_env(self) -> EnvMaker | None:
        return find_minigrid_env(self.parsed_config.env_id) if self.parsed_config.from_minigrid else None

    def _check_program(self, program: Program) -> Program:
        samples.check_samples(Host(program, self.parsed_config), program.maker.name)
        return program

    @property
    def code_sha256(self) -> str | None:
        program, maker = self._user_program, self._find_minigrid_env()
        return None if program is None or (maker and maker.parts == program.maker.parts) else program.sha256

    @cached_property
    def program(self) -> Program:
        if self._user_program is not None:
            return self._user_program
        if (maker := self._find_minigrid_env()) is None:
            raise InputError(
                f"this suite is played by its own class, {self.parsed_config.env_id}, which is never "
                "loaded automatically. Name it with --env FILE.py:Class, or in Python with env="
            )
        validate_argument_limits(self.parsed_config.arguments)
        return self._check_program(Program(maker, self.parsed_config.arguments))

    def make_host(self) -> Host:
        return Host(self.program, self.parsed_config)

    @cached_property
    def _shared_host(self) -> Host:
        return self.make_host()

    @contextmanager
    def borrow_host(self, state: State | None = None) -> Iterator[Host]:
        """Lock and yield the shared instance of the class, restored to `state` if that is given."""
        with self._lock:
            if state is not None:
                self._shared_host.restore(state)
            yield self._shared_host

    def validate_state(self, state: State) -> None:
        parsed = convert_to_type(state, HostedState, "not a state of a hosted world")
        if parsed.env_id != self.parsed_config.env_id:
            raise InputError(f"env_id must be {self.parsed_config.env_id!r}, got {parsed.env_id!r}")
        if [len(column) for column in parsed.grid] != [parsed.height] * parsed.width:
            raise InputError(f"grid must be {parsed.width} columns of {parsed.height} cells")
        if not (0 <= parsed.agent_pos[0] < parsed.width and 0 <= parsed.agent_pos[1] < parsed.height):
            raise InputError(f"agent_pos {parsed.agent_pos} is off the {parsed.width}x{parsed.height} board")
        if parsed.step_count > parsed.max_steps:
            raise InputError(f"step_count {parsed.step_count} is past max_steps {parsed.max_steps}")
        stored_images.validate_image(state["picture"])

    def encode_state(self, state: State) -> bytes:
        return msgspec.json.encode(state, order="sorted")  # differs from `json` only on floats

    def get_similarity_key(self, state: State, level: SimilarityLevel) -> bytes:
        # Hidden attributes and the mission never distinguish two tasks.
        if level in ("group", "scene"):
            return self.encode_state({key: state[key] for key in ("grid", "agent_pos")})
        if level == "layout":  # custom object ids may be too large for the engine's decoder
            object_ids = bytes(cell[0] for column in state["grid"] for cell in column)
            return features.encode_layout(state["width"], object_ids)
        return features.get_similarity_key({"grid": state["grid"]}, level)

    def get_outcome(self, state: State) -> int:
        return ENDINGS[state["ending"]] | (TRUNCATED if state["step_count"] >= state["max_steps"] else 0)

    def draw(self, state: State) -> np.ndarray:
        return stored_images.decode_image(state["picture"])

    def encode_png(self, state: State) -> bytes:
        return stored_images.encode_png(state["picture"])

    def make_simulator(
        self, tasks: Sequence[State], slot_count: int, observation: str, copy: bool = True, **options: Any
    ) -> Simulator:
        tile_size = validate_tile_size(options.pop("tile_size")) if "tile_size" in options else None
        reject_unknown_options(options, ["tile_size"])
        return HostedSimulator(self, tasks, slot_count, observation, tile_size)

    def plan(self, state: State) -> int:
        require_solver(self)
        return super().plan(state)

    def restore_native(self, state: State) -> Any:
        host = self.make_host()
        host.restore(state)
        vars(host.env).update(render_mode="rgb_array", highlight=False, tile_size=host.config.tile_size)
        return host.outermost


class _HostedCamera:
    def __init__(self, world: HostedWorld) -> None:
        self._world = world

    def observe(self, state: State) -> np.ndarray:
        with self._world.borrow_host(state) as host, host.preserve_state():
            return np.array(host.env.gen_obs()["image"])

    def draw(self, state: State) -> np.ndarray:
        with self._world.borrow_host(state) as host:
            return host.renderer.render_egocentric()

    def encode_png(self, state: State) -> bytes:
        return encode_png(self.draw(state))


class HostedScorer(Scorer):
    """Bounds the return with measured rewards, because the class declares none."""

    world: HostedWorld

    @cached_property
    def _reward_floor(self) -> RewardFloor:
        return measure_reward_floor(self.world.make_host())

    def get_lowest_return(self, state: State) -> float:
        floor, remaining_steps = self._reward_floor, state["max_steps"] - state["step_count"]
        with self.world.borrow_host(state) as host:
            for reward, ending in host.preview_actions():
                floor = floor.include(reward, ending)
        return floor.compute_return(remaining_steps)

    def get_milestones(self, state: State) -> tuple[str, ...]:
        return self.world.spec.milestones if state["ending"] == "won" else ()

    def make_legacy_world(self) -> HostedWorld:
        if self.world.parsed_config.has_constant_invalid_reward:
            return self.world
        return HostedWorld(self.world.config | {"legacy_rewards": True}, self.world._user_program)


class HostedVerifier(Verifier):
    """Checks tasks against the hosted class."""

    world: HostedWorld

    def __init__(self, world: HostedWorld) -> None:
        super().__init__(world)
        description = (
            "the class restores each state, and renders its image"
            if world.spec.is_runnable
            else "the images are those in the rows; name the class with --env to regenerate each task"
        )
        self.check_descriptions = dict.fromkeys(("fresh", "native"), description)

    def check_origin(self, state: State, seed: int) -> None:
        if (program := self.world._user_program) is None:
            return
        with self.world.borrow_host() as host:
            host.start(seed)
            actual = host.get_state()
        if key := next((key for key in actual if actual[key] != state[key]), None):
            difference = "other hidden attributes" if key == "hidden" else f"another {key}"
            raise samples.make_reproduction_error(program.maker.name, f"seed {seed} gives {difference}")

    def certify(self, state: State, solution: Sequence[int] | None, level: VerificationLevel) -> str:
        if self.world.spec.is_runnable or solution is not None:
            with self.world.borrow_host(state) as host:
                if host.get_state() != state:
                    raise CheckError(f"{host.config.env_id} holds another state after restoring this one")
                if solution is not None and not host.play_to_win(solution):
                    raise CheckError(f"the solution's {len(solution)} actions do not win in the class")
        return super().certify(state, solution, level)


def load_world(config: Mapping[str, Any], env: EnvLike | None = None) -> HostedWorld:
    """Return the world of `config`, allowed to run the class that `env` names."""
    world = HostedWorld(config)
    if env is None:
        return world
    return HostedWorld(config, world._check_program(Program(find_env(env), world.parsed_config.arguments)))


def infer_world(state: State) -> HostedWorld:
    """Return a world that can validate and render `state`. Stepping needs the suite's env arguments."""
    parsed = convert_to_type(state, HostedState, "not a state of a hosted world")
    image = parsed.picture
    config = {"protocol": "hosted", "env_id": parsed.env_id, "from_minigrid": False, "arguments": {}}
    config |= {"max_steps": None, "actions": ["unknown"], "tile_size": image.tile_size}
    config |= {"board": [parsed.width, parsed.height], "picture": [image.width, image.height]}
    return _StandaloneWorld(config)


class _StandaloneWorld(HostedWorld):
    def make_host(self) -> Host:
        raise UnsupportedError(
            "a hosted state is restored through its suite: "
            "load_suite(suite, env=...).world.restore_native(state)"
        )
