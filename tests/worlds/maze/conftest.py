import subprocess
import sys
import textwrap

import pytest

import fairgrid


@pytest.fixture(scope="session")
def maze():
    return fairgrid.load_suite("memory-maze-9x9")


@pytest.fixture(scope="session")
def get_shipped_state():
    """Return a function that gets the shipped initial state for a size and a seed."""

    def find_state(size, seed):
        tasks = fairgrid.load_suite(f"memory-maze-{size}x{size}").candidates
        return next(task.initial_state for task in tasks if task.metadata["seed"] == seed)

    return find_state


@pytest.fixture(scope="session")
def run_python():
    """Return a function that runs a script in a new process, asserts success, and returns its stdout."""

    def run_script(script, **options):
        command = [sys.executable, "-c", textwrap.dedent(script)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
        assert process.returncode == 0, process.stderr
        assert "Traceback" not in process.stderr
        return process.stdout

    return run_script
