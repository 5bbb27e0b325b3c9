"""Worker processes, as seen by a script without a `__main__` guard."""

import os
import subprocess
import sys

import psutil
import pytest

from fairgrid.suite import processes

PREAMBLE = """
import multiprocessing, os, sys, threading
from fairgrid.suite import processes
from fairgrid.suite.workers import Workers

if sys.argv[1] == "spawn":
    processes._supports_fork_server = lambda: False

def call_in_workers(function):
    from operator import call
    return list(Workers(2).map(call, function, range(4)))
"""
requires_fork_server = pytest.mark.skipif(not processes._supports_fork_server(), reason="no fork server")


@pytest.fixture(params=[pytest.param("forkserver", marks=requires_fork_server), "spawn"])
def start_method(request):
    return request.param


def run_script(directory, source, start_method="forkserver", **modules):
    for name, module_source in {"script": PREAMBLE + source, **modules}.items():
        (directory / f"{name}.py").write_text(module_source)
    command = [sys.executable, "-W", "always::DeprecationWarning", directory / "script.py", start_method]
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_workers_do_not_inherit_a_held_lock_or_rerun_the_script(tmp_path, start_method):
    source = """
import shared
print("started")
thread = threading.Thread(target=lambda: shared.lock.acquire() and threading.Event().wait(), daemon=True)
thread.start()
while not shared.lock.locked():
    pass
print(call_in_workers(shared.is_locked))
"""
    shared = "import threading\nlock = threading.Lock()\ndef is_locked(index): return lock.locked()"
    assert run_script(tmp_path, source, start_method, shared=shared) == [
        "started",
        "[True, False, False, False]",
    ]


def test_workers_see_current_globals_and_environment(tmp_path, start_method):
    source = """
import cloudpickle, settings
for settings.size, os.environ["COLOR"] in [(5, "red"), (6, "blue")]:
    print(*set(call_in_workers(settings.describe)))
print(cloudpickle.list_registry_pickle_by_value())
"""
    settings = "import os\nsize = 0\ndef describe(index): return size, os.environ['COLOR']"
    assert run_script(tmp_path, source, start_method, settings=settings) == [
        "(5, 'red')",
        "(6, 'blue')",
        "set()",
    ]


@requires_fork_server
def test_fork_server_is_single_threaded_reused_and_separate_from_the_default(tmp_path):
    source = """
import psutil
parents = {pid for _ in range(2) for pid in call_in_workers(lambda index: os.getppid())[1:]}
print([(pid != os.getpid(), psutil.Process(pid).num_threads()) for pid in parents])
os.environ["COLOR"] = "red"
sys.modules["__main__"] = type(sys)("__main__")
with multiprocessing.get_context("forkserver").Pool(1) as pool:
    print(pool.apply(os.getenv, ["COLOR"]))
"""
    assert run_script(tmp_path, source) == ["[(True, 1)]", "red"]


def test_workers_exit_when_the_parent_is_killed(tmp_path, start_method):
    source = """
results = Workers(2).map(pow, 2, range(100))
print(next(results), next(results), flush=True)
input()
"""
    (script := tmp_path / "script.py").write_text(PREAMBLE + source)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script, start_method], text=True, **pipes) as parent:
        assert parent.stdout.readline() == "1 2\n"
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        parent.communicate(timeout=60)  # Returns at EOF, after every descendant has closed stdout.
    assert len(descendants) >= 2


def test_processes_are_reused_only_inside_the_block(tmp_path):
    source = """
from operator import call

def get_pids(workers):
    return set(workers.map(call, lambda chunk: os.getpid(), range(6))) - {os.getpid()}

with Workers(2).reuse_processes() as workers:
    pids = get_pids(workers) | get_pids(workers) | get_pids(workers)
    print(pids <= {child.pid for child in multiprocessing.active_children()}, len(pids) in (1, 2))
print(multiprocessing.active_children(), pids & get_pids(workers))
"""
    assert run_script(tmp_path, source) == ["True True", "[] set()"]
