"""Finds the world for a suite's manifest, a state or an env name."""

import functools
import importlib
import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fairgrid.errors import InputError
from fairgrid.worlds.base import EnvLike, PairedSource, Source, State, SuccessRule, World

if TYPE_CHECKING:
    from fairgrid.worlds.functional import FunctionalWorld

# The built-in kinds. A state's schema and a built-in env's name start with the kind. Each package has
#   world.py:  load_world(config) -> World  and  infer_world(state) -> World
#   source.py: make_source(env, arguments, max_steps) -> Source
_PACKAGES = {
    "minigrid": "fairgrid.worlds.grid",
    "robocourier": "fairgrid.worlds.courier",
    "memory-maze": "fairgrid.worlds.maze",
    "hosted": "fairgrid.worlds.hosted",
}
# Built-in generators whose name does not start with their kind -> the module with their `make_source`.
_GENERATORS = {"doorkey-8x8-varied": "fairgrid.worlds.grid.varied"}
_GYMNASIUM_ID = re.compile(r"(minigrid|babyai).*-v\d+", re.IGNORECASE)
_registered_classes: dict[str, type["FunctionalWorld"]] = {}


def register_world[W: FunctionalWorld](world_class: type[W]) -> type[W]:
    """Register a world in this process, so that `build_suite` accepts its `kind` and its suites load.

    An installed package can instead declare the class under its kind in the entry point group
    `fairgrid.worlds`, which every process sees.

    Args:
        world_class: A subclass of `FunctionalWorld`. It replaces an earlier class of the same kind.

    Returns:
        `world_class`, so that this function can be a decorator.

    Raises:
        InputError: The kind is malformed, or starts with the name of a built-in world.
    """
    kind = world_class.kind
    if not re.fullmatch(r"[a-z0-9-]+", kind) or _find_builtin_kind(kind) or _find_source_module(kind):
        raise InputError(
            f"kind must match [a-z0-9-]+ and not start with the name of a built-in world, got {kind!r}"
        )
    _registered_classes[kind] = world_class
    return world_class


@functools.cache
def _get_entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import, and built-in worlds do not need it

    return {entry_point.name: entry_point for entry_point in entry_points(group="fairgrid.worlds")}


def _find_registered_class(kind: object) -> type["FunctionalWorld"] | None:
    if not isinstance(kind, str) or _find_builtin_kind(kind):
        return None
    if kind not in _registered_classes and kind in _get_entry_points():
        register_world(_get_entry_points()[kind].load())
    return _registered_classes.get(kind)


def _import_module(kind: str, name: str) -> ModuleType:
    return importlib.import_module(f"{_PACKAGES[kind]}.{name}")


def _find_builtin_kind(name: object) -> str | None:
    return next((kind for kind in _PACKAGES if isinstance(name, str) and name.lower().startswith(kind)), None)


def _find_source_module(env: object) -> str | None:
    """Return the name of the module with the `make_source` of `env`, if that is a built-in env's name."""
    if not isinstance(env, str) or ":" in env:
        return None
    if env.lower() in _GENERATORS:
        return _GENERATORS[env.lower()]
    kind = "minigrid" if env.lower().partition("-")[0] == "babyai" else _find_builtin_kind(env)
    return None if kind in (None, "hosted") else f"{_PACKAGES[kind]}.source"


def load_world(
    kind: str, config: Mapping[str, Any], env: EnvLike | None = None, engine: str | None = None
) -> World:
    """Return a manifest's world. Only a hosted world uses `env`, and only Memory Maze takes `engine`."""
    load = _import_module(kind, "world").load_world if kind in _PACKAGES else _find_registered_class(kind)
    if load is None:
        kinds = ", ".join(_PACKAGES | _get_entry_points() | _registered_classes)
        raise InputError(f"unknown world {kind!r}; expected one of {kinds}, or a call of register_world")
    if engine is not None and kind != "memory-maze":
        raise InputError(f"a {kind} world has only one engine; only Memory Maze takes engine={engine!r}")
    arguments = [engine] if engine is not None else [env] if kind == "hosted" else []
    return load(config, *arguments)


def infer_world(state: State) -> World:
    """Return a world that can validate, render and restore `state` without its suite."""
    schema = state.get("schema") if isinstance(state, dict) else None
    if kind := _find_builtin_kind(schema):
        return _import_module(kind, "world").infer_world(state)
    if world_class := _find_registered_class(str(schema).rpartition("-state-")[0]):
        return world_class()
    raise InputError(f"not a state: its schema is {schema!r}, which belongs to no known world")


def is_built_in(env: str) -> bool:
    """Return whether generating `env` runs only fairgrid's and upstream code, never a file that it names."""
    return _find_source_module(env) is not None


def make_source(env: EnvLike, arguments: Mapping[str, Any], max_steps: int | None) -> Source:
    """Return the source of a built-in or registered world. Raise UnsupportedError if `env` needs hosting."""
    module_name = _find_source_module(env)
    if module_name is None and (world_class := _find_registered_class(env)):
        return world_class().make_source(arguments, max_steps)
    module = importlib.import_module(module_name) if module_name else _import_module("minigrid", "source")
    return module.make_source(env, arguments, max_steps)


def make_shift_source(
    base_world: World,
    base_states: Mapping[str, Sequence[State]],
    arguments: Mapping[str, Any],
    max_steps: int | None,
) -> PairedSource:
    """Return the source that shifts `base_states`, the DoorKey start states of each split."""
    return _import_module("minigrid", "shift_source").ShiftSource(
        base_world, base_states, arguments, max_steps
    )


def make_hosted_source(
    env: EnvLike, arguments: Mapping[str, Any], max_steps: int | None, success: SuccessRule | None = None
) -> Source | None:
    """Return the source that runs the class of `env`, or None if `env` is not a MiniGrid env."""
    is_generator = isinstance(env, str) and is_built_in(env) and not _GYMNASIUM_ID.fullmatch(env)
    if is_generator or _find_registered_class(env):
        return None
    return _import_module("hosted", "source").make_source(env, arguments, max_steps, success)


def restore_native(state: State) -> Any:
    """Create the upstream project's env (Farama's, for MiniGrid) in a given state.

    Args:
        state: A task's `initial_state`, or a result of `env.get_state()`.

    Returns:
        The env, ready to step.

    Raises:
        InputError: `state` is invalid.
        UnsupportedError: The world has no upstream env, or is hosted and so needs its suite.
    """
    world = infer_world(state)
    world.validate_state(state)
    return world.restore_native(state)
