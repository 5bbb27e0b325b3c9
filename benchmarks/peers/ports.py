"""Print DoorKey-8x8's steps per second by batch size, with the 7x7 view, for one implementation, as JSON.

The JAX ports run as their authors advise, with the whole loop compiled, which removes Python's call overhead.
"""

import json
import sys
import time

import numpy as np

STEPS = {64: 1024, 1024: 128, 16_384: 16}


def make_envpool_loop(num_envs, actions):
    import envpool

    envs = envpool.make_gymnasium("MiniGrid-DoorKey-8x8-v0", num_envs=num_envs, max_episode_steps=64)
    envs.reset()

    def run():
        for batch in actions:
            envs.step(batch)

    return run


def make_scan_loop(reset, step, num_envs, actions):
    """Compile a rollout whose carry holds each step's observation, reward and flags."""
    import jax

    def scan_step(timestep, batch):
        # The barrier makes the compiler write every result to memory.
        return jax.lax.optimization_barrier(jax.vmap(step)(timestep, batch)), None

    first = jax.jit(jax.vmap(reset))(jax.random.split(jax.random.PRNGKey(0), num_envs))
    loop = jax.jit(lambda timestep, batches: jax.lax.scan(scan_step, timestep, batches))
    batches = jax.device_put(actions)
    return lambda: jax.block_until_ready(loop(first, batches))


def make_navix_loop(num_envs, actions):
    import navix

    env = navix.make(
        "Navix-DoorKey-8x8-v0", max_steps=64, observation_fn=navix.observations.symbolic_first_person
    )
    return make_scan_loop(env.reset, env.step, num_envs, actions)


def make_xminigrid_loop(num_envs, actions):
    import xminigrid
    from xminigrid.wrappers import GymAutoResetWrapper

    env, params = xminigrid.make("MiniGrid-DoorKey-8x8")
    env, params = GymAutoResetWrapper(env), params.replace(max_steps=64)
    return make_scan_loop(
        lambda key: env.reset(params, key), lambda t, a: env.step(params, t, a), num_envs, actions
    )


def make_fairgrid_jax_loop(num_envs, actions):
    import fairgrid

    env = fairgrid.make_jax("doorkey-8x8", autoreset_mode="same_step")
    return make_scan_loop(
        lambda key: env.step(env.reset(key)[0], 0),
        lambda carry, action: env.step(carry[0], action),
        num_envs,
        np.minimum(actions, 4),
    )


def make_fairgrid_torch_loop(num_envs, actions, device="cpu", is_compiled=False):
    import torch

    import fairgrid

    env = fairgrid.make_torch("doorkey-8x8", device=device)
    step = torch.compile(env.step, fullgraph=True) if is_compiled else env.step
    first, _ = env.reset(num_envs, seed=0)
    batches = torch.as_tensor(np.minimum(actions, 4), device=device).unbind()

    def run():
        state = first
        for batch in batches:
            state, _ = step(state, batch)

    return run


def sample_actions(step_count, num_envs):
    return np.random.default_rng(0).choice(np.int32([0, 1, 2, 3, 5]), (step_count, num_envs))


def measure_rate(loop, num_envs):
    actions = sample_actions(STEPS[num_envs], num_envs)
    run, best = loop(num_envs, actions), 0
    for _ in range(4):  # the first also compiles
        start = time.perf_counter()
        run()
        best = max(best, actions.size / (time.perf_counter() - start))
    return best


if __name__ == "__main__":
    loops = {"envpool": make_envpool_loop, "navix": make_navix_loop, "xminigrid": make_xminigrid_loop}
    loops |= {"jax": make_fairgrid_jax_loop, "torch": make_fairgrid_torch_loop}
    print(json.dumps({num_envs: measure_rate(loops[sys.argv[1]], num_envs) for num_envs in STEPS}))
