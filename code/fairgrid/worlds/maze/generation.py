"""Maze generation: the state after upstream's first `reset` for a seed, from the same random draws."""

import itertools
from typing import Any

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.maze import models, rules, upstream
from fairgrid.worlds.maze.state import SCHEMA, find_center_landmark
from fairgrid.worlds.maze.targets import restore_rng

_RAY_COUNT = 10
_MT_WORD_COUNT = 624  # in the Mersenne Twister's state


def generate_state(size: int, seed: int, model_options: models.ModelOptions, randomize_colors: bool) -> State:
    """Return the initial state of the `size` maze for `seed`."""
    upstream.import_tasks()
    import labmaze

    landmark_count, max_steps, max_rooms, max_room_side, *_ = rules.SIZES[size]
    rng = np.random.RandomState(seed)
    maze = labmaze.RandomMaze(
        size + 2,
        size + 2,
        max_rooms=max_rooms,
        room_min_size=3,
        room_max_size=max_room_side,
        max_variations=26,
        simplify=True,
        spawns_per_room=1,
        objects_per_room=1,
        random_seed=rng.randint(2**31),
    )
    colors = list(rules.COLORS)
    room_cells: list[tuple[int, int]] = []
    while len(room_cells) < landmark_count:  # a maze with too few rooms is rejected
        maze.regenerate()
        # Upstream also samples a texture for a tenth block, which contains no wall.
        textures = [rules.WALL_TEXTURES[rng.randint(len(rules.WALL_TEXTURES))] for _ in range(10)][:9]
        if randomize_colors:
            rng.shuffle(colors)
        room_cells = _find_cells(maze, "G")
        rng.shuffle(room_cells)
    target = rng.randint(landmark_count)
    spawn_cells = _find_cells(maze, "P")
    start = rules.to_metres(size, *spawn_cells[rng.randint(len(spawn_cells))])
    cells = np.where(np.asarray(maze.entity_layer) == "*", rules.WALL, np.asarray(maze.variations_layer))
    state: State = {
        "schema": SCHEMA,
        "size": size,
        "max_steps": max_steps,
        "step_count": 0,
        "substeps": rules.SUBSTEPS,
        "cells": ["".join(row) for row in cells.tolist()],
        "wall_textures": textures,
        "landmarks": [
            {"color": color, "x": x, "y": y}
            for color, (x, y) in zip(colors, room_cells[:landmark_count], strict=False)
        ],
        "target": target,
        "score": 0,
        "qvel": [0.0] * 5,
        "qacc_warmstart": [0.0] * 5,
        "rng_seed": seed,
    }
    state["middle_touched"] = find_center_landmark(state) is not None
    steering_angle = _sample_steering_angle(state, model_options, start, rng)
    # Adding zero turns -0.0 into 0.0, as upstream's arithmetic does.
    state["qpos"] = [start[0] + 0.0, start[1] + 0.0, 0.0, steering_angle, 0.0]
    state["rng_draws"] = _count_draws(rng, seed)
    return state


def _find_cells(maze: Any, token: str) -> list[tuple[int, int]]:
    return [(x, y) for y, x in np.argwhere(np.asarray(maze.entity_layer) == token).tolist()]


def _sample_steering_angle(
    state: State, model_options: models.ModelOptions, start: tuple[float, float], rng: np.random.RandomState
) -> float:
    """Sample the steering angle, as a uniform offset from the longest of `_RAY_COUNT` rays."""
    import mujoco

    # Ray lengths often tie, so they must be rounded exactly as MuJoCo rounds them.
    model, _ = models.compile_scene_model(state, model_options)
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    origin, angles = np.array([*start, 0.1]), [2 * np.pi * ray / _RAY_COUNT for ray in range(_RAY_COUNT)]
    lengths = [
        mujoco.mj_ray(model, data, origin, np.array([np.cos(angle), np.sin(angle), 0]), None, 1, -1, None)
        for angle in angles
    ]
    # As upstream: tanh(arctanh(u)) and the quaternion round trip can both change the last bit.
    steering_angle = angles[np.argmax(lengths)] + np.pi * (1 + np.tanh(np.arctanh(rng.uniform(-1, 1))))
    real, imaginary = np.cos(steering_angle / 2), np.sin(steering_angle / 2)
    return float(np.arctan2(2 * (real * imaginary), 1 - 2 * imaginary**2))


def _count_draws(rng: np.random.RandomState, seed: int) -> int:
    """Return the number of 32-bit words that `rng` has produced since it was seeded with `seed`."""
    key, position = _get_mt_state(rng)
    counts = itertools.count(position, _MT_WORD_COUNT)
    return next(draws for draws in counts if _get_mt_state(restore_rng(seed, draws))[0] == key)


def _get_mt_state(rng: Any) -> tuple[bytes, int]:
    _, key, position, *_ = rng.get_state()
    return key.tobytes(), position
