"""Constructs a user's env from a registered id, a class or a factory function."""

import functools
import inspect
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.utils import seeding

from fairgrid import user_code
from fairgrid.errors import InputError
from fairgrid.user_code import wrap_user_errors
from fairgrid.validation import validate_bool
from fairgrid.worlds.base import EnvLike, GenerationAbandonedError

_RENDER_OPTIONS = {"tile_size", "agent_pov", "screen_size"}
CHECKERS = gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker
_BASE_DRAW_LIMIT, _DRAWS_PER_CELL = 200_000, 100
_CPU_SECONDS = 10  # several times the CPU time of MiniGrid's slowest generator
GLOBALS_LOCK = threading.RLock()  # held while an env uses the process's global RNGs


@contextmanager
def seed_global_rngs(seed: int) -> Iterator[None]:
    """Seed `random` and `numpy.random`, which users' envs often use, and restore both on exit."""
    with GLOBALS_LOCK:
        rng_states = random.getstate(), np.random.get_state(legacy=False)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(rng_states[0])
            np.random.set_state(rng_states[1])


class _GeneratorInterrupt(BaseException):
    """Aborts a level generator. Not an Exception, because a generator may catch those to retry."""


@contextmanager
def _limit_cpu_time() -> Iterator[None]:
    """Interrupt a loop that makes no counted RNG draw. The timer works only in the main thread on Unix."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return

    def raise_interrupt(*_: Any) -> None:
        raise _GeneratorInterrupt(f"{_CPU_SECONDS} s of CPU time")

    previous_handler = signal.signal(signal.SIGVTALRM, raise_interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


@contextmanager
def limit_rng_draws(env: Any) -> Iterator[None]:
    """Abort rejection sampling after a fixed draw count, so that every machine skips the same seeds."""
    max_draws = _BASE_DRAW_LIMIT + _DRAWS_PER_CELL * env.width * env.height
    draw, remaining = env._rand_int, iter(range(max_draws))

    def count_draw(*arguments: Any, **keywords: Any) -> Any:
        if next(remaining, None) is None:
            raise _GeneratorInterrupt(f"{max_draws:,} random draws")
        return draw(*arguments, **keywords)

    env._rand_int = count_draw
    try:
        with _limit_cpu_time():
            yield
    except _GeneratorInterrupt as limit:
        raise GenerationAbandonedError(f"the generator had not finished after {limit}") from None
    finally:
        del env._rand_int


@contextmanager
def _use_fixed_seed() -> Iterator[None]:
    """Make imports and constructors deterministic; they run before `reset` receives a seed."""
    with seed_global_rngs(0):
        make_rng = seeding.np_random  # used by `self.np_random` and by the first sample of a MissionSpace
        seeding.np_random = lambda seed=None: make_rng(seed or 0)
        try:
            yield
        finally:
            seeding.np_random = make_rng


class EnvMaker(NamedTuple):
    """A factory for one user-specified env."""

    name: str  # the `env_id` of its states: the registered id, or else the class's or function's name
    create: Callable[..., Any]
    parts: tuple[Callable[..., Any], ...]  # the classes and functions that `create` calls

    def make(self, arguments: Mapping[str, Any]) -> Any:
        """Construct the env deterministically from keyword `arguments`, with any wrappers of its own."""
        if render_options := arguments.keys() & _RENDER_OPTIONS:
            raise InputError(f"{min(render_options)} would have no effect: the protocol fixes the rendering")
        validate_bool("see_through_walls", arguments.get("see_through_walls", False))
        # JSON has no tuples, and MiniGrid fails on a position that is a list.
        arguments = {key: tuple(value) if _is_position(value) else value for key, value in arguments.items()}
        with wrap_user_errors(self.name), _use_fixed_seed():
            return _strip_checkers(_construct_env(self.create, arguments))


def _construct_env(create: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call `create`. Raises InputError if `arguments` lacks a parameter that has no default."""
    missing = [
        name
        for name, parameter in inspect.signature(create).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and parameter.default is parameter.empty
        and name not in arguments
    ]
    if missing:
        example = ", ".join(f'"{name}": ...' for name in missing)
        raise InputError(
            f"{getattr(create, '__name__', 'the env')} requires {', '.join(missing)}; "
            f"pass --env-args '{{{example}}}', or env_args= in Python"
        )
    return create(**arguments)


def _is_position(value: Any) -> bool:
    return isinstance(value, list) and [type(item) for item in value] == [int, int]


def _strip_checkers(env: Any) -> Any:
    """Remove the checker wrappers of `gymnasium.make`, which do not change the dynamics."""
    while type(env) in CHECKERS:
        env = env.env
    if isinstance(env, gymnasium.Wrapper):
        env.env = _strip_checkers(env.env)
    return env


def _make_registered(spec: EnvSpec, creator: Callable[..., Any], /, **arguments: Any) -> Any:
    env = _construct_env(creator, spec.kwargs | arguments)
    if spec.max_episode_steps is not None:
        env = gymnasium.wrappers.TimeLimit(env, spec.max_episode_steps)
    for wrapper in spec.additional_wrappers:
        wrap: Any = load_env_creator(wrapper.entry_point)
        env = wrap(env, **wrapper.kwargs or {})
    return env


def _find_registered(name: str) -> EnvMaker:
    name = next((env_id for env_id in gymnasium.registry if env_id.lower() == name.lower()), name)
    spec = gymnasium.spec(name)
    creator = spec.entry_point if callable(spec.entry_point) else load_env_creator(str(spec.entry_point))
    return EnvMaker(name, functools.partial(_make_registered, spec, creator), (creator,))


def find_env(env: EnvLike) -> EnvMaker:
    """Resolve an id, "MODULE:ID", "MODULE:NAME", "FILE.py:NAME" or callable. May import user code."""
    if not isinstance(env, str):
        if not callable(env):
            raise InputError(f"env must be an id, a class or a function, got a {type(env).__name__} object")
        return EnvMaker(getattr(env, "__name__", type(env).__name__), env, (env,))
    # Register MiniGrid's ids first, because a user directory on `sys.path` could shadow the package.
    import fairgrid.worlds.grid.native  # noqa: F401

    module_name, _, name = env.strip().rpartition(":")
    if name.endswith(".py"):
        raise InputError(f"{env}: name the class too, as in {env}:MyEnv")
    with wrap_user_errors(env), _use_fixed_seed():
        if module_name and all(part.isidentifier() for part in name.split(".")):
            factory = user_code.load_object(f"{module_name}:{name}").value
            maker = EnvMaker(name, factory, (factory,))
        else:
            if module_name:
                user_code.import_module(module_name)  # which registers the id
            maker = _find_registered(name)
    for module in user_code.get_user_modules():  # workers may be on machines that cannot import them
        cloudpickle.register_pickle_by_value(module)
    return maker
