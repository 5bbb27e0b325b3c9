"""Collisions between the ball and the walls, in 2D. Lengths are in cells, and y increases southwards."""

import math

import numpy as np

from fairgrid.worlds.compiled import compile_inline


@compile_inline
def resolve_wall_collisions(walls: np.ndarray, x: float, y: float, radius: float) -> tuple[float, float, int]:
    """Push the ball out of the nonzero cells of `walls`; return its position and the contact count."""
    # Clamping keeps every index in bounds for any state.
    x, y, contacts = min(max(x, 0.5), len(walls) - 1.5), min(max(y, 0.5), len(walls) - 1.5), 0
    for row in range(int(y + 0.5 - radius), int(y + 0.5 + radius) + 1):
        for column in range(int(x + 0.5 - radius), int(x + 0.5 + radius) + 1):
            if walls[row, column]:
                dx = x - min(max(x, column - 0.5), column + 0.5)
                dy = y - min(max(y, row - 0.5), row + 0.5)
                distance = math.sqrt(dx * dx + dy * dy)
                if 0 < distance < radius:
                    x, y = x + dx * (radius / distance - 1), y + dy * (radius / distance - 1)
                    contacts += 1
    return x, y, contacts
