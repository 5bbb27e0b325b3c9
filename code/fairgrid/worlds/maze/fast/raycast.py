"""First-person rendering by ray casting. Lengths are in cells, and y increases southwards."""

import math

import numpy as np

from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.maze import rules
from fairgrid.worlds.maze.fast.lookup_tables import MAX_MIP_LEVEL, PITCH, RayTables, pack_colors
from fairgrid.worlds.maze.fast.packing import EAST, HIDDEN, LANDMARK_COUNT, LANDMARKS, NORTH, STEER, TARGET
from fairgrid.worlds.maze.observations import get_border_color

_EYE_OFFSET, _EYE_HEIGHT, _WALL_HEIGHT = (metres / rules.CELL_SIZE for metres in (0.15, 0.9, 1.5))
_LANDMARK_RADIUS = rules.LANDMARK_RADIUS / rules.CELL_SIZE
_AMBIENT, _HEADLIGHT = 0.3, 0.6  # the headlight shines along the camera's axis
_LIGHT_FORWARD, _LIGHT_DOWN = math.cos(PITCH), math.sin(PITCH)
_LANDMARK_COLORS = pack_colors(np.array(list(rules.COLORS.values())) * 255 / rules.COLOR_SCALE)
_BORDER_COLORS = pack_colors(np.array([get_border_color(name) for name in rules.COLORS]))
HIT_FIELDS = 4  # per ray: texel column offset, mipmap size, light intensity, texture index

_Pose = tuple[float, float, float, float]  # x, y and the unit forward vector


@compile_inline
def _compute_light(cosine: float) -> int:
    """Return the intensity (0 to 256) for the `cosine` between a normal and the light direction."""
    return int(256 * (_AMBIENT + _HEADLIGHT * max(cosine, 0.0)))


@compile_inline
def _shade_color(color: int, light: int) -> int:
    """Multiply the packed RGB `color` by `light` / 256."""
    return (
        (color & 0xFF00FF) * light + 0x800080 & 0xFF00FF00 | (color & 0xFF00) * light + 0x8000 & 0xFF0000
    ) >> 8


@compile_inline
def _select_mip_size(footprint: float) -> int:
    """Return the size of the mipmap level whose texels are about as wide as a pixel's `footprint`."""
    mip_size = 1 << MAX_MIP_LEVEL
    while mip_size > 1 and mip_size * footprint > 1.0:
        mip_size >>= 1
    return mip_size


@compile_inline
def _cast_rays(
    walls: np.ndarray, eye: _Pose, tables: RayTables, depths: np.ndarray, hits: np.ndarray
) -> None:
    """Trace each ray to the first wall by grid traversal (DDA), and fill `depths` and `hits`."""
    x, y, forward_x, forward_y = eye
    for ray in range(len(tables.ray_slopes)):
        slope = tables.ray_slopes[ray]
        dx, dy = forward_x - slope * forward_y, forward_y + slope * forward_x
        column, row = int(x), int(y)
        span_x, span_y = 1 / max(abs(dx), 1e-9), 1 / max(abs(dy), 1e-9)
        step_x, step_y = 1 if dx > 0 else -1, 1 if dy > 0 else -1
        next_x, next_y = abs(column + (dx > 0) - x) * span_x, abs(row + (dy > 0) - y) * span_y
        depth, hit_x_face = 1e-3, True
        while not walls[np.uint64(row), np.uint64(column)]:  # the outer wall ends every ray
            hit_x_face = next_x < next_y
            if hit_x_face:
                depth, next_x, column = next_x, next_x + span_x, column + step_x
            else:
                depth, next_y, row = next_y, next_y + span_y, row + step_y
        wall_offset = step_x * (y + depth * dy) if hit_x_face else -step_y * (x + depth * dx)
        mip_size = _select_mip_size(depth * tables.pixel_slope * max(span_x if hit_x_face else span_y, 1.0))
        depths[ray], hit = depth, hits[ray]
        hit[0], hit[1] = mip_size * mip_size + (int((wall_offset + 64) * mip_size) & mip_size - 1), mip_size
        hit[2] = _compute_light(_LIGHT_FORWARD * (step_x * forward_x if hit_x_face else step_y * forward_y))
        hit[3] = walls[row, column]


@compile_inline
def _draw_maze(
    floors: np.ndarray,
    eye: _Pose,
    tables: RayTables,
    mipmaps: np.ndarray,
    depths: np.ndarray,
    hits: np.ndarray,
    colors: np.ndarray,
) -> None:
    x, y, forward_x, forward_y = eye
    floor_light = _compute_light(_LIGHT_DOWN)
    for row in range(len(colors)):
        rise = tables.vertical_slopes[row]
        floor_depth = -_EYE_HEIGHT / rise if rise < 0 else math.inf  # where this row meets the floor
        floor_size = _select_mip_size(tables.pixel_slope * floor_depth * max(floor_depth / _EYE_HEIGHT, 1.0))
        for column in range(len(colors)):
            ray = np.uint64(tables.ray_indexes[row, column])
            depth = depths[ray]
            below_top = _WALL_HEIGHT - _EYE_HEIGHT - rise * depth
            if depth > floor_depth:
                slope = tables.horizontal_slopes[row, column]
                u = int((x + floor_depth * (forward_x - slope * forward_y)) * floor_size)
                v = int((y + floor_depth * (forward_y + slope * forward_x)) * floor_size)
                last, divisor = np.uint64(len(floors) - 1), np.uint64(floor_size)
                texture = floors[min(np.uint64(v) // divisor, last), min(np.uint64(u) // divisor, last)]
                texel_index = (floor_size + (v & floor_size - 1)) * floor_size + (u & floor_size - 1)
                colors[row, column] = _shade_color(mipmaps[texture, np.uint64(texel_index)], floor_light)
            elif below_top < 0:
                colors[row, column] = tables.sky[row, column]
            else:
                mip_size = hits[ray, 1]
                texel_index = hits[ray, 0] + (int(below_top * mip_size) & mip_size - 1) * mip_size
                texel = mipmaps[np.uint64(hits[ray, 3]), np.uint64(texel_index)]
                colors[row, column] = _shade_color(texel, hits[ray, 2])


@compile_inline
def _draw_landmark(
    forward: float, right: float, color: int, tables: RayTables, depths: np.ndarray, colors: np.ndarray
) -> None:
    """Draw a hemisphere on the floor, at the offsets `forward` and `right` from the eye."""
    c = forward * forward + right * right + _EYE_HEIGHT**2 - _LANDMARK_RADIUS**2
    near, far = max(forward - _LANDMARK_RADIUS, 1e-3), forward + _LANDMARK_RADIUS
    for row in range(len(colors)):
        rise = tables.vertical_slopes[row]
        if _EYE_HEIGHT + rise * near < 0 or _EYE_HEIGHT + rise * far > _LANDMARK_RADIUS:
            continue
        for column in range(len(colors)):
            slope = tables.horizontal_slopes[row, column]
            a, half_b = 1 + slope * slope + rise * rise, forward + slope * right - rise * _EYE_HEIGHT
            # Ray-sphere intersection: a * depth**2 - 2 * half_b * depth + c = 0.
            discriminant = half_b * half_b - a * c
            if discriminant > 0:
                depth = (half_b - math.sqrt(discriminant)) / a
                height = _EYE_HEIGHT + rise * depth
                if height >= 0 and 0 < depth < depths[tables.ray_indexes[row, column]]:
                    cosine = ((forward - depth) * _LIGHT_FORWARD + height * _LIGHT_DOWN) / _LANDMARK_RADIUS
                    colors[row, column] = _shade_color(color, _compute_light(cosine))


@compile_inline
def _draw_landmarks(
    head: np.ndarray, eye: _Pose, tables: RayTables, depths: np.ndarray, colors: np.ndarray
) -> None:
    """Draw the landmarks back to front, so that nearer ones occlude farther ones."""
    x, y, forward_x, forward_y = eye
    pending = (1 << head[LANDMARK_COUNT]) - 1 - (1 << head[HIDDEN] if head[HIDDEN] >= 0 else 0)
    while pending:
        farthest, forward, right = 0, -math.inf, 0.0
        for index in range(head[LANDMARK_COUNT]):
            dx, dy = head[LANDMARKS + 3 * index] + 0.5 - x, head[LANDMARKS + 3 * index + 1] + 0.5 - y
            if pending >> index & 1 and dx * forward_x + dy * forward_y > forward:
                farthest = index
                forward, right = dx * forward_x + dy * forward_y, dy * forward_x - dx * forward_y
        pending -= 1 << farthest
        view_half_width = (forward + _LANDMARK_RADIUS) * tables.ray_slopes[-1]
        if abs(right) - _LANDMARK_RADIUS < view_half_width and forward > -_LANDMARK_RADIUS:
            color = _LANDMARK_COLORS[head[LANDMARKS + 3 * farthest + 2]]
            _draw_landmark(forward, right, color, tables, depths, colors)


@compile_kernel
def render_slots(
    start: int,
    stop: int,
    heads: np.ndarray,
    balls: np.ndarray,
    planes: np.ndarray,
    tables: RayTables,
    mipmaps: np.ndarray,
    border: int,
    images: np.ndarray,
    depths: np.ndarray,
    hits: np.ndarray,
    colors: np.ndarray,
) -> None:
    """Render slots `start` to `stop` into `images`.

    Three arrays are scratch buffers: `depths` [rays], `hits` [rays, HIT_FIELDS] and `colors` [row, column].
    """
    for slot in range(start, stop):
        head, ball, walls = heads[slot], balls[slot], planes[slot, 0]
        forward_x, forward_y = math.cos(ball[STEER]), math.sin(ball[STEER])
        # In these coordinates, cell corners are at integers.
        x = len(walls) / 2 + ball[EAST] / rules.CELL_SIZE + _EYE_OFFSET * forward_x
        y = len(walls) / 2 - ball[NORTH] / rules.CELL_SIZE + _EYE_OFFSET * forward_y
        eye = x, y, forward_x, forward_y
        _cast_rays(walls, eye, tables, depths, hits)
        _draw_maze(planes[slot, 1], eye, tables, mipmaps, depths, hits, colors)
        _draw_landmarks(head, eye, tables, depths, colors)
        target_color, size = _BORDER_COLORS[head[LANDMARKS + 3 * head[TARGET] + 2]], len(colors)
        for row in range(size):
            scanline, is_border_row = images[slot, row], min(row, size - 1 - row) < border
            for column in range(size):
                color = (
                    target_color
                    if is_border_row | (min(column, size - 1 - column) < border)
                    else colors[row, column]
                )
                scanline[column, 0], scanline[column, 1], scanline[column, 2] = color, color >> 8, color >> 16
