"""The disk cache of compiled kernels: one file per kernel and signature, named by a content hash.

Numba's own cache is keyed by the source file's path and ignores changes to callees and imported constants.
"""

import functools
import hashlib
import inspect
import multiprocessing
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from fairgrid.files import get_cache_directory, write_bytes
from fairgrid.progress import log_notice

_LIBRARIES = {"builtins", "llvmlite", "math", "numba", "numpy", "operator"}  # identified by name and version
_CODEGEN_SETTINGS = "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE"


def _list_names(code: CodeType) -> list[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for child in nested for name in _list_names(child))]


def _describe_value(value: Any, names: list[str], visited: dict[Any, int]) -> Iterator[object]:
    """Yield items whose reprs identify `value` and all that it references. Modules export only `names`."""
    if callable(value):
        value = inspect.unwrap(value)  # a dispatcher or an intrinsic
    if isinstance(value, ModuleType):
        yield value.__name__
        if value.__name__.partition(".")[0] not in _LIBRARIES:
            for name in filter(vars(value).__contains__, names):
                other_names = [other for other in names if other != name]
                yield from _describe_value(vars(value)[name], other_names, visited)
    elif isinstance(value, FunctionType):
        yield value.__module__, value.__qualname__, visited.get(value)
        if value not in visited and value.__module__.partition(".")[0] not in _LIBRARIES:
            visited[value] = len(visited)
            names = _list_names(value.__code__)
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            used_globals = [(name, value.__globals__[name]) for name in names if name in value.__globals__]
            yield from _describe_value(
                [value.__code__, value.__defaults__, closure, used_globals], names, visited
            )
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames, value.co_argcount
        yield from _describe_value(value.co_consts, names, visited)
    elif isinstance(value, tuple | list):
        yield type(value), getattr(value, "_fields", None), len(value)
        for item in value:
            yield from _describe_value(item, names, visited)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.strides, value.tobytes()
    else:
        yield value, getattr(value, "_fields", None)


def compute_code_hash(function: Any) -> str:
    """Hash the bytecode of `function` and, transitively, every function and constant that it references."""
    return hashlib.sha256(repr(list(_describe_value(function, [], {}))).encode()).hexdigest()


@functools.cache
def _describe_compiler() -> tuple[object, ...]:
    options_hash = hashlib.sha256(Path(__file__).with_name("compiled.py").read_bytes()).hexdigest()
    versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
    return options_hash, versions, getattr(sys, "abiflags", "")


@functools.cache
def _log_compile_notice() -> None:
    if multiprocessing.parent_process() is None:  # otherwise every worker would repeat it
        log_notice("Compiling code on first use, which takes a few seconds. Later runs load it from a cache.")


class KernelCache(NullCache):
    """Stores the machine code of `function`. A missing, corrupt or read-only cache causes recompilation."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._directory = Path(numba.config.CACHE_DIR or get_cache_directory()) / "kernels"

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        settings = [getattr(numba.config, name) for name in _CODEGEN_SETTINGS]
        compiler = _describe_compiler(), settings, codegen.magic_tuple()
        key = repr((compute_code_hash(self._function), signature, compiler))
        return self._directory / f"{self._function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's cache would first import the whole compiler and SciPy, which doubles our start-up time.
        # Machine code that uses neither the runtime nor BLAS loads without them.
        with suppress(Exception):  # unpickling a corrupt file can raise any exception
            content = self._get_path(sig, target_context.codegen()).read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                return CompileResult._rebuild(target_context, *pickle.loads(content[32:]))
        _log_compile_notice()
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # the code contains addresses of this process
            return
        with suppress(Exception):  # a failed write only causes recompilation
            payload = serialize.dumps(cres._reduce())
            self._directory.mkdir(parents=True, exist_ok=True)
            write_bytes(self._get_path(sig, cres.codegen), hashlib.sha256(payload).digest() + payload)
