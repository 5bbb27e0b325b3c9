"""Generates initial states from a class whose rules the compiled engine lacks."""

import json
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from fairgrid.errors import InputError, UnsupportedError
from fairgrid.user_code import wrap_user_errors
from fairgrid.worlds.base import EnvLike, ProtocolMismatchError, Source, State, SuccessRule
from fairgrid.worlds.grid.envs import find_env, seed_global_rngs
from fairgrid.worlds.grid.rendering import get_default_tile_size
from fairgrid.worlds.hosted import config_inference, samples
from fairgrid.worlds.hosted.explorer import StochasticStepError
from fairgrid.worlds.hosted.host import Host
from fairgrid.worlds.hosted.layers import infer_action_names, validate_grid_size
from fairgrid.worlds.hosted.program import Program, find_minigrid_env
from fairgrid.worlds.hosted.schema import HostedConfig
from fairgrid.worlds.hosted.world import HostedWorld

_RANDOM_ACTIONS = 32


class HostedSource(Source):
    """Generates tasks by resetting the class, and checks that its states restore exactly."""

    upstream = ("minigrid", "gymnasium", "numpy")
    world: HostedWorld

    def __init__(self, world: HostedWorld, no_solver_reason: str) -> None:
        self.world, self._no_solver_reason = world, no_solver_reason
        self.hosting_notice = _describe_cost(world.parsed_config, no_solver_reason)
        self._host = world.make_host()
        if world.solver:
            world.solver.on_failure = self._disable_solver

    def __reduce__(self) -> tuple[Any, ...]:
        return HostedSource, (self.world, self._no_solver_reason)

    def _raise_protocol_mismatch(self, config: HostedConfig, reason: str) -> NoReturn:
        program = self.world.program
        episodes = [(sample.seed, samples.decode_actions(sample)) for sample in config.samples]
        config = config_inference.record_samples(program, config, episodes)
        raise ProtocolMismatchError(_make_source(program, config, reason))

    def _disable_solver(self, cause: Exception) -> NoReturn:
        config = config_inference.disable_solver(self.world.program, self.world.parsed_config, cause)
        self._raise_protocol_mismatch(config, str(cause))

    def generate(self, seed: int) -> State:
        self._host.start(seed)
        state, config = self._host.get_state(), self.world.parsed_config
        if (extended := _extend_config(config, state)) != config:
            self._raise_protocol_mismatch(extended, self._no_solver_reason)
        return state

    def cross_check(self, seed: int, state: State, solution: Sequence[int] | None, thorough: bool) -> None:
        self._host.start(seed)
        if solution and not self._host.play_to_win(solution):
            raise self._make_restore_error("the shortest win does not win")
        if thorough:
            self._compare_with_restored(seed, state, solution or [])

    def _compare_with_restored(self, seed: int, state: State, solution: Sequence[int]) -> None:
        """Compare an uninterrupted rollout with one that is restored before every step."""
        config, rng = self.world.parsed_config, random.Random(seed)
        reference, restored = Host(self.world.program, config, detect_draws=True), self._host
        reference.start(seed)
        start = reference.save_checkpoint()
        actions = [*solution[: rng.randint(0, len(solution))]]
        for action in actions + rng.choices(range(len(config.actions) + 1), k=_RANDOM_ACTIONS):
            if reference.get_state() != state:
                raise self._make_restore_error(f"the states differ after {reference.step_count} steps")
            if reference.outcome:
                break
            restored.restore(state)
            expected = reference.step(action)
            shared = reference.global_rng.drawn_names
            is_unexpected_draw = not config.is_stochastic and (shared or start.checkpoint.has_drawn())
            if is_unexpected_draw or shared - set(config.shared_generators):
                self._disable_solver(StochasticStepError())
            if restored.step(action) != expected:
                raise self._make_restore_error(f"rewards or endings differ at step {reference.step_count}")
            state = restored.get_state()

    def _make_restore_error(self, cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.world.parsed_config.env_id} cannot be restored exactly ({cause}). An episode must "
            "depend only on its seed, and keep mutable state on the env or its objects, not in a class or "
            "a module"
        )


def _describe_cost(config: HostedConfig, no_solver_reason: str) -> str:
    cost = f"{config.env_id} is hosted: playing runs its own class, at that class's speed"
    if not config.from_minigrid:
        cost += ", and needs it to be named (--env, or env= in Python); the rows load without it"
    if config.search == "nothing":
        return f"{cost}. It has no oracle, shortest lengths or credit grading, because {no_solver_reason}."
    cost += ". Shortest wins are searched through its step, which slows the build"
    if config.search == "shortest":
        return f"{cost}. It has too many states for exact values and credit grading."
    return f"{cost}."


def _extend_config(config: HostedConfig, state: State) -> HostedConfig:
    (width, height), (image_width, image_height), image = config.board, config.image_size, state["picture"]
    return replace(
        config,
        board=(max(width, state["width"]), max(height, state["height"])),
        image_size=(max(image_width, image["width"]), max(image_height, image["height"])),
    )


def _make_source(program: Program, config: HostedConfig, no_solver_reason: str) -> HostedSource:
    stored_config = msgspec.json.decode(msgspec.json.encode(config))
    return HostedSource(HostedWorld(stored_config, program), no_solver_reason)


def make_source(
    env: EnvLike, arguments: Mapping[str, Any], max_steps: int | None, success: SuccessRule | None = None
) -> HostedSource:
    """Return the source of `env`, with a config inferred by playing it."""
    try:
        arguments = json.loads(json.dumps(dict(arguments), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"a hosted suite stores its env's arguments as JSON ({error}); "
            "give a function that makes the env with them instead"
        ) from error
    maker = find_env(env)
    program = Program(maker, dict(arguments))
    layers, _ = program.make_layers()
    width, height = validate_grid_size(layers[0])  # before a reset fills such a board
    with wrap_user_errors(maker.name), seed_global_rngs(0):
        actions = infer_action_names(layers)
    minigrid_maker = find_minigrid_env(maker.name)
    briefings = [text for layer in layers if isinstance(text := getattr(layer, "briefing", None), str)]
    config = HostedConfig(
        protocol="",
        env_id=maker.name,
        from_minigrid=minigrid_maker is not None and minigrid_maker.parts == maker.parts,
        arguments=dict(arguments),
        max_steps=max_steps,
        actions=actions,
        success=success or msgspec.UNSET,
        tile_size=get_default_tile_size(width, height),
        board=(0, 0),
        image_size=(0, 0),
        briefing=" ".join(" ".join(briefings).split()),
    )
    host = Host(program, config)
    config_inference.find_first_seeds(host, 1)
    name = re.sub(r"[^a-z0-9]+", "-", maker.name.lower().removeprefix("minigrid-").removesuffix("-v0"))
    protocol = f"hosted-{name.strip('-')}-h{host.max_steps}-v1"
    config = replace(_extend_config(config, host.get_state()), protocol=protocol)
    with wrap_user_errors(maker.name):
        return _make_source(program, *config_inference.infer_config(program, config))
