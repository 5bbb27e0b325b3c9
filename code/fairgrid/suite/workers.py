"""Maps a function over chunks in order, on local processes or on a Dask cluster."""

import functools
import gc
import io
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Self

import cloudpickle

from fairgrid.errors import FairgridError, InputError, MissingDependencyError
from fairgrid.suite.processes import prepare_process_context
from fairgrid.user_code import is_library
from fairgrid.validation import validate_int
from fairgrid.worlds.compiled import CORE_COUNT

# Workers import these and compare classes with them, so even an editable install is pickled by reference.
_SHARED_PACKAGES = ("gymnasium", "minigrid")

_unpickle = functools.lru_cache(2)(cloudpickle.loads)
_chunk_lock = threading.Lock()  # the threads of a Dask worker would share one env


def _run_chunk[T, R](function: Callable[[Any, T], R], context: bytes, chunk: T) -> R:
    with _chunk_lock:
        return function(_unpickle(context), chunk)


def _initialize_worker(environment: dict[str, str]) -> None:
    """Adopt the parent's current `environment`, leave Ctrl-C to it, and exit if it is killed."""
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # collecting the fork server's objects would copy all their pages

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _create_process_pool(count: int) -> Executor:
    return ProcessPoolExecutor(count, prepare_process_context(), _initialize_worker, (dict(os.environ),))


class _UserCodePickler(cloudpickle.Pickler):
    """Pickles the user's classes and functions by value, with the current values of their globals.

    A worker that imported them could get a file edited since, or miss a global assigned at run time.
    """

    def __init__(self, file: io.BytesIO, cleanup: ExitStack) -> None:
        super().__init__(file)
        self._cleanup = cleanup

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and (module := sys.modules.get(value.__module__)):
            filename = vars(module).get("__file__") or ""
            if (
                filename.endswith(".py")
                and not is_library(filename)
                and module.__name__.partition(".")[0] not in _SHARED_PACKAGES
                and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(module)
                self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(value)


def _pickle_context(context: Any) -> bytes:
    # A global that cannot be pickled, such as a lock, leaves only pickling by reference.
    with suppress(TypeError, pickle.PicklingError), ExitStack() as cleanup:
        _UserCodePickler(buffer := io.BytesIO(), cleanup).dump(context)
        return buffer.getvalue()
    return cloudpickle.dumps(context)


def iter_chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items, after a short first one that `Workers.map` uses as a warm-up."""
    iterator = iter(items)
    sizes = itertools.chain([min(size, 16)], itertools.repeat(size))
    while chunk := list(itertools.islice(iterator, next(sizes))):
        yield chunk


@dataclass
class Workers:
    """A pool of local processes or a Dask cluster, started on demand.

    Local processes exit at the end of each `map`, or inside `reuse_processes` at the end of that block.
    """

    count: int | None = None  # processes on this machine; all cores by default
    scheduler: str | None = None  # a Dask scheduler's address, used instead

    def __post_init__(self) -> None:
        if self.count is not None:
            validate_int("workers", self.count, start=1)
        self._exit_stack: ExitStack | None = None
        self._shared_pool: Executor | None = None

    @contextmanager
    def reuse_processes(self) -> Iterator[Self]:
        """Share one pool between the calls of `map` in the block, so that workers keep their caches."""
        try:
            with ExitStack() as self._exit_stack:
                yield self
        finally:
            self._exit_stack = self._shared_pool = None

    def map[T, R](self, function: Callable[[Any, T], R], context: Any, chunks: Iterable[T]) -> Iterator[R]:
        """Yield `function(context, chunk)` for each chunk, in order, with bounded read-ahead."""
        chunks = iter(chunks)
        # A daemonic process, such as a DataLoader's or a trainer's worker, may not have children.
        is_serial = self.scheduler is None and (
            (self.count or CORE_COUNT) == 1 or multiprocessing.current_process().daemon
        )
        if is_serial or len(first_chunks := list(itertools.islice(chunks, 2))) < 2:
            for chunk in chunks if is_serial else first_chunks:
                yield function(context, chunk)
            return
        with self._open_executor() as (executor, worker_count):
            # The first chunk runs here while the fork server starts, and fills the disk caches for workers.
            yield function(context, first_chunks[0])
            try:
                pickled_context = _pickle_context(context)
            except Exception as error:
                raise InputError(f"the env cannot be sent to workers ({error}); use --workers 1") from error
            pending: deque[Future[R]] = deque()
            try:
                for chunk in itertools.chain(first_chunks[1:], chunks):
                    pending.append(executor.submit(_run_chunk, function, pickled_context, chunk))
                    if len(pending) > 4 * worker_count:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            except BrokenExecutor as error:
                raise FairgridError(
                    "a worker process was killed, possibly out of memory; rerun the command to resume"
                ) from error
            finally:
                for future in pending:
                    future.cancel()

    @contextmanager
    def _open_executor(self) -> Iterator[tuple[Executor, int]]:
        if self.scheduler is None:
            count = self.count or CORE_COUNT
            if self._exit_stack is None:
                with _create_process_pool(count) as pool:
                    yield pool, count
            else:
                self._shared_pool = self._shared_pool or self._exit_stack.enter_context(
                    _create_process_pool(count)
                )
                yield self._shared_pool, count
            return
        try:
            from distributed import Client, KilledWorker
        except ImportError as error:
            raise MissingDependencyError(
                'scheduler requires Dask: pip install ".[dask]" in a checkout'
            ) from error
        try:
            client = Client(self.scheduler, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise FairgridError(f"cannot reach the Dask scheduler at {self.scheduler}: {error}") from error
        with client:
            try:
                yield client.get_executor(pure=False), max(1, sum(client.nthreads().values()))
            except (KilledWorker, CancelledError) as error:
                raise FairgridError(
                    f"the Dask cluster failed; rerun the command to resume: {error!r}"
                ) from error
