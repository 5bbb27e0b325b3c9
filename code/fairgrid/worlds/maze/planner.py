"""A privileged policy: beam search over the next actions, with the map and an approximate dynamics model.

It is not optimal, and it does not know later targets. Lengths are in cells and times in seconds, so the top
speed is 1. Angles are clockwise, like the steering joint's.
"""

import math

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.maze import rules
from fairgrid.worlds.maze.collision import resolve_wall_collisions
from fairgrid.worlds.maze.shortest_paths import SUBCELLS, compute_shortest_paths
from fairgrid.worlds.maze.state import get_landmark_cells

# The ball's dynamics, as measured in MuJoCo.
_RADIUS = 0.105
_TURN_RATE = 1.275
_SPEED_LAG, _TURN_LAG = 0.19, 0.05
_TOUCH_DISTANCE = 0.375  # from the center of a landmark
_WALL_DAMPING = 0.6  # the fraction of speed that remains after a substep against a wall

_SUBSTEP_COUNT = 3  # per step, so that the ball's center never enters a wall
_DT = rules.SUBSTEPS * rules.TIMESTEP / _SUBSTEP_COUNT  # seconds per substep
_SPEED_GAIN, _TURN_GAIN = (1 - math.exp(-_DT / lag) for lag in (_SPEED_LAG, _TURN_LAG))

_BEAM_WIDTH, _HORIZON = 24, 10
_REST_SPEED = 0.001
_HEADING_TOLERANCE = 0.5  # the heading error, in radians, that is corrected while moving at negligible cost

_CONTROLS = np.array(list(rules.CONTROLS.values()))
X, Y, ANGLE, SPEED, TURN, FIRST_ACTION, COST = range(7)  # the columns of a node


def plan_action(state: State) -> int:
    """Return the first action of the best action sequence from `state`."""
    cells, landmarks = tuple(state["cells"]), tuple(get_landmark_cells(state))
    walls, points, distances, waypoints = compute_shortest_paths(cells, landmarks)
    target, angle = state["target"], state["qpos"][3]
    east, north, _, turn, _ = state["qvel"]
    speed = min(max((east * math.cos(angle) - north * math.sin(angle)) / rules.CELL_SIZE, -1.0), 1.0)
    beams = np.empty((2, _BEAM_WIDTH + 1, 7))
    beams[0, 0] = (*rules.to_cells(state["size"], *state["qpos"][:2]), angle, speed, turn, 0, 0)
    # An untouched landmark within _TOUCH_DISTANCE is a raised one, which requires a closer approach.
    distance = math.dist(beams[0, 0, :2], points[target])
    goal_radius = _TOUCH_DISTANCE if distance > _TOUCH_DISTANCE else distance / 2
    action = _run_beam_search(beams, walls, points, distances[target], waypoints[target], target, goal_radius)
    # At rest on a waypoint, the search can alternate between left and right turns indefinitely.
    roll_control, steer_control = _CONTROLS[action]
    is_oscillating = abs(speed) < _REST_SPEED and not roll_control and steer_control * turn < -_TURN_RATE / 2
    return rules.ACTIONS.index("forward") if is_oscillating else action


@compile_kernel
def _run_beam_search(
    beams: np.ndarray,
    walls: np.ndarray,
    points: np.ndarray,
    distances: np.ndarray,
    waypoints: np.ndarray,
    target: int,
    goal_radius: float,
) -> int:
    """Return the first action of the best sequence. Beams are sorted by cost; the last row is scratch."""
    parent_count = 1
    for depth in range(_HORIZON):
        parents, children, count = beams[depth % 2], beams[1 - depth % 2], 0
        child = children[_BEAM_WIDTH]
        for parent in range(parent_count):
            for action in range(1, len(_CONTROLS)):  # "noop" never helps
                _copy_node(child, parents[parent])
                if depth == 0:
                    child[FIRST_ACTION] = action
                child[COST] = _step_node(child, action, walls, points[target], goal_radius)
                if child[COST] >= 0:
                    child[COST] = _estimate_cost_to_go(child, points, distances, waypoints)
                count = _insert_node(children, count)
        parent_count = count
        if children[0, COST] < 0:
            break
    return int(children[0, FIRST_ACTION])


@compile_inline
def _step_node(
    node: np.ndarray, action: int, walls: np.ndarray, goal: np.ndarray, goal_radius: float
) -> float:
    """Step `node` in place. Return 0, or if it touches `goal` a negative cost: the earlier, the lower."""
    for substep in range(_SUBSTEP_COUNT):
        speed, turn = node[SPEED], node[TURN]
        node[SPEED] += (-_CONTROLS[action, 0] - speed) * _SPEED_GAIN
        node[TURN] += (_CONTROLS[action, 1] * _TURN_RATE - turn) * _TURN_GAIN
        displacement, rotation = (speed + node[SPEED]) / 2 * _DT, (turn + node[TURN]) / 2 * _DT
        node[X] += displacement * math.cos(node[ANGLE] + rotation / 2)
        node[Y] += displacement * math.sin(node[ANGLE] + rotation / 2)
        node[ANGLE] += rotation
        node[X], node[Y], contacts = resolve_wall_collisions(walls, node[X], node[Y], _RADIUS)
        for _ in range(contacts):
            node[SPEED] *= _WALL_DAMPING
        penetration = goal_radius - math.sqrt((node[X] - goal[0]) ** 2 + (node[Y] - goal[1]) ** 2)
        if penetration > 0:
            return (substep + 1 - _SUBSTEP_COUNT) * _DT - penetration
    return 0.0


@compile_inline
def _estimate_cost_to_go(
    node: np.ndarray, points: np.ndarray, distances: np.ndarray, waypoints: np.ndarray
) -> float:
    """Estimate the seconds from `node` to the target: path length, plus turning and acceleration."""
    waypoint = waypoints[int((node[Y] + 0.5) * SUBCELLS), int((node[X] + 0.5) * SUBCELLS)]
    dx, dy = points[waypoint, 0] - node[X], points[waypoint, 1] - node[Y]
    heading_error = abs((math.atan2(dy, dx) - node[ANGLE] + math.pi) % math.tau - math.pi)
    turn_time = max(heading_error - _HEADING_TOLERANCE, 0.0) / _TURN_RATE
    acceleration_time = (1 - node[SPEED] * math.cos(heading_error)) * _SPEED_LAG
    return math.sqrt(dx * dx + dy * dy) + distances[waypoint] + turn_time + acceleration_time


@compile_inline
def _insert_node(beam: np.ndarray, count: int) -> int:
    """Insert the scratch row into the first `count` rows in order of cost, and return the new count."""
    index = count
    while index and beam[index - 1, COST] > beam[_BEAM_WIDTH, COST]:
        index -= 1
    if index == _BEAM_WIDTH:
        return count
    for row in range(min(count, _BEAM_WIDTH - 1), index, -1):
        _copy_node(beam[row], beam[row - 1])
    _copy_node(beam[index], beam[_BEAM_WIDTH])
    return min(count + 1, _BEAM_WIDTH)


@compile_inline
def _copy_node(node: np.ndarray, source: np.ndarray) -> None:
    for column in range(COST + 1):
        node[column] = source[column]
