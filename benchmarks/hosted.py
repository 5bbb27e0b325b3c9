"""Hosted worlds

Each class is stepped bare (`env.unwrapped`, no wrappers) and through `fairgrid.make`, alternately, with the
same random actions from the same initial states. Only the steps are timed, and the best of nine passes is
reported. With `rgb`, the bare class also renders the same frame. The first three classes are those of
tests/custom_worlds.py.

The second table is in states per CPU second, best of two passes. It calls `Oracle.q_values` on each state of
30 random steps in each of 8 tasks. A new oracle first enumerates every reachable state. The limit counts only
the calls of the class's `step` that this needs, without the observation: one per state and action, and one
more to check the last step before the time limit.
"""

import contextlib
import io
import random
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
from minigrid.envs import DoorKeyEnv
from timing import print_section, print_table

import fairgrid
from fairgrid.worlds.grid.native import disable_observations

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import custom_worlds

WORLDS = {
    "a bonus for the key": custom_worlds.KeyBonus,
    "an inventory and its own drawing": custom_worlds.Inventory,
    "draws from `random` and `numpy.random`": custom_worlds.Wanderers,
    "Dynamic-Obstacles-8x8": "MiniGrid-Dynamic-Obstacles-8x8-v0",
}


class CostlyDoorKey(DoorKeyEnv):
    def __init__(self):
        super().__init__(size=6, max_steps=64)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - 0.01, *rest


ORACLE_WORLDS = dict(list(WORLDS.items())[:2]) | {"DoorKey-6x6 with a step cost": CostlyDoorKey}


def measure_step_time(reset, step, actions):
    """Return the mean microseconds per step, excluding resets."""
    elapsed, remaining_actions, episode = 0.0, iter(actions), 0
    while True:
        reset(episode)
        start = time.perf_counter()
        for action in remaining_actions:
            if any(step(action)[2:4]):
                break
        else:
            return (elapsed + time.perf_counter() - start) / len(actions) * 1e6
        elapsed, episode = elapsed + time.perf_counter() - start, episode + 1


def compare_step_times(env, suite, observation, steps):
    bare_env = gymnasium.make(env).unwrapped if isinstance(env, str) else env()
    hosted_env, tile_size = fairgrid.make(suite, observation=observation), suite.world.config["tile_size"]
    seeds = [task.metadata["seed"] for task in suite["train"]]
    actions = random.Random(0).choices(range(bare_env.action_space.n), k=steps)

    def step_and_draw(action):
        result = bare_env.step(action)
        bare_env.get_frame(highlight=False, tile_size=tile_size)
        return result

    interfaces = [
        (
            lambda n: bare_env.reset(seed=seeds[n % len(seeds)]),
            step_and_draw if observation == "rgb" else bare_env.step,
        ),
        (lambda n: hosted_env.reset(options={"index": n % len(seeds)}), hosted_env.step),
    ]
    passes = [[measure_step_time(*interface, actions) for interface in interfaces] for _ in range(9)]
    bare, hosted = map(min, zip(*passes, strict=True))
    return observation, f"{bare:,.0f}", f"{hosted:,.0f}", f"{hosted / bare:.2f}×"


def sample_states(suite):
    env, rng, states = fairgrid.make(suite, observation="view"), random.Random(0), []
    for index in range(len(suite["train"])):
        env.reset(options={"index": index})
        for _ in range(30):
            states.append(env.get_state())
            if any(env.step(rng.randrange(env.action_space.n))[2:4]):
                break
    return states


def measure_cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def measure_search_floor(env_class, suite):
    """Return the CPU seconds of as many bare steps as enumerating the states of `suite` needs."""
    graph, env = suite.world.solver.build_graph(suite["train"].states), env_class()
    actions = random.Random(0).choices(range(env.action_space.n), k=5000)
    env.reset(seed=0)
    with disable_observations(env):
        step_seconds = measure_cpu_seconds(lambda: [env.step(action) for action in actions]) / len(actions)
    return 2 * int((graph.outcome == 0).sum()) * env.action_space.n * step_seconds


def measure_oracle_rates(env_class, suite):
    states = sample_states(suite)

    def query_each_state(oracle):
        return [oracle.q_values(state) for state in states]

    fairgrid.Oracle(suite).q_values(states[0])  # loads the kernels
    passes = []
    for _ in range(2):
        oracle = fairgrid.Oracle(suite.directory, env=env_class)
        search_seconds = measure_cpu_seconds(oracle.batch, suite["train"].states)
        query_seconds = measure_cpu_seconds(query_each_state, oracle)
        passes.append((query_seconds, search_seconds + query_seconds, measure_search_floor(env_class, suite)))
    return [f"{len(states) / min(durations):,.0f}" for durations in zip(*passes, strict=True)]


def iter_suites(worlds, seed_count):
    for name, env in worlds.items():
        with tempfile.TemporaryDirectory() as directory:
            with contextlib.redirect_stderr(io.StringIO()):
                suite = fairgrid.build_suite(directory, env, seeds=range(seed_count), validation=0, workers=1)
            yield name, env, suite


def iter_step_rows():
    for name, env, suite in iter_suites(WORLDS, 16):
        yield name, *compare_step_times(env, suite, "view", 2000)
        yield name, *compare_step_times(env, suite, "rgb", 100)


def print_oracle_table():
    print_table(
        ["World", "`q_values`, tasks enumerated", "Including the enumeration", "Limit of that"],
        ([name, *measure_oracle_rates(env, suite)] for name, env, suite in iter_suites(ORACLE_WORLDS, 8)),
    )


if __name__ == "__main__":
    print_section(__doc__)
    print_table(
        ["World", "Observation", "Bare, µs a step", "Hosted, µs a step", "Hosted over bare"], iter_step_rows()
    )
    print_oracle_table()
