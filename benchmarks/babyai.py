"""BabyAI

Stepping uses 1,024 envs, the 7×7 view, random actions and resets, on a suite built from each level's first
seeds. envpool 1.2.7 runs in its own venv, on every core. It generates a new task at each reset, whereas
fairgrid starts a frozen one. The second table gives the CPU time of the oracle's search for each seed's
shortest solution. The third gives the states per CPU second of a new `Oracle`'s `batch`, called after each of
100 random steps of 1,024 envs on 204 tasks: with `snapshot()`, and for every tenth step with `get_state()`.
"""

import argparse
import tempfile
import time
from operator import methodcaller
from pathlib import Path

import gymnasium
import minigrid  # noqa: F401 (registers the ids)
import numpy as np
from simulator import PORTS, create_peer_venv, read_rates
from stepping import format_rate, measure_single_rate, measure_vector_rate
from timing import print_section, print_table

import fairgrid
from fairgrid.worlds.registry import make_source

SEED_COUNTS = {"BabyAI-GoToLocal-v0": 1024, "BabyAI-BossLevel-v0": 256}  # env id -> seed count
VALUE_LEVELS = ["PickupLoc", "GoToLocal", "PutNextLocal", "UnlockPickup", "Open"]


def benchmark_stepping(venvs):
    python = create_peer_venv(PORTS["envpool"], "3.12", venvs)
    peer_rates, rows = read_rates(python, Path(__file__).with_name("babyai_envpool.py"), *SEED_COUNTS), []
    for name, seeds in SEED_COUNTS.items():
        with tempfile.TemporaryDirectory() as directory:
            suite = fairgrid.build_suite(
                Path(directory, "suite"), name, seeds=range(seeds), validation=0, workers=1
            )
            vector_rate = measure_vector_rate(suite, 1024, 3000, observation="view")
            single_rate = measure_single_rate(suite, 50_000, observation="view")
        rates = format_rate(vector_rate), format_rate(peer_rates[name])
        rows.append([name, *rates, f"{vector_rate / peer_rates[name]:.0f}×", format_rate(single_rate)])
    print_table(["Level", "Steps/s", "envpool", "Ratio", "One env, steps/s"], rows)


def measure_solutions(source, seeds):
    """Return the solution length, lower bound and CPU seconds of each solvable seed."""
    results = []
    for state in map(source.generate, range(seeds)):
        start = time.thread_time()
        if win := source.world.solver.best_win(state):
            results.append((len(win.actions), win.lower_bound, time.thread_time() - start))
    return np.array(results).T


def benchmark_oracle():
    sources = {name: make_source(name, {}, None) for name in gymnasium.registry if name.startswith("BabyAI-")}
    boss = sources.pop("BabyAI-BossLevel-v0")
    measure_solutions(boss, 1)  # warm-up: compiles the kernels

    def is_single_room(name):
        env = gymnasium.make(name).unwrapped
        return env.num_rows == env.num_cols == 1

    single_room_ids = list(filter(is_single_room, sources))
    groups = {
        "Single-room ids": [measure_solutions(sources[name], 200) for name in single_room_ids],
        "BossLevel": [measure_solutions(boss, 500)],
        "The other ids": [
            measure_solutions(sources[name], 20) for name in sources if name not in single_room_ids
        ],
    }
    rows = []
    for title, levels in groups.items():
        lengths, bounds, seconds = np.concatenate(levels, axis=1)
        is_unproved = lengths > bounds
        rows.append(
            [
                f"{title} ({len(levels)})" if len(levels) > 1 else title,
                f"{len(lengths):,}",
                f"{1 - is_unproved.mean():.1%}",
                f"{min(np.mean(level[0] == level[1]) for level in levels):.1%}",
                f"{np.median(lengths[is_unproved] / bounds[is_unproved]):.2f}" if is_unproved.any() else "",
                *(f"{1000 * statistic(seconds):,.1f}" for statistic in (np.median, np.mean, np.max)),
            ]
        )
    header = ["Tasks of", "Tasks", "Proved", "In the worst id", "Unproved win ÷ bound, median"]
    print_table([*header, "Median ms", "Mean ms", "Most ms"], rows)


def measure_value_rate(suite, get_states, step_interval=1):
    """Return the states per CPU second of `Oracle.batch(get_states(envs))` during random play."""
    envs, oracle = fairgrid.make_vec(suite, 1024, "train", "view"), fairgrid.Oracle(suite)
    envs.reset(seed=0)
    state_count = seconds = 0
    for step, actions in enumerate(np.random.default_rng(0).integers(len(oracle.actions), size=(100, 1024))):
        envs.step(actions)
        if step % step_interval == 0:
            states, start = get_states(envs), time.process_time()
            state_count += len(oracle.batch(states).distance)
            seconds += time.process_time() - start
    return state_count / seconds


def benchmark_values():
    rows = []
    for level in VALUE_LEVELS:
        with tempfile.TemporaryDirectory() as directory:
            suite = fairgrid.build_suite(
                Path(directory, "suite"), f"BabyAI-{level}-v0", seeds=range(204), validation=0, workers=1
            )
            if not rows:
                measure_value_rate(suite, methodcaller("snapshot"), 100)  # warm-up: loads the kernels
            snapshot_rate = measure_value_rate(suite, methodcaller("snapshot"))
            decoded_rate = measure_value_rate(suite, methodcaller("get_state"), 10)
        rows.append([level, format_rate(snapshot_rate), format_rate(decoded_rate)])
    print_table(["Level", "Snapshots, states/s", "Decoded states, states/s"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venvs", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--only", choices=["stepping", "oracle", "values"])
    arguments = parser.parse_args()
    print_section(__doc__)
    if arguments.only in (None, "stepping"):
        benchmark_stepping(arguments.venvs)
    if arguments.only in (None, "oracle"):
        benchmark_oracle()
    if arguments.only in (None, "values"):
        benchmark_values()
