"""The schema, accessors and validation of a maze state."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from fairgrid.errors import InputError
from fairgrid.files import convert_to_type
from fairgrid.worlds.base import State
from fairgrid.worlds.maze import rules

SCHEMA = "memory-maze-state-v1"

_OPEN_CELL_DIGITS = bytes(ord("0" if chr(code) == rules.WALL else "1") for code in range(256))
_ROW_PATTERN = re.compile(r"#[#.A-Z]*#")
# Bounds per joint: well above what the motors reach, and too low to move the ball through or over a wall.
_BOUNDS = {"qpos": (100, 100, 0.05, 1e8, 1e8), "qvel": (4, 4, 1, 10, 20), "qacc_warmstart": (1e6,) * 5}
_TEXTURES_REQUIREMENT = f"wall_textures must be among {', '.join(rules.WALL_TEXTURES)}"

Count = Annotated[int, Meta(ge=0)]
Joints = Annotated[list[float], Meta(min_length=5, max_length=5)]  # east, north, up, steer, roll


class Landmark(msgspec.Struct, forbid_unknown_fields=True):
    """A colored sphere, and its cell."""

    color: str
    x: Count
    y: Count


class MazeState(msgspec.Struct, forbid_unknown_fields=True):
    """The schema of a state."""

    schema: str
    size: int
    max_steps: Annotated[int, Meta(ge=1, le=rules.MAX_STEPS)]
    step_count: Count
    substeps: Annotated[int, Meta(ge=1, le=rules.MAX_SUBSTEPS)]
    cells: list[str]
    wall_textures: Annotated[list[str], Meta(min_length=9, max_length=9)]
    landmarks: list[Landmark]
    target: Count
    # Upstream treats a landmark in the center cell as touched until the first step ends, because the ball is
    # there before it is moved to its spawn position.
    middle_touched: bool
    score: Count
    qpos: Joints
    qvel: Joints
    qacc_warmstart: Joints
    # The RNG that samples later targets: NumPy's RandomState(rng_seed) after `rng_draws` 32-bit draws.
    rng_seed: Annotated[int, Meta(ge=0, lt=2**32)]
    rng_draws: Annotated[int, Meta(ge=0, le=10 * rules.MAX_STEPS)]


def compute_distances(
    cells: Sequence[str], start: tuple[int, int], targets: Sequence[tuple[int, int]]
) -> dict[tuple[int, int], int]:
    """Return the distance from `start` to each reachable cell of `targets`. Walls must enclose the maze."""
    # Breadth-first search on bitsets, in which cell (x, y) is bit `y * side + x`.
    side = len(cells)
    unvisited = int("".join(cells).encode().translate(_OPEN_CELL_DIGITS)[::-1], 2)
    pending = {(x, y): 1 << y * side + x for x, y in targets if 0 <= x < side and 0 <= y < side}
    pending_bits, frontier = sum(pending.values()), 1 << start[1] * side + start[0]
    distances, distance = dict[tuple[int, int], int](), 0
    while frontier and pending_bits:
        if frontier & pending_bits:
            distances |= {cell: distance for cell, bit in pending.items() if bit & frontier}
            pending_bits &= ~frontier
        unvisited &= ~frontier
        frontier = (frontier << 1 | frontier >> 1 | frontier << side | frontier >> side) & unvisited
        distance += 1
    return distances


def get_agent_cell(state: State) -> tuple[int, int]:
    """Return the (x, y) cell that contains the ball's center."""
    x, y = rules.to_cells(state["size"], *state["qpos"][:2])
    return round(x), round(y)


def get_landmark_cells(state: State) -> list[tuple[int, int]]:
    """Return the (x, y) cell of each landmark."""
    return [(landmark["x"], landmark["y"]) for landmark in state["landmarks"]]


def find_center_landmark(state: State) -> int | None:
    """Return the index of the landmark in the center cell, or None."""
    center, cells = ((state["size"] + 1) // 2,) * 2, get_landmark_cells(state)
    return cells.index(center) if center in cells else None


def get_target_color(state: State) -> str:
    """Return the color name of the current target."""
    return state["landmarks"][state["target"]]["color"]


def get_heading(state: State) -> float:
    """Return the heading in radians anticlockwise from east. The steering joint's angle is clockwise."""
    return -state["qpos"][3]


def copy_state(state: State) -> State:
    """Return a copy of `state` that shares no cells, textures or landmarks with it."""
    return state | {
        "cells": list(state["cells"]),
        "wall_textures": list(state["wall_textures"]),
        "landmarks": [dict(landmark) for landmark in state["landmarks"]],
    }


def validate_state(state: Any, size: int) -> None:
    """Raise InputError unless `state` is a possible state of a `size` maze."""
    parsed = convert_to_type(state, MazeState, "not a Memory Maze state")
    _require(parsed.schema == SCHEMA, f"schema must be {SCHEMA!r}", parsed.schema)
    _require(parsed.size == size, f"size must be {size}", parsed.size)
    steps, textures = parsed.step_count, parsed.wall_textures
    _require(steps <= parsed.max_steps, f"step_count must be <= max_steps ({parsed.max_steps})", steps)
    _require(parsed.score <= steps, f"score must be <= step_count ({steps})", parsed.score)
    _require(set(textures) <= set(rules.WALL_TEXTURES), _TEXTURES_REQUIREMENT, textures)
    _validate_cells(parsed.cells, size + 2)
    _validate_ball(parsed)
    _validate_landmarks(state)


def _require(condition: bool, requirement: str, value: Any) -> None:
    if not condition:
        raise InputError(f"impossible Memory Maze state: {requirement}, got {value!r:.200}")


def _validate_cells(cells: list[str], side: int) -> None:
    _require(list(map(len, cells)) == [side] * side, f"cells must be {side} rows of length {side}", cells)
    is_enclosed = cells[0] == cells[-1] == rules.WALL * side and all(map(_ROW_PATTERN.fullmatch, cells))
    _require(is_enclosed, "cells must be '#', '.' or capital letters, with a border of '#'", cells)


def _validate_ball(state: MazeState) -> None:
    for name, bounds in _BOUNDS.items():
        for joint, (value, bound) in enumerate(zip(getattr(state, name), bounds, strict=True)):
            _require(abs(value) <= bound, f"{name}[{joint}] must be within ±{bound:g}", value)
    x, y = rules.to_cells(state.size, *state.qpos[:2])
    _require(min(x, y) > 0.5 and max(x, y) < state.size + 0.5, "qpos must be inside the maze", state.qpos)
    # Contacts are soft, so the ball can penetrate a wall slightly.
    margin = rules.BALL_RADIUS / 2 / rules.CELL_SIZE / math.sqrt(2)
    offsets = (-margin, margin)
    overlapped = [state.cells[round(y + dy)][round(x + dx)] for dx in offsets for dy in offsets]
    _require(rules.WALL not in overlapped, "qpos must not be inside a wall", state.qpos)


def _validate_landmarks(state: State) -> None:
    cells, count = get_landmark_cells(state), rules.SIZES[state["size"]].landmark_count
    landmarks = state["landmarks"]
    colors = {landmark["color"] for landmark in landmarks}
    requirement = f"expected {count} landmarks with distinct colors among {', '.join(rules.COLORS)}"
    _require(len(cells) == len(colors) == count and colors <= set(rules.COLORS), requirement, landmarks)
    _require(state["target"] < count, f"target must be a landmark index < {count}", state["target"])
    reachable = compute_distances(state["cells"], get_agent_cell(state), cells)
    _require(all(cell in reachable for cell in cells), "landmarks must be in reachable cells", cells)
    separations = (max(abs(x - u), abs(y - v)) for i, (x, y) in enumerate(cells) for u, v in cells[:i])
    _require(min(separations) > 1, "landmarks must not be in the same or adjacent cells", cells)
    if state["middle_touched"]:
        _require(state["step_count"] == 0, "middle_touched requires step_count 0", state["step_count"])
        _require(find_center_landmark(state) is not None, "middle_touched requires a center landmark", cells)
