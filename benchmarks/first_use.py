"""First use

Each time is the CPU time of a whole process that produces one result: a verified suite, one evaluated
episode, or one step. "Cold" has an empty cache, so it compiles the kernels and renders the tiles; "warm" is
the next run. The endpoint is a server on loopback that replies immediately. The baseline imports Farama's
MiniGrid, which compiles nothing, and takes one step with RGB observations.
"""

import argparse
import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path

from evaluator import serve
from timing import print_section, print_table, run_process

SUITES = ["doorkey-8x8", "multiroom", "babyai", "robocourier"]
PEER_SCRIPT = """
import gymnasium, minigrid.wrappers
env = minigrid.wrappers.RGBImgObsWrapper(gymnasium.make("MiniGrid-DoorKey-8x8-v0"), tile_size=56)
env.reset(seed=0)
env.step(0)
"""


def list_entry_points(suite, url):
    """Return the interpreter's arguments for each entry point."""
    evaluate = ["-m", "fairgrid", "eval", suite, "--tasks", "1"]
    script = "import fairgrid; env = fairgrid.{}; env.reset(seed=0); env.step(env.action_space.sample())"
    return {
        "verify": ["-m", "fairgrid", "verify", suite, "--workers", "1"],
        "eval -p random": [*evaluate, "-p", "random"],
        "eval -p epsilon:0.5": [*evaluate, "-p", "epsilon:0.5"],
        "eval, an endpoint": [*evaluate, "--model", "0", "--base-url", url],
        "make": ["-c", script.format(f"make({suite!r})")],
        "make_vec": ["-c", script.format(f"make_vec({suite!r}, 64)")],
    }


def measure_cold_and_warm(python, arguments):
    """Return the CPU seconds of two consecutive runs that share an initially empty cache."""
    with tempfile.TemporaryDirectory() as directory:
        variables = {"FAIRGRID_CACHE": str(Path(directory, "cache")), "NUMBA_CACHE_DIR": ""}
        environment = os.environ | variables | {"OPENAI_API_KEY": "unused"}
        cpu_seconds = []
        for _ in range(2):
            start = os.times()
            run_process([python, *arguments], env=environment, cwd=directory)
            end = os.times()
            cpu_seconds.append(
                end.children_user + end.children_system - start.children_user - start.children_system
            )
        return cpu_seconds


def iter_rows(suites, pythons, url):
    for suite in suites:
        for name, arguments in list_entry_points(suite, url).items():
            times = [seconds for python in pythons for seconds in measure_cold_and_warm(python, arguments)]
            yield suite, name, *(f"{seconds:.1f} s" for seconds in times)
    times = [seconds for python in pythons for seconds in measure_cold_and_warm(python, ["-c", PEER_SCRIPT])]
    yield "DoorKey", "peer: plain MiniGrid", *(f"{seconds:.1f} s" for seconds in times)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--compare", metavar="PYTHON", help="An interpreter with another fairgrid version.")
    options = parser.parse_args()
    header, pythons = ["Suite", "Entry point", "Cold", "Warm"], [sys.executable]
    if options.compare:
        header += ["Other version, cold", "Other version, warm"]
        pythons.append(options.compare)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        print_section(__doc__)
        print_table(header, iter_rows(options.suites, pythons, url))
        server.terminate()


if __name__ == "__main__":
    main()
