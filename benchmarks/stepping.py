"""Steps per second through fairgrid's public API, with random actions and autoreset."""

import numpy as np
from timing import measure_best_seconds

import fairgrid


def measure_vector_rate(suite, num_envs, steps, **options):
    envs = fairgrid.make_vec(suite, num_envs, **options)
    envs.reset(seed=0)
    batches = list(np.random.default_rng(0).integers(envs.single_action_space.n, size=(steps, num_envs)))

    def run():
        for batch in batches:
            envs.step(batch)

    return num_envs * steps / measure_best_seconds(run)


def measure_single_rate(suite, steps, **options):
    env = fairgrid.make(suite, **options)
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(env.action_space.n, size=steps).tolist()

    def run():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return steps / measure_best_seconds(run)


def format_rate(rate):
    return f"{rate / 1e6:,.1f} M" if rate >= 1e6 else f"{rate / 1e3:,.1f} k"
