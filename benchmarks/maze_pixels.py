"""The mean absolute difference between the fast engine's images and MuJoCo's, at equal states.

`python benchmarks/maze_pixels.py` needs the maze extra. It also writes docs/images/maze-engines.png.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from timing import print_table

import fairgrid
from fairgrid.worlds.maze.rules import SIZES, get_env_id

TASK_COUNT, FRAMES_PER_TASK, STEPS_PER_FRAME = 6, 5, 20
EXAMPLE_INDEXES = (2, 13)


def render_image_pairs(size):
    """Return images as [state, engine, y, x, channel], MuJoCo's first, along the planner's trajectories."""
    mujoco_env, fast_env = (
        fairgrid.make(get_env_id(size), "validation", "target", engine=engine)
        for engine in ("mujoco", "fast")
    )
    pairs = []
    for index in range(TASK_COUNT):
        fast_env.reset(options={"index": index})
        for _ in range(FRAMES_PER_TASK):
            for _ in range(STEPS_PER_FRAME):
                fast_env.step(fast_env.world.plan(fast_env.get_state()))
            mujoco_env.reset(options={"state": fast_env.get_state()})
            pairs.append([mujoco_env.render(), fast_env.render()])
    return np.array(pairs)


if __name__ == "__main__":
    rows, examples = [], []
    for size in SIZES:
        pairs = render_image_pairs(size)
        errors = np.abs(np.diff(pairs.astype(int), axis=1)).mean(axis=(1, 2, 3, 4))
        rows.append((f"{size}x{size}", f"{errors.mean():.1f} (worst {errors.max():.1f})"))
        examples += [np.vstack(pairs[index]) for index in EXAMPLE_INDEXES]
    print_table(("Size", "Pixel error, of 255"), rows)
    figure = Image.fromarray(np.hstack(examples).repeat(2, axis=0).repeat(2, axis=1))
    figure.save(Path(__file__).parents[1] / "docs/images/maze-engines.png")
