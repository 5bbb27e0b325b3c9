"""Between steps

These are a trainer's operations other than stepping, on 1,024 DoorKey envs that are ten random steps into
their episodes. Each rate is in envs per second, and is compared with MiniGrid's single steps. The AVX2 row is
compiled for Haswell processors.
"""

import os
import subprocess
import sys

import numpy as np
from peers import farama
from stepping import format_rate, measure_vector_rate
from timing import measure_best_seconds, print_section, print_table

import fairgrid

SUITE, NUM_ENVS = "doorkey-8x8", 1024
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+fma,+lzcnt,+popcnt"}


def main():
    rng = np.random.default_rng(0)
    envs = fairgrid.make_vec(SUITE, NUM_ENVS, observation="view")
    out = envs.reset(seed=0)[0], *(np.empty(NUM_ENVS, dtype) for dtype in (np.float32, bool, bool))
    for actions in rng.integers(5, size=(10, NUM_ENVS)):
        envs.step(actions)
    shuffled, oracle = rng.permutation(NUM_ENVS), fairgrid.Oracle(SUITE)
    operations = {
        "`snapshot` and `restore`": lambda: envs.restore(envs.snapshot()),
        "The same, into other slots": lambda: envs.restore(envs.snapshot()[shuffled]),
        "`anchors()`": envs.anchors,
        "`get_state()`": envs.get_state,
        "The oracle's values of a snapshot": lambda: oracle.batch(envs.snapshot()),
        "`step` into the caller's arrays": lambda: envs.step(actions, out),
    }
    rates = {}
    for name, operation in operations.items():
        repeats = max(1, int(0.05 / measure_best_seconds(operation, 2)))
        seconds = measure_best_seconds(lambda call=operation, n=repeats: [call() and None for _ in range(n)])
        rates[name] = NUM_ENVS * repeats / seconds
    rates["Vector `text`"] = measure_vector_rate(SUITE, NUM_ENVS, 70, observation="text")
    avx2_output = subprocess.check_output([sys.executable, __file__, "view"], env=os.environ | AVX2)
    rates["Vector `view` with only AVX2"] = float(avx2_output)

    peer_rate = farama.measure_rate(farama.make_doorkey(), 5000)
    print_section(__doc__)
    print_table(
        ["What", "A second", f"Against MiniGrid's step ({format_rate(peer_rate)})"],
        [(name, format_rate(rate), f"{rate / peer_rate:,.1f}×") for name, rate in rates.items()],
    )


if __name__ == "__main__":
    print(measure_vector_rate(SUITE, NUM_ENVS, 260, observation="view")) if sys.argv[1:] else main()
