"""Memory Maze

The baseline is upstream's env. Both it and the default engine render 64×64 images with Mesa on the CPU, each
in its own process. Memory per env is the growth from 16 to 1,040 envs of the fast engine, including one batch
of images.
"""

import functools
import hashlib
import json
import resource
import subprocess
import sys
import time
import tracemalloc

import numpy as np
from timing import measure_best_seconds, print_section, print_table

SEED, STEPS, ROUNDS = 7, 50, 4
ACTIONS = np.random.default_rng(0).choice(6, (ROUNDS, STEPS), p=[0.05, 0.4, 0.1, 0.1, 0.175, 0.175]).tolist()


def make_upstream(size):
    from memory_maze import tasks

    env = getattr(tasks, f"memory_maze_{size}x{size}")(seed=SEED, image_only_obs=True)

    def step(action):
        result = env.step(action)
        return result.observation, result.reward

    return env.reset, step, env.reset


def make_fairgrid(size, **options):
    import fairgrid

    env = fairgrid.make(f"memory-maze-{size}x{size}", **options)
    task = next(task for task in env.suite.candidates if task.metadata["seed"] == SEED)
    return (
        lambda: env.reset(options={"state": task.initial_state}),
        lambda action: env.step(action)[:2],
        env.reset,
    )


ENV_FACTORIES = {
    "mujoco": make_fairgrid,
    "upstream": make_upstream,
    "fast": functools.partial(make_fairgrid, engine="fast"),
}


def measure_env(factory, size):
    start_time = time.perf_counter()
    reset_first, step, reset = factory(size)
    reset_first()
    startup_seconds = time.perf_counter() - start_time
    digest, rounds = hashlib.sha256(), iter(ACTIONS)

    def play():
        for image, reward in map(step, next(rounds)):
            digest.update(image.tobytes() + bytes([int(reward)]))

    return {
        "start": startup_seconds,
        "rate": STEPS / measure_best_seconds(play, ROUNDS),
        "reset": 1000 * measure_best_seconds(reset, 3),
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "digest": digest.hexdigest(),
    }


def measure_vector_envs(size):
    import fairgrid

    def measure_rate(observation, count, **options):
        envs = fairgrid.make_vec(f"memory-maze-{size}x{size}", count, "validation", observation, **options)
        envs.reset(seed=SEED)
        seconds = measure_best_seconds(lambda: [envs.step([action] * count) for action in ACTIONS[0]], 2)
        return count * STEPS / seconds

    return {
        "16 envs": measure_rate("rgb", 16),
        "16 envs, no picture": measure_rate("target", 16),
        "fast engine, 256 envs": measure_rate("rgb", 256, engine="fast"),
        "fast engine, 256 envs, no picture": measure_rate("target", 256, engine="fast"),
    }


def measure_kilobytes_per_env(size):
    import fairgrid

    def measure_peak_bytes(count):
        tracemalloc.start()
        envs = fairgrid.make_vec(f"memory-maze-{size}x{size}", count, "validation", engine="fast")
        envs.reset(seed=SEED)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    measure_peak_bytes(16)
    return (measure_peak_bytes(1040) - measure_peak_bytes(16)) / 1024**2


def run_in_subprocess(job, size):
    process = subprocess.run([sys.executable, __file__, job, str(size)], capture_output=True, check=True)
    return json.loads(process.stdout)


def iter_rows(size):
    mujoco, peer, fast, vector_rates = (run_in_subprocess(job, size) for job in (*ENV_FACTORIES, "others"))
    if mujoco["digest"] != peer["digest"]:
        sys.exit(f"{size}x{size}: the pixels or rewards differ")
    for label, rate in {
        "one env": mujoco["rate"],
        "fast engine, one env": fast["rate"],
        **vector_rates,
    }.items():
        ratio = f"{rate / peer['rate']:,.1f}×"
        yield f"{size}x{size} steps/s, {label}", f"{rate:,.0f}", f"{peer['rate']:,.0f}", ratio
    for key, label in {
        "reset": "reset, ms",
        "start": "first picture, s",
        "memory": "peak memory, MB",
    }.items():
        ratio = f"{peer[key] / mujoco[key]:,.1f}×"
        yield f"{size}x{size} {label}", f"{mujoco[key]:,.1f}", f"{peer[key]:,.1f}", ratio
    yield f"{size}x{size} fast engine, KB an env", f"{measure_kilobytes_per_env(size):.0f}", "", ""


if __name__ == "__main__":
    if sys.argv[1:]:
        job, size = sys.argv[1], int(sys.argv[2])
        factory = ENV_FACTORIES.get(job)
        print(json.dumps(measure_env(factory, size) if factory else measure_vector_envs(size)))
    else:
        print_section(__doc__)
        print_table(("What", "fairgrid", "Upstream", "Ratio"), [*iter_rows(9), *iter_rows(15)])
