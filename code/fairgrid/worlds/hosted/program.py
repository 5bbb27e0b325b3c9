"""The code that implements a hosted world: a class that the user names, or one of MiniGrid's."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from minigrid import envs
from minigrid.core import constants
from minigrid.minigrid_env import MiniGridEnv

from fairgrid.errors import InputError
from fairgrid.worlds.grid.envs import EnvMaker, find_env
from fairgrid.worlds.grid.schema import MAX_SIDE, MAX_STEPS
from fairgrid.worlds.hosted.code_hash import hash_world_code
from fairgrid.worlds.hosted.inspection import ENTRY_METHODS, UserCode
from fairgrid.worlds.hosted.layers import unwrap_env
from fairgrid.worlds.hosted.symbol_allowlist import SymbolAllowlist

_CONSTANT_TABLES = ("COLORS", "COLOR_TO_IDX", "IDX_TO_COLOR", "OBJECT_TO_IDX", "IDX_TO_OBJECT")


class Program:
    """An env constructor with its arguments, and the results of analyzing its code."""

    def __init__(
        self,
        maker: EnvMaker,
        arguments: dict[str, Any],
        tables: Mapping[str, Any] = {},
        sha256: str | None = None,
    ) -> None:
        for name, entries in tables.items():
            getattr(constants, name).update(entries)
        self.maker, self._arguments = maker, arguments
        layers, _ = self.make_layers()
        self.code = UserCode([*map(type, layers), *maker.parts])
        # Hashed now, because the files may be edited while this class is still loaded.
        self.sha256 = sha256 or hash_world_code([*map(type, layers), *maker.parts])
        self.allowlist = SymbolAllowlist(self.code)
        self.prints = not self.code.get_names(ENTRY_METHODS).isdisjoint(["print", "pprint", "stdout"])

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker receives the class without running its module, which may register object types and colors.
        tables = {name: getattr(constants, name) for name in _CONSTANT_TABLES}
        return Program, (self.maker, self._arguments, tables, self.sha256)

    def make_layers(self) -> tuple[list[Any], int | None]:
        """Construct the env, and return its layers and time limit as `unwrap_env` does."""
        layers, time_limit = unwrap_env(self.maker.make(self._arguments))
        vars(layers[0])["render_mode"] = None  # "human" would open a window at each step
        return layers, time_limit


def find_minigrid_env(name: str) -> EnvMaker | None:
    """Return MiniGrid's own id or class `name`, or None. A suite's files can reach no other code."""
    if spec := gymnasium.registry.get(name):
        module, _, attribute = str(spec.entry_point).partition(":")
        is_minigrid_env = module.startswith("minigrid.envs") and attribute.isidentifier() and ":" not in name
        return find_env(name) if is_minigrid_env and not spec.additional_wrappers else None
    cls = vars(envs).get(name)
    return find_env(cls) if isinstance(cls, type) and issubclass(cls, MiniGridEnv) else None


def validate_argument_limits(arguments: Mapping[str, Any]) -> None:
    """Raise InputError if a suite's `arguments` could make a MiniGrid class exhaust the memory."""
    for name, value in arguments.items():
        maximum = MAX_STEPS if name == "max_steps" else MAX_SIDE
        if isinstance(value, int | float) and value > maximum:
            raise InputError(f"the suite's env argument {name}={value} is past the limit of {maximum:,}")
