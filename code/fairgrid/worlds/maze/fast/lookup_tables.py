"""Lookup tables that all images share: the rays of upstream's camera, the sky, and the mipmaps."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fairgrid.worlds.maze.fast import textures
from fairgrid.worlds.maze.fast.packing import TEXTURES

PITCH = math.atan(0.1)  # the camera's downward tilt, in radians
MAX_MIP_LEVEL = 8  # the largest mipmap has 2**8 texels per side
RAYS_PER_PIXEL = 3
_TAN_HALF_FOV = math.tan(math.radians(40))
_SKY_COLOR = np.array([0.4, 0.6, 0.8])


class RayTables(NamedTuple):
    """Slopes per unit of horizontal forward distance. Walls are vertical, so all rows share the rays."""

    vertical_slopes: np.ndarray  # [row]: the slope upwards
    horizontal_slopes: np.ndarray  # [row, column]: the slope to the right
    ray_indexes: np.ndarray  # [row, column]: the nearest entry of `ray_slopes`
    ray_slopes: np.ndarray  # [ray]: the slope to the right
    sky: np.ndarray  # [row, column]: a packed color
    pixel_slope: float  # the difference in slope between adjacent pixels


def pack_colors(colors: np.ndarray) -> np.ndarray:
    """Pack RGB `colors` into uint32, with red in the lowest byte."""
    return (np.round(colors) @ [1, 1 << 8, 1 << 16]).astype(np.uint32)


@functools.cache
def build_ray_tables(resolution: int) -> RayTables:
    """Return the tables for square images with `resolution` pixels per side."""
    offsets = ((np.arange(resolution) + 0.5) * 2 / resolution - 1) * _TAN_HALF_FOV
    forward = math.cos(PITCH) - offsets * math.sin(PITCH)
    vertical_slopes = (-offsets * math.cos(PITCH) - math.sin(PITCH)) / forward
    horizontal_slopes = offsets / forward[:, None]
    ray_slopes = np.linspace(horizontal_slopes.min(), horizontal_slopes.max(), RAYS_PER_PIXEL * resolution)
    ray_spacing = ray_slopes[1] - ray_slopes[0]
    ray_indexes = np.round((horizontal_slopes - ray_slopes[0]) / ray_spacing).astype(np.uint16)
    elevation = np.arctan2(vertical_slopes[:, None], np.hypot(1, horizontal_slopes)) / (math.pi / 2)
    brightness = 0.5 + elevation / np.sqrt(2 + 2 * elevation**2)  # MuJoCo's gradient
    sky = pack_colors(255 * brightness[..., None] * _SKY_COLOR)
    return RayTables(
        vertical_slopes, horizontal_slopes, ray_indexes, ray_slopes, sky, 2 * _TAN_HALF_FOV / resolution
    )


@functools.cache
def build_mipmaps(protocol_version: int) -> np.ndarray:
    """Return packed colors as [texture, index]. The level with n texels per side starts at index n * n."""
    images = textures.load_labmaze_textures() if protocol_version == 1 else textures.generate_textures()
    table = np.zeros((len(TEXTURES), 2 * 4**MAX_MIP_LEVEL), np.uint32)
    for row, name in zip(table, TEXTURES, strict=True):
        image = images[name]
        for level in range(MAX_MIP_LEVEL, -1, -1):
            image = image.reduce(image.width >> level)
            row[4**level : 2 * 4**level] = pack_colors(np.asarray(image)).ravel()
    return table
