"""Print envpool's steps per second on the BabyAI ids in argv, as JSON. babyai.py runs it in a venv."""

import json
import sys

import envpool
import numpy as np
from timing import measure_best_seconds

NUM_ENVS, STEPS = 1024, 128


def measure_rate(name):
    envs = envpool.make_gymnasium(name, num_envs=NUM_ENVS)
    envs.reset()
    batches = np.random.default_rng(0).integers(6, size=(STEPS, NUM_ENVS), dtype=np.int32)
    seconds = measure_best_seconds(lambda: [envs.step(batch) and None for batch in batches], 4)
    return NUM_ENVS * STEPS / seconds


print(json.dumps({name: measure_rate(name) for name in sys.argv[1:]}))
