"""Print the steps per second of Farama's MiniGrid, with the view and with 448-pixel frames, as JSON."""

import json
import sys
import time

import gymnasium
import numpy as np
from minigrid.wrappers import RGBImgObsWrapper


def measure_rate(env, steps, actions=(0, 1, 2, 3, 5)):
    sampled_actions = np.random.default_rng(0).choice(actions, steps).tolist()
    env.reset(seed=0)
    best = 0
    for _ in range(4):
        start = time.perf_counter()
        for action in sampled_actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        best = max(best, steps / (time.perf_counter() - start))
    return best


def make_doorkey():
    return gymnasium.make("MiniGrid-DoorKey-8x8-v0", max_steps=64, highlight=False).unwrapped


if __name__ == "__main__":
    if sys.argv[1:] == ["first-frame"]:
        RGBImgObsWrapper(make_doorkey(), tile_size=56).reset(seed=0)
    else:
        print(
            json.dumps(
                {
                    "view": measure_rate(make_doorkey(), 10_000),
                    "rgb": measure_rate(RGBImgObsWrapper(make_doorkey(), tile_size=56), 500),
                }
            )
        )
