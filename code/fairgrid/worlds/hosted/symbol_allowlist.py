"""The classes and functions that a snapshot may reference.

A name is only looked up, never imported. The entries come from MiniGrid and from the class that the user
named, so a suite's files cannot load any other code.
"""

from types import CodeType, FunctionType
from typing import Any

from minigrid.core import actions, grid, roomgrid, world_object
from minigrid.envs import lockedroom, multiroom
from minigrid.envs.babyai.core import verifier
from minigrid.minigrid_env import MiniGridEnv

from fairgrid.worlds.hosted.inspection import UserCode, iter_code_objects

_MINIGRID_MODULES = (actions, grid, roomgrid, world_object, lockedroom, multiroom, verifier)


class SymbolAllowlist:
    """A bidirectional mapping between allowed symbols and their names in snapshots."""

    def __init__(self, code: UserCode) -> None:
        self.code = code
        self._names: dict[int, str] = {}
        self._symbols: dict[str, Any] = {}
        self._globals: dict[str, dict[str, Any]] = {}
        for module in _MINIGRID_MODULES:
            for obj in vars(module).values():
                is_component = isinstance(obj, type) and not issubclass(obj, MiniGridEnv)
                if is_component and obj.__module__ == module.__name__:
                    self.register_symbol(obj)
        for obj in (int, float, list, set, dict, *code.classes):
            self.register_symbol(obj)
        for function in code.functions:
            for code_object in iter_code_objects(function.__code__):
                self.register_code(code_object, function.__globals__)
            if "<locals>" not in function.__qualname__:
                self.register_symbol(function)

    def _add_symbol(self, obj: Any, name: str) -> str:
        while name in self._symbols:
            name += "'"
        self._names[id(obj)], self._symbols[name] = name, obj
        return name

    def register_symbol(self, obj: Any) -> str:
        """Allow a class or function that the env holds. Return its name, without the user's module."""
        if name := self._names.get(id(obj)):
            return name
        name = getattr(obj, "__qualname__", None) or obj.__name__
        if "<locals>" in name and isinstance(obj, type):  # defined anew at each reset
            self._names.pop(id(self._symbols.pop(name, None)), None)
        module = str(getattr(obj, "__module__", ""))
        package = "" if self.code.is_user_defined(obj) else module.partition(".")[0]
        return self._add_symbol(obj, f"{package}:{name}" if package else name)

    def register_code(self, code: CodeType, namespace: dict[str, Any]) -> str:
        name = self._names.get(id(code)) or self._add_symbol(code, f"def {code.co_qualname}")
        self._globals[name] = namespace
        return name

    def __getitem__(self, name: str) -> Any:
        if name not in self._symbols:
            raise ValueError(f"{name!r} is not a class or function of this env")
        return self._symbols[name]

    def make_function(self, name: str, cells: tuple[Any, ...]) -> FunctionType:
        return FunctionType(self[name], self._globals[name], closure=cells)
