"""Single-factor distribution shifts of a DoorKey start state.

Every shift is invertible. A task's factor and base task are therefore computed from its state alone, and
verification recomputes them like any other metadata.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, get_args

import msgspec

from fairgrid.errors import InputError
from fairgrid.worlds.base import State, encode_canonical_json
from fairgrid.worlds.grid.cells import BALL, COLOUR_NAMES, DOOR, EMPTY, GOAL, KEY, WALL
from fairgrid.worlds.grid.features import extract_features
from fairgrid.worlds.grid.transforms import mirror_state, recolour_state, transpose_state
from fairgrid.worlds.grid.triples import get_object_ids

Factor = Literal["none", "color", "goal", "mirror", "transpose", "obstacles", "distractors"]
FACTORS: tuple[Factor, ...] = get_args(Factor)

Cell = tuple[int, int]
Solve = Callable[[State], list[int] | None]

_YELLOW = COLOUR_NAMES.index("yellow")  # of DoorKey's key and door
_OTHER_COLOURS = [colour for colour in range(len(COLOUR_NAMES)) if colour != _YELLOW]
_EMPTY_TRIPLE = EMPTY, 0, 0
_WALL_TRIPLE = WALL, COLOUR_NAMES.index("grey"), 0
_OBSTACLE_COUNT = 3


class ShiftMetadata(msgspec.Struct):
    """The factor in which a task differs from its base task, and the id of that task."""

    factor: Factor
    base_task_id: str


def _find_cells(state: State, kind: int) -> list[Cell]:
    return [
        divmod(index, state["height"]) for index, each in enumerate(get_object_ids(state)) if each == kind
    ]


def _find_unique_cell(state: State, kind: int) -> Cell:
    if len(cells := _find_cells(state, kind)) != 1:
        raise InputError(f"not a DoorKey state: expected 1 cell with object id {kind}, got {len(cells)}")
    return cells[0]


def _get_triple(state: State, cell: Cell) -> list[int]:
    return state["grid"][cell[0]][cell[1]]


def _is_door_key(state: State, triple: list[int]) -> bool:
    return any(triple[:2] == [KEY, _get_triple(state, cell)[1]] for cell in _find_cells(state, DOOR))


def _replace_cells(state: State, triples: Mapping[Cell, Iterable[int]]) -> State:
    grid = [list(column) for column in state["grid"]]
    for (x, y), triple in triples.items():
        grid[x][y] = list(triple)
    return state | {"grid": grid}


def _move_goal(state: State, cell: Cell) -> State:
    goal = _find_unique_cell(state, GOAL)
    return _replace_cells(state, {goal: _get_triple(state, cell), cell: _get_triple(state, goal)})


def _shuffle_by_hash[T](items: Iterable[T], salt: str) -> list[T]:
    """Return `items` in a pseudorandom order that, unlike `random.shuffle`, is the same in every Python."""
    return sorted(items, key=lambda item: hashlib.sha256(f"{salt}:{item}".encode()).digest())


def _add_objects(
    state: State, triples: Iterable[Iterable[int]], cells: Iterable[Cell], max_length: int, solve: Solve
) -> State:
    """Put each triple in the next of `cells` that leaves a solution of at most `max_length` actions."""
    remaining_cells = iter(cells)
    for triple in triples:
        for cell in remaining_cells:
            shifted = _replace_cells(state, {cell: triple})
            if (solution := solve(shifted)) and len(solution) <= max_length:
                state = shifted
                break
        else:
            raise InputError(f"no free cell for the object {triple} leaves a win in {max_length} actions")
    return state


def _compute_state_id(state: State) -> str:
    return hashlib.sha256(encode_canonical_json(state)).hexdigest()


def apply_shift(state: State, factor: Factor, solve: Solve) -> State:
    """Change a DoorKey start state in one factor. The result depends only on `state` and `factor`.

    Args:
        state: A solvable start state of Farama's DoorKey.
        factor: The factor to change.
        solve: Returns a shortest solution of a state, or None.

    Returns:
        The shifted state, which is solvable within `max_steps`.
    """
    salt, wall_x = f"{factor}:{_compute_state_id(state)}", _find_unique_cell(state, DOOR)[0]
    colours = _shuffle_by_hash(_OTHER_COLOURS, salt)
    cells = [
        cell for cell in _shuffle_by_hash(_find_cells(state, EMPTY), salt) if list(cell) != state["agent_pos"]
    ]
    match factor:
        case "none":
            return state
        case "color":
            return recolour_state(state, colours[0] - _YELLOW)
        case "goal":
            return _move_goal(state, next(cell for cell in cells if cell[0] > wall_x))
        case "mirror":
            return mirror_state(state)
        case "transpose":
            return transpose_state(state)
        case "obstacles":
            return _add_objects(state, [_WALL_TRIPLE] * _OBSTACLE_COUNT, cells, state["max_steps"], solve)
        case "distractors":
            # They go in the start room if it has space, where the agent can pick up the wrong object.
            cells.sort(key=lambda cell: cell[0] > wall_x)
            distractors = (KEY, colours[0], 0), (BALL, colours[1], 0)
            return _add_objects(state, distractors, cells, len(solve(state) or ()), solve)


def _undo_transpose(state: State) -> State:
    x, y = _find_unique_cell(state, DOOR)
    return state if _get_triple(state, (x, y - 1))[0] == WALL else transpose_state(state)


def _undo_mirror(state: State) -> State:
    return mirror_state(state) if state["agent_pos"][0] > _find_unique_cell(state, DOOR)[0] else state


def _undo_color(state: State) -> State:
    offset = _YELLOW - _get_triple(state, _find_unique_cell(state, DOOR))[1]
    return recolour_state(state, offset) if offset else state


def _undo_obstacles(state: State) -> State:
    wall_x = _find_unique_cell(state, DOOR)[0]
    interior = itertools.product(range(1, state["width"] - 1), range(1, state["height"] - 1))
    cells = [cell for cell in interior if cell[0] != wall_x and _get_triple(state, cell)[0] == WALL]
    return _replace_cells(state, dict.fromkeys(cells, _EMPTY_TRIPLE))


def _undo_distractors(state: State) -> State:
    keys = [cell for cell in _find_cells(state, KEY) if not _is_door_key(state, _get_triple(state, cell))]
    return _replace_cells(state, dict.fromkeys([*keys, *_find_cells(state, BALL)], _EMPTY_TRIPLE))


def _undo_goal(state: State) -> State:
    return _move_goal(state, (state["width"] - 2, state["height"] - 2))


# In order of application: each function assumes that the factors before it have DoorKey's values.
_INVERSES: dict[Factor, Callable[[State], State]] = {
    "transpose": _undo_transpose,
    "mirror": _undo_mirror,
    "color": _undo_color,
    "obstacles": _undo_obstacles,
    "distractors": _undo_distractors,
    "goal": _undo_goal,
}


def invert_shift(state: State) -> tuple[Factor, State]:
    """Recover the arguments of `apply_shift` from its result.

    Args:
        state: A validated start state.

    Returns:
        The factor and the base state.

    Raises:
        InputError: `state` is not a DoorKey state, or differs from one in several factors.
    """
    factors: list[Factor] = []
    for factor, undo_shift in _INVERSES.items():
        if (restored := undo_shift(state)) != state:
            factors.append(factor)
        state = restored
    if len(factors) > 1:
        raise InputError(f"a state must differ from DoorKey in at most 1 factor, got {', '.join(factors)}")
    return factors[0] if factors else "none", state


def get_shift_metadata(state: State) -> dict[str, str]:
    """Return the fields of `ShiftMetadata`."""
    factor, base_state = invert_shift(state)
    return {"factor": factor, "base_task_id": _compute_state_id(base_state)}


def has_distractor(state: State) -> bool:
    """Return whether the agent carries an object that is not the key of any door."""
    return state["carrying"] is not None and not _is_door_key(state, state["carrying"])


def extract_shift_features(state: State) -> dict[str, Any]:
    """Return the fields of `GridFeatures`. `key_position` is never that of a distractor."""
    return extract_features(_undo_distractors(state))
