"""The constants and coordinate systems of Memory Maze.

A maze of size n has (n + 2)² cells, including its outer wall. A cell (x, y) counts columns from the west and
rows from the north. MuJoCo's coordinates are metres east and north of the center of the maze.
"""

import functools
from typing import NamedTuple

import numpy as np

from fairgrid.worlds.base import SUCCESS, TRUNCATED


class SizeSpec(NamedTuple):
    """Upstream's parameters and published scores for one maze size."""

    landmark_count: int
    max_steps: int
    max_rooms: int
    max_room_side: int
    human_score: float  # the mean scores that upstream published
    oracle_score: float


SIZES = {
    9: SizeSpec(3, 1000, 6, 5, 26.4, 34.8),
    11: SizeSpec(4, 2000, 6, 5, 44.3, 58.0),
    13: SizeSpec(5, 3000, 6, 5, 55.5, 74.5),
    15: SizeSpec(6, 4000, 9, 3, 67.7, 87.7),
}

# Action -> the controls of the (roll, steer) motors.
CONTROLS = {
    "noop": (0.0, 0.0),
    "forward": (-1.0, 0.0),
    "left": (0.0, -1.0),
    "right": (0.0, 1.0),
    "forward_left": (-1.0, -1.0),
    "forward_right": (-1.0, 1.0),
}
ACTIONS = tuple(CONTROLS)
CONTROLS_BY_INDEX = (*CONTROLS.values(), CONTROLS["noop"])  # the last is an invalid reply's

# In upstream's order. Channels range from 0 to COLOR_SCALE.
COLORS = {
    "red": (170, 38, 30),
    "green": (99, 170, 88),
    "blue": (39, 140, 217),
    "purple": (93, 105, 199),
    "yellow": (220, 193, 59),
    "salmon": (220, 128, 107),
}
COLOR_SCALE = 220

WALL_TEXTURES = ("blue", "cerise", "green_bright", "green", "purple", "red_bright", "red", "yellow")
WALL, CORRIDOR = "#", "."  # any other cell is a capital letter that names its room
BLOCKS_PER_SIDE = 3  # the walls are textured in 3 x 3 blocks

CELL_SIZE = 2.0  # metres
BALL_RADIUS = 0.2
LANDMARK_RADIUS = 0.6
TIMESTEP = 0.005  # seconds of one physics substep
SUBSTEPS = 50  # in one action, at upstream's 4 Hz
MAX_SUBSTEPS = 200
MAX_STEPS = 1_000_000


def get_env_id(size: int) -> str:
    """Return the env id of the `size` maze."""
    return f"memory-maze-{size}x{size}"


def compute_episode_fraction(size: int, steps: int, substeps: int) -> float:
    """Return the duration of `steps` as a fraction of the episode duration of the published scores."""
    return steps * substeps / (SIZES[size].max_steps * SUBSTEPS)


def compute_outcome(size: int, step_count: int, max_steps: int, substeps: int, score: int) -> int:
    """Return the outcome bits. Upstream defines no success; here it is reaching the human mean score."""
    if step_count < max_steps:
        return 0  # only the time limit ends an episode
    threshold = SIZES[size].human_score * compute_episode_fraction(size, max_steps, substeps)
    return TRUNCATED | SUCCESS * (score >= threshold)


def to_metres(size: int, x: float, y: float) -> tuple[float, float]:
    """Convert cell coordinates to MuJoCo's (east, north)."""
    center = (size + 1) / 2
    return (x - center) * CELL_SIZE, -(y - center) * CELL_SIZE


def to_cells(size: int, east: float, north: float) -> tuple[float, float]:
    """Invert `to_metres`. The center of a cell has integer coordinates."""
    center = (size + 1) / 2
    return center + east / CELL_SIZE, center - north / CELL_SIZE


@functools.cache
def get_texture_blocks(size: int) -> np.ndarray:
    """Return each cell's index into a state's `wall_textures`, as [y, x]."""
    edges = [block * (size + 2) // BLOCKS_PER_SIDE for block in range(1, BLOCKS_PER_SIDE)]
    band = np.searchsorted(edges, np.arange(size + 2), side="right")
    return BLOCKS_PER_SIDE * band[:, None] + band
