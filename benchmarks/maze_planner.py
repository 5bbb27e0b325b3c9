"""The planner's Memory Maze scores in both engines.

`python benchmarks/maze_planner.py [EPISODES]` plays a full episode of that many validation tasks per size.
"""

import sys

import numpy as np
from scipy import stats
from timing import print_table

import fairgrid
from fairgrid.worlds.maze.rules import SIZES, get_env_id


def play_episode(env, index):
    """Return the planner's score on the task at `index`."""
    env.reset(options={"index": index})
    while not env.step(env.world.plan(env.get_state()))[3]:
        pass
    return env.get_state()["score"]


def format_interval(values, sign=""):
    low, high = stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))
    return f"{np.mean(values):{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})"


def measure_size(size, episodes):
    envs = [
        fairgrid.make(get_env_id(size), "validation", "target", engine=name) for name in ("mujoco", "fast")
    ]
    mujoco_scores, fast_scores = ([play_episode(env, task) for task in range(episodes)] for env in envs)
    return (
        f"{size}x{size}",
        format_interval(mujoco_scores),
        SIZES[size].human_score,
        SIZES[size].oracle_score,
        format_interval(100 * np.subtract(fast_scores, mujoco_scores) / np.mean(mujoco_scores), "+"),
    )


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 12
    header = "Size", "Planner", "Human", "Oracle", "Fast engine's score, % more"
    print_table(header, [measure_size(size, count) for size in SIZES])
