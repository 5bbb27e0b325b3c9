"""Numba helpers: allocation-free kernels with a disk cache, and a fork-safe thread pool."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, cast

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from fairgrid.worlds.kernel_cache import KernelCache

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# Without Numba's runtime an array view costs no atomic reference count. Callers allocate instead.
_OPTIONS = {"nopython": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


class _KernelLibrary(JITCodeLibrary):
    """LLVM IR that is optimised only as a whole module, which subsumes Numba's passes over each function."""

    def _optimize_functions(self, ll_module: Any) -> None:
        pass


class _InlineLibrary(_KernelLibrary):
    """LLVM IR that is only linked into kernels, which optimise it and emit its machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(Compiler):
    def compile_extra(self, func: Any) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


class _InlineCompiler(Compiler):
    def compile_extra(self, func: Any) -> Any:
        self.state.flags.no_compile = True
        self.state.library = _InlineLibrary(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


class _InlineDispatcher(CPUDispatcher):
    """The dispatcher of a function that has no machine code, and so cannot be called from Python."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        # Numba would compile one signature per constant argument. LLVM propagates constants after inlining.
        return super().get_call_template(tuple(map(numba.types.unliteral, args)), kws)

    def add_overload(self, cres: Any) -> None:
        key = object()  # replaces the entry point, by which Numba looks up the function at a call site
        self.targetctx.insert_user_function(key, cres.fndesc, [cres.library])
        self.overloads[tuple(cres.signature.args)] = cres._replace(entry_point=key)


def compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only other compiled functions call."""
    if numba.config.DISABLE_JIT:
        return function
    options = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return cast(F, _InlineDispatcher(function, targetoptions=options, pipeline_class=_InlineCompiler))


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile, on first use, a function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.jit(nogil=True, pipeline_class=_KernelCompiler, **_OPTIONS)(function)
    if not numba.config.DISABLE_JIT:
        dispatcher._cache = KernelCache(function)
    return cast(F, dispatcher)


@functools.cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of `process_id`. A forked child inherits a pool but none of its threads."""
    return ThreadPoolExecutor(CORE_COUNT, "fairgrid")


def run_in_threads(
    function: Callable[..., Any], item_count: int, items_per_thread: int, *arguments: Any
) -> list[Any]:
    """Call `function(start, stop, *arguments)` on slices of `range(item_count)`, and return the results."""
    thread_count = min(CORE_COUNT, item_count // items_per_thread)
    if thread_count < 2:
        return [function(0, item_count, *arguments)]
    bounds = [item_count * index // thread_count for index in range(thread_count + 1)]
    pool = _get_thread_pool(os.getpid())
    futures = [pool.submit(function, start, stop, *arguments) for start, stop in pairwise(bounds[1:])]
    return [function(0, bounds[1], *arguments), *(future.result() for future in futures)]
