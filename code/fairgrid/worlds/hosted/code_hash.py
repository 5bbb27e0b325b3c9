"""Hashes the user code of a hosted world, so that an edited class has a different identity."""

import ast
import functools
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from fairgrid.user_code import find_source_files
from fairgrid.worlds.hosted.inspection import UserCode, get_referenced_values, iter_code_objects


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


@functools.lru_cache(1024)
def _normalize_source(source: bytes) -> str:
    """Return `source` without comments, formatting or the body of `if __name__ == "__main__"`."""
    module = ast.parse(source)
    for statement in module.body:
        if isinstance(statement, ast.If) and _is_main_guard(statement):
            statement.body = [ast.Pass()]
    return ast.unparse(module)


@functools.lru_cache(16)
def _find_main_guards(source: bytes) -> list[range]:
    guards = filter(_is_main_guard, ast.parse(source).body)
    return [range(guard.lineno, (guard.end_lineno or guard.lineno) + 1) for guard in guards]


def _is_importable(function: FunctionType) -> bool:
    """Return whether importing the file of `function` defines it, and does not run a script."""
    file = Path(function.__code__.co_filename)
    if not file.is_file():
        return False
    if function.__module__ != "__main__":
        return True
    guards = _find_main_guards(file.read_bytes()) if file.suffix == ".py" else []
    return bool(guards) and not any(function.__code__.co_firstlineno in guard for guard in guards)


def _describe_bytecode(function: FunctionType) -> Iterator[str]:
    """Yield the instructions, names and constants of `function`, without line numbers."""
    for code in iter_code_objects(function.__code__):
        constants = [
            sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            for constant in code.co_consts
            if not isinstance(constant, CodeType)
        ]
        yield repr((code.co_qualname, code.co_code, code.co_names, constants))


def _describe_numbers(owner: str, values: Iterable[Any]) -> str:
    numbers = [value for value in values if isinstance(value, int | float)]
    return repr((owner, numbers)) if numbers else ""


def hash_world_code(roots: Iterable[Any]) -> str:
    """Return the SHA-256 of the user code that `roots` reach.

    It covers each source file and the user modules that it imports, and the numbers bound to globals,
    closures and class attributes. A function in a notebook, or in a script that cannot be imported, is
    hashed by its bytecode, so that the code around it may change.

    Args:
        roots: The classes and callables that construct and play the env.

    Returns:
        A hexadecimal digest that is independent of comments, formatting and file paths.
    """
    roots, descriptions = list(roots), set[str]()
    for root in roots:
        if isinstance(root, functools.partial):
            arguments = [*root.args, *root.keywords.values()]
            descriptions.add(_describe_numbers("partial", arguments))
            roots += [root.func, *filter(callable, arguments)]
    code, files = UserCode(roots), set[Path]()
    for function in code.functions:
        file, referenced = Path(function.__code__.co_filename), get_referenced_values(function)
        if _is_importable(function):
            files.add(file)
        else:
            descriptions.update(_describe_bytecode(function))
        modules = filter(code.is_user_defined, filter(inspect.ismodule, referenced))
        files.update(Path(name) for module in modules if (name := vars(module).get("__file__")))
        descriptions.add(_describe_numbers(function.__qualname__, referenced))
    for cls in code.classes:
        values = (value for name, value in sorted(vars(cls).items()) if not name.startswith("__"))
        descriptions.add(_describe_numbers(cls.__qualname__, values))
    sources = (file.read_bytes() for file in find_source_files(files) if file.suffix == ".py")
    descriptions.update(map(_normalize_source, sources))
    return hashlib.sha256(repr(sorted(descriptions - {""})).encode()).hexdigest()
