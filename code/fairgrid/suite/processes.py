"""Starts worker processes without forking the caller, whose threads may hold locks.

Workers never import the caller's `__main__` module, so a script needs no `if __name__ == "__main__"`.
"""

import functools
import io
import os
import sys
from multiprocessing import reduction, spawn, util
from multiprocessing.context import SpawnContext, SpawnProcess, set_spawning_popen
from types import ModuleType
from typing import Any


class _SpawnProcess(SpawnProcess):
    def start(self) -> None:
        main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main_module


class _SpawnContext(SpawnContext):
    Process = _SpawnProcess


if sys.platform == "linux":
    from multiprocessing import forkserver, popen_forkserver

    @functools.cache
    def _get_fork_server(pid: int) -> forkserver.ForkServer:
        """Return the fork server of process `pid`, since a forked child cannot use its parent's."""
        # The default server of `multiprocessing` is unsuitable: it preloads the caller's `__main__` module,
        # and starting it would fix the environment of the caller's own workers.
        server = forkserver.ForkServer()
        server.set_forkserver_preload(["fairgrid.suite.preload"])
        return server

    def _close_fds(*fds: int) -> None:
        for fd in fds:
            os.close(fd)

    class _ForkServerPopen(popen_forkserver.Popen):
        _fds: list[int]

        def _launch(self, process: Any) -> None:
            preparation = spawn.get_preparation_data(process.name)
            for key in ("init_main_from_name", "init_main_from_path"):
                preparation.pop(key, None)
            payload = io.BytesIO()
            set_spawning_popen(self)
            try:
                reduction.dump(preparation, payload)
                reduction.dump(process, payload)
            finally:
                set_spawning_popen(None)
            self.sentinel, payload_fd = _get_fork_server(os.getpid()).connect_to_new_process(self._fds)
            # `payload_fd` stays open: the worker treats its EOF as the exit of the parent.
            self.finalizer = util.Finalize(self, _close_fds, (payload_fd, self.sentinel))
            with os.fdopen(payload_fd, "wb", closefd=False) as pipe:
                pipe.write(payload.getbuffer())
            self.pid = forkserver.read_signed(self.sentinel)

    class _ForkServerProcess(SpawnProcess):
        _Popen: Any = _ForkServerPopen  # typeshed allows only the Popen of the spawn method

    class _ForkServerContext(SpawnContext):
        Process = _ForkServerProcess


def _supports_fork_server() -> bool:
    # Before 3.12.8 and 3.13.1 the server ignores `sys.path`, and could preload another copy of a module.
    version = sys.version_info[:3]
    return sys.platform == "linux" and version >= (3, 12, 8) and version != (3, 13, 0)


def prepare_process_context() -> SpawnContext:
    """Return the `multiprocessing` context for workers, starting any fork server in the background."""
    if not _supports_fork_server():
        return _SpawnContext()
    _get_fork_server(os.getpid()).ensure_running()
    return _ForkServerContext()
