"""RoboCourier

The baseline implements the rules in plain Python. Actions are random, and resets are included. A single env
is no faster, because the call overhead of the compiled step equals the cost of the whole Python step. A
vector step has a fixed overhead of a few microseconds.
"""

import sys
from pathlib import Path

import numpy as np
from timing import measure_best_seconds, print_section, print_table

import fairgrid
from robocourier import make_env

sys.path.append(str(Path(__file__).parents[1] / "tests/worlds/courier"))
from reference import ReferenceCourier, restore_reference


def measure_single_rate(env):
    actions = np.random.default_rng(0).integers(4, size=20_000).tolist()

    def play():
        env.reset()
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return len(actions) / measure_best_seconds(play)


def measure_vector_rate(num_envs):
    envs = fairgrid.make_vec("robocourier", num_envs)
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(4, size=(300, num_envs))

    def play():
        for batch in actions:
            envs.step(batch)

    return actions.size / measure_best_seconds(play, 9)


def measure_solve_rate(solve, states):
    return len(states) / measure_best_seconds(lambda: list(map(solve, states)), 3)


def format_row(label, rate, peer_rate):
    return label, f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.1f}×"


suite = fairgrid.load_suite("robocourier")
states = [task.initial_state for task in suite["validation"]]
reference_rate = measure_single_rate(ReferenceCourier())
print_section(__doc__)
print_table(
    ["What", "fairgrid", "Plain Python", "Ratio"],
    [
        format_row("Steps/s, make_env", measure_single_rate(make_env()), reference_rate),
        format_row(
            "Steps/s, fairgrid.make", measure_single_rate(fairgrid.make("robocourier")), reference_rate
        ),
        *(
            format_row(f"Steps/s, {size:,} envs", measure_vector_rate(size), reference_rate)
            for size in (256, 1024, 4096, 16384)
        ),
        format_row(
            "Shortest deliveries/s",
            measure_solve_rate(suite.world.solver.solve, states),
            measure_solve_rate(lambda state: restore_reference(state).solve(), states),
        ),
    ],
)
