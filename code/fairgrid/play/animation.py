"""GIF rendering of a task's solution."""

import io

import numpy as np
from PIL import Image

from fairgrid.play.env import TaskEnv
from fairgrid.play.expert import iter_expert_steps
from fairgrid.suite.store import Suite

_MAX_PLANNER_STEPS = 200  # for worlds without a solver
_FRAME_MS, _LAST_FRAME_MS = 250, 1200


def _to_palette_image(frame: np.ndarray) -> Image.Image:
    """Convert `frame` to a palette image. Unlike Pillow's quantizer, this is lossless up to 256 colors."""
    colors, indexes = np.unique(frame @ np.array([65536, 256, 1]), return_inverse=True)
    if len(colors) > 256:
        return Image.fromarray(frame).quantize(dither=Image.Dither.NONE)
    image = Image.fromarray(indexes.reshape(frame.shape[:2]).astype(np.uint8))
    image.putpalette((colors[:, None] >> [16, 8, 0]).astype(np.uint8).tobytes())
    return image


def render_solution_gif(suite: Suite, task_id: str) -> bytes:
    """Return a looping GIF of expert play on the task `task_id`."""
    with TaskEnv(suite, observation=suite.world.spec.cheapest_observation) as env:
        env.reset(options={"task_id": task_id})
        frames = [_to_palette_image(env.render())]
        for _ in iter_expert_steps(env.simulator, _MAX_PLANNER_STEPS):
            frames.append(_to_palette_image(env.render()))
    buffer = io.BytesIO()
    durations = [_FRAME_MS] * (len(frames) - 1) + [_LAST_FRAME_MS]
    frames[0].save(buffer, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return buffer.getvalue()
