"""Static analysis of user code: its classes and functions, and the names that each can reach."""

import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fairgrid.user_code import is_library

_LIBRARY_PACKAGES = {*sys.stdlib_module_names, "numpy", "gymnasium", "minigrid", "fairgrid"} - {"__main__"}
# The methods through which stepping, observing and rendering enter user code.
ENTRY_METHODS = (
    "step", "_reward", "gen_obs", "gen_obs_grid", "action", "reward", "observation", "toggle", "can_overlap",
    "can_pickup", "see_behind", "encode", "render", "get_frame", "get_full_render", "get_pov_render",
)  # fmt: skip


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def _get_referenced_names(function: FunctionType) -> list[str]:
    """Return the names in `function`, and its string constants, which may be passed to `getattr`."""
    codes = iter_code_objects(function.__code__)
    return [name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)]


def get_referenced_values(function: FunctionType) -> list[Any]:
    """Return the globals, closure values and default arguments that `function` references."""
    names = _get_referenced_names(function)
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    return [*used, *(function.__defaults__ or ())]


def _get_package(obj: Any) -> str:
    name = obj.__name__ if isinstance(obj, ModuleType) else getattr(obj, "__module__", None)
    return str(name).partition(".")[0]


class UserCode:
    """The non-library classes and functions that are reachable from `roots`, in a deterministic order."""

    def __init__(self, roots: Iterable[Any]) -> None:
        roots = list(roots)
        self._packages = {_get_package(base) for root in roots for base in getattr(root, "__mro__", [root])}
        self.classes: list[type] = []
        self.functions: list[FunctionType] = []
        self._seen: dict[int, Any] = {}
        for root in roots:
            self._visit(root)

    def is_user_defined(self, obj: Any) -> bool:
        """Return whether the class, function or module `obj` is user code."""
        package = _get_package(obj)
        if package in _LIBRARY_PACKAGES:
            return False
        if package not in sys.modules or package in self._packages:
            return True
        return not is_library(str(getattr(sys.modules[package], "__file__", None) or ""))

    def _visit(self, obj: Any) -> None:
        if id(obj) in self._seen:
            return
        self._seen[id(obj)] = obj
        parts: Iterable[Any] = ()
        if isinstance(obj, staticmethod | classmethod):
            parts = [obj.__func__]
        elif isinstance(obj, property):
            parts = [obj.fget, obj.fset]
        elif isinstance(obj, dict | list | tuple) and len(obj) < 256:
            parts = obj.values() if isinstance(obj, dict) else obj
        elif isinstance(obj, type) and self.is_user_defined(obj):
            self.classes.append(obj)
            parts = [*obj.__bases__, *(value for _, value in sorted(vars(obj).items()))]
        elif isinstance(obj, FunctionType) and self.is_user_defined(obj):
            self.functions.append(obj)
            parts = get_referenced_values(obj)
            modules = map(vars, filter(self.is_user_defined, filter(inspect.ismodule, parts)))
            names = _get_referenced_names(obj)
            parts += [module[name] for module in modules for name in names if name in module]
        for part in parts:
            self._visit(part)

    def _find_reachable(self, entry_names: Iterable[str]) -> list[FunctionType]:
        """Return the functions that a function with one of `entry_names` may call, transitively."""
        names, referenced_ids = set(entry_names), set[int]()
        reached, pending = list[FunctionType](), self.functions
        while matches := [f for f in pending if id(f) in referenced_ids or names & self._get_aliases(f)]:
            pending = [candidate for candidate in pending if candidate not in matches]
            names.update(name for function in matches for name in _get_referenced_names(function))
            referenced_ids.update(id(value) for match in matches for value in get_referenced_values(match))
            reached += matches
        return reached

    def _get_aliases(self, function: FunctionType) -> set[str]:
        *owners, name = function.__qualname__.split(".")
        if name == "__init__":  # matched by class name, or `super().__init__` would reach all of them
            return set(owners[-1:])
        return {name, *(key for cls in self.classes for key, value in vars(cls).items() if value is function)}

    def get_names(self, entry_names: Iterable[str] | None = None) -> frozenset[str]:
        """Return the names in the code reachable from `entry_names`, or by default in all of the code."""
        functions = self.functions if entry_names is None else self._find_reachable(entry_names)
        return frozenset(name for function in functions for name in _get_referenced_names(function))

    def can_draw_randomly(self) -> bool:
        """Return whether ENTRY_METHODS can reach a name that suggests a random draw."""
        prefixes = ("_rand_", "np_random", "place_obj", "place_agent", "rng")
        has_rng_name = any(name.startswith(prefixes) for name in self.get_names(ENTRY_METHODS))
        return has_rng_name or bool(self.find_shared_generators())

    def find_shared_generators(self) -> set[str]:
        """Return the names of the global random generators that ENTRY_METHODS can reach."""
        generator_names = set()
        for function in self._find_reachable(ENTRY_METHODS):
            for value in get_referenced_values(function):
                owner = value if isinstance(value, ModuleType) else getattr(value, "__self__", None)
                if owner is random or isinstance(owner, random.Random):
                    generator_names.add("random")
                is_numpy = owner is np.random or isinstance(owner, np.random.RandomState)
                if is_numpy or (owner is np and "random" in _get_referenced_names(function)):
                    generator_names.add("numpy")
        return generator_names
