"""Shortest paths on a maze's visibility graph. Lengths are in cells, and y increases southwards."""

import functools
from typing import NamedTuple

import numpy as np

from fairgrid.worlds.maze import rules

SUBCELLS = 4  # per side of a cell

_CORNER_OFFSET = 0.15  # from each face of a corner to its vertex; the ball's radius is 0.1
_WALL_CLEARANCE = 0.06  # the minimum distance between an edge and a wall
_MIN_WAYPOINT_DISTANCE = 0.3  # nearer corner vertices are penalized as waypoints


class ShortestPaths(NamedTuple):
    """The vertices of a visibility graph, with the shortest paths to each landmark."""

    walls: np.ndarray  # bool [y, x]
    points: np.ndarray  # float64 [points, 2]: the landmarks, then the corner vertices
    distances: np.ndarray  # float64 [landmarks, points]: the length of the shortest path
    waypoints: np.ndarray  # int16 [landmarks, y, x]: the index of the next point from each subcell


@functools.lru_cache(maxsize=1024)
def compute_shortest_paths(cells: tuple[str, ...], landmarks: tuple[tuple[int, int], ...]) -> ShortestPaths:
    """Return the shortest paths from every subcell of `cells` to each of `landmarks`."""
    walls = np.array([list(row) for row in cells]) == rules.WALL
    inner_walls = np.argwhere(walls[1:-1, 1:-1])[:, ::-1] + 1
    corners = [
        (x + dx * (0.5 + _CORNER_OFFSET), y + dy * (0.5 + _CORNER_OFFSET))
        for x, y in inner_walls.tolist()
        for dx in (-1, 1)
        for dy in (-1, 1)
        if not (walls[y, x + dx] or walls[y + dy, x] or walls[y + dy, x + dx])
    ]
    points = np.array([*landmarks, *corners], float)
    pairwise = np.array([_compute_visible_distances(point, points, inner_walls) for point in points])
    for via in range(len(points)):  # Floyd-Warshall
        pairwise = np.minimum(pairwise, pairwise[:, via, None] + pairwise[via])
    distances = pairwise[: len(landmarks)]

    rows, columns = np.nonzero(~walls.repeat(SUBCELLS, 0).repeat(SUBCELLS, 1))
    subcells = (np.stack([columns, rows], 1) + 0.5) / SUBCELLS - 0.5
    lengths = np.array([_compute_visible_distances(point, subcells, inner_walls) for point in points])
    corner_lengths = lengths[len(landmarks) :]
    corner_lengths[corner_lengths < _MIN_WAYPOINT_DISTANCE] += 1
    waypoints = np.zeros((len(landmarks), len(cells) * SUBCELLS, len(cells) * SUBCELLS), np.int16)
    for waypoint_grid, to_landmark in zip(waypoints, distances, strict=True):
        waypoint_grid[rows, columns] = (lengths + to_landmark[:, None]).argmin(0)
    return ShortestPaths(walls, points, distances, waypoints)


def _compute_visible_distances(origin: np.ndarray, ends: np.ndarray, walls: np.ndarray) -> np.ndarray:
    """Return the distance from `origin` to each of `ends`, or infinity if one of `walls` occludes it."""
    directions = ends - origin
    inverse_directions = (1 / np.where(directions == 0, 1e-9, directions)).T[:, :, None].astype(np.float32)
    centers = inverse_directions * (walls - origin).T[:, None].astype(np.float32)
    margins = np.abs(inverse_directions) * (0.5 + _WALL_CLEARANCE)
    t_enter, t_exit = np.maximum(*(centers - margins)), np.minimum(*(centers + margins))
    blocked = (np.maximum(t_enter, 0) < np.minimum(t_exit, 1)).any(axis=1)
    return np.where(blocked, np.inf, np.hypot(*directions.T))
