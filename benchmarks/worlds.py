"""Other MiniGrid worlds, and scale

Stepping uses 1,024 envs, and is compared with MiniGrid on the same world. Each build runs once. `--million`
adds a build of a million seeds.
"""

import sys
import tempfile
from pathlib import Path

import gymnasium
from peers import farama
from stepping import format_rate, measure_vector_rate
from timing import measure_best_seconds, print_section, print_table, run_process

import fairgrid

FAIRGRID_COMMAND = [sys.executable, "-m", "fairgrid"]
WORLDS = ["MiniGrid-KeyCorridorS3R2-v0", "MiniGrid-LavaCrossingS9N3-v0", "MiniGrid-LockedRoom-v0"]
SCALING_ENV_ID = "MiniGrid-UnlockPickup-v0"


def run_build(env_id, seeds, directory, *options):
    return run_process(
        [*FAIRGRID_COMMAND, "build", "--env", env_id, "--seeds", f"0:{seeds}", "--out", directory, *options]
    )


def measure_world(env_id, directory):
    built = run_build(env_id, 4096, directory)
    verified = run_process([*FAIRGRID_COMMAND, "verify", directory])
    suite = fairgrid.load_suite(directory)
    loaded = measure_best_seconds(lambda: sum(1 for _ in fairgrid.load_suite(directory)["train"]))
    rate = measure_vector_rate(suite, 1024, 1000, observation="view")
    peer_rate = farama.measure_rate(gymnasium.make(env_id).unwrapped, 5000, suite.world.spec.native_actions)
    state = suite["train"][0].initial_state
    return [
        f"{env_id} ({state['width']}×{state['height']})",
        f"{len(suite.candidates):,}",
        *(f"{seconds:.2f} s" for seconds in (built.seconds, verified.seconds, loaded)),
        format_rate(rate),
        f"{rate / peer_rate:,.0f}×",
    ]


def main(scratch):
    run_build(WORLDS[0], 64, scratch / "warm")
    header = [
        "World, 4,096 seeds",
        "Tasks",
        "Build",
        "Verify",
        "Read `train`",
        "Views/s",
        "Against MiniGrid",
    ]
    print_section(__doc__)
    print_table(header, [measure_world(env_id, scratch / env_id) for env_id in WORLDS])
    rows = []
    for seeds in [10_000, 100_000] + [1_000_000] * ("--million" in sys.argv):
        usage = run_build(SCALING_ENV_ID, seeds, scratch / str(seeds), "--compress")
        tasks = fairgrid.load_suite(scratch / str(seeds)).manifest.rows["candidates"].count
        rows.append([f"{seeds:,}", f"{tasks:,}", f"{usage.seconds:.1f} s", f"{usage.megabytes:,.0f} MB"])
    print_table([f"Seeds of {SCALING_ENV_ID}", "Tasks", "Build", "Largest process"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
