"""Shared helpers: best-of-n timing, process measurement, and Markdown output."""

import os
import subprocess
import time
from typing import NamedTuple


def measure_best_seconds(function, repeats=5):
    """Return the minimum wall time of `function()`, which is the least noisy estimate."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


class Usage(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory of the largest process


def run_process(command, **options):
    start = time.perf_counter()
    process = subprocess.Popen(
        command, **{"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Usage(time.perf_counter() - start, usage.ru_maxrss / 1024)


def print_table(header, rows):
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print()


def print_section(docstring):
    """Print a benchmark's docstring, which is its title and its method."""
    print(f"## {docstring.strip()}\n", flush=True)
