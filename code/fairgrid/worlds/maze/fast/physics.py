"""The ball's dynamics, modeled as a wheel that does not slip. The constants are fitted to MuJoCo's ball."""

import math

import numpy as np

from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.maze import rules
from fairgrid.worlds.maze.collision import resolve_wall_collisions
from fairgrid.worlds.maze.fast import packing
from fairgrid.worlds.maze.fast.packing import EAST, HIDDEN, LANDMARKS, NORTH, ROLL_RATE, STEER, STEER_RATE

_MAX_ROLL_RATE, _MAX_STEER_RATE = 10.0, 1.27  # radians per second
_ROLL_LAG, _STEER_LAG = 0.19, 0.052  # seconds
# Wall friction slows the ball and turns it towards the wall. Both are per metre of penetration.
_WALL_DAMPING, _WALL_TORQUE = 300.0, 2.5
_SUBSTEPS_PER_UPDATE = 5  # too few for the ball's center to enter a wall at top speed
_RADIUS = rules.BALL_RADIUS / rules.CELL_SIZE
# The horizontal distance at contact, in cells. A landmark's center is at floor level, and the ball's is one
# radius higher.
_CENTER_DISTANCE = rules.LANDMARK_RADIUS + rules.BALL_RADIUS
_TOUCH_DISTANCE = math.sqrt(_CENTER_DISTANCE**2 - rules.BALL_RADIUS**2) / rules.CELL_SIZE


@compile_inline
def _integrate_ball(
    ball: np.ndarray, walls: np.ndarray, control: np.ndarray, seconds: float
) -> tuple[float, float]:
    """Integrate `ball` over `seconds`, and return its position in cells."""
    roll, steer, center = ball[ROLL_RATE], ball[STEER_RATE], (len(walls) - 1) / 2
    ball[ROLL_RATE] += (-control[0] * _MAX_ROLL_RATE - roll) * -math.expm1(-seconds / _ROLL_LAG)
    ball[STEER_RATE] += (control[1] * _MAX_STEER_RATE - steer) * -math.expm1(-seconds / _STEER_LAG)
    roll_delta, steer_delta = (roll + ball[ROLL_RATE]) / 2 * seconds, (steer + ball[STEER_RATE]) / 2 * seconds
    forward_x, forward_y = math.cos(ball[STEER] + steer_delta / 2), math.sin(ball[STEER] + steer_delta / 2)
    ball[packing.ROLL] += roll_delta
    ball[STEER] += steer_delta

    from_x, from_y = center + ball[EAST] / rules.CELL_SIZE, center - ball[NORTH] / rules.CELL_SIZE
    to_x, to_y = from_x + roll_delta * _RADIUS * forward_x, from_y + roll_delta * _RADIUS * forward_y
    if walls[int(to_y + 0.5), int(to_x + 0.5)]:  # possible only from a user-written state
        to_x, to_y = from_x, from_y
    x, y, contacts = resolve_wall_collisions(walls, to_x, to_y, _RADIUS)
    if contacts:
        push_x, push_y = (x - to_x) * rules.CELL_SIZE, (y - to_y) * rules.CELL_SIZE
        ball[ROLL_RATE] *= math.exp(-_WALL_DAMPING * math.sqrt(push_x * push_x + push_y * push_y))
        ball[STEER] += _WALL_TORQUE * (forward_y * push_x - forward_x * push_y)
    ball[EAST], ball[NORTH] = (x - center) * rules.CELL_SIZE, (center - y) * rules.CELL_SIZE
    return x, y


@compile_kernel
def step_slots(
    start: int,
    stop: int,
    heads: np.ndarray,
    balls: np.ndarray,
    planes: np.ndarray,
    controls: np.ndarray,
    active: np.ndarray,
    touched: np.ndarray,
) -> None:
    """Step the `active` slots, and set a bit in `touched` for each landmark that they touch."""
    for slot in range(start, stop):
        head, ball, touched[slot] = heads[slot], balls[slot], 0
        if not active[slot]:
            continue
        for substep in range(0, head[packing.SUBSTEPS], _SUBSTEPS_PER_UPDATE):
            seconds = min(_SUBSTEPS_PER_UPDATE, head[packing.SUBSTEPS] - substep) * rules.TIMESTEP
            x, y = _integrate_ball(ball, planes[slot, 0], controls[slot], seconds)
            for index in range(head[packing.LANDMARK_COUNT]):
                dx, dy = x - head[LANDMARKS + 3 * index], y - head[LANDMARKS + 3 * index + 1]
                touched[slot] |= (dx * dx + dy * dy < _TOUCH_DISTANCE**2) << index
        if head[HIDDEN] >= 0:
            touched[slot] |= 1 << head[HIDDEN]
        head[HIDDEN] = -1
        head[packing.STEP_COUNT] += 1
        speed = ball[ROLL_RATE] * rules.BALL_RADIUS
        ball[packing.EAST_RATE] = speed * math.cos(ball[STEER])
        ball[packing.NORTH_RATE] = -speed * math.sin(ball[STEER])
        ball[packing.UP] = ball[packing.UP_RATE] = 0.0
