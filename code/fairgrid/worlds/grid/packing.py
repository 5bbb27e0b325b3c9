"""Validates states and converts them between their JSON form and the arrays that the kernels step."""

from typing import Any, NamedTuple, NoReturn

import numpy as np

from fairgrid.errors import InputError
from fairgrid.files import convert_to_type
from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED, State
from fairgrid.worlds.compiled import compile_inline, compile_kernel
from fairgrid.worlds.grid import cells, rules
from fairgrid.worlds.grid.cells import BOX, CODES, DOOR, GOAL, GREY_WALL, KIND, LAVA, OPAQUE, TRIPLES, WALL
from fairgrid.worlds.grid.flood import OPEN_EDGE, fill_reachable
from fairgrid.worlds.grid.missions.clauses import OUTCOME_OF_ENDING, pack_clauses, unpack_clauses
from fairgrid.worlds.grid.missions.rules import MARKS, get_mission_board_size
from fairgrid.worlds.grid.rules import TARGET
from fairgrid.worlds.grid.schema import (
    IN_HAND,
    MISSION,
    SCHEMAS,
    V1,
    V2,
    MissionState,
    StateV1,
    StateV2,
    get_cell_index,
)
from fairgrid.worlds.grid.triples import encode_grid, read_codes

_VALID, _NOT_ENCLOSED, _MALFORMED = range(3)


class PackedState(NamedTuple):
    """A state as arrays; `rules.py` gives the layout."""

    head: np.ndarray
    board: np.ndarray


@compile_inline
def _has_wall_border(codes: np.ndarray, width: int, height: int) -> bool:
    """Return whether every border cell is a wall: the common case, and faster to test than a flood fill."""
    gap_count = 0
    for x in range(width):
        gap_count += (codes[x * height] & KIND != WALL) + (codes[x * height + height - 1] & KIND != WALL)
    for y in range(height):
        gap_count += (codes[y] & KIND != WALL) + (codes[(width - 1) * height + y] & KIND != WALL)
    return gap_count == 0


@compile_kernel
def _fill_planes(encoded: bytes, width: int, height: int, board: np.ndarray) -> int:
    area = width * height
    for index in range(3 * area, len(board)):
        board[index] = GREY_WALL
    if not read_codes(encoded, width, height, board[area:], board[2 * area :]):
        return _MALFORMED
    return _VALID if _has_wall_border(board[area:], width, height) else _NOT_ENCLOSED


@compile_kernel
def _has_open_edge(board: np.ndarray, width: int, height: int, agent: int, scratch: np.ndarray) -> bool:
    """Return whether the agent could face off the board. Most suites never compile this kernel."""
    return fill_reachable(board, width, height, agent, -1, scratch) & OPEN_EDGE != 0


def _fill_board(grid: Any, state: StateV1, agent: int, board: np.ndarray) -> int:
    """Fill the cell planes of `board` from `grid`, and return _VALID, _NOT_ENCLOSED or _MALFORMED."""
    try:
        encoded = encode_grid(grid)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return _MALFORMED
    if (status := _fill_planes(encoded, state.width, state.height, board)) != _NOT_ENCLOSED:
        return status
    scratch = np.empty((2, state.width * state.height), np.int32)
    return _NOT_ENCLOSED if _has_open_edge(board, state.width, state.height, agent, scratch) else _VALID


def _get_cell_code(triple: list[int], field_name: str) -> int:
    code = CODES.get((triple[0], triple[1], triple[2]))
    if code is None:
        raise InputError(f"{field_name} is {triple}, which is not a MiniGrid object")
    return code


def parse_state(state: State) -> StateV1:
    """Convert `state` to the struct of its schema. Raises InputError if it does not match."""
    schema = state.get("schema") if isinstance(state, dict) else None
    if not isinstance(schema, str) or schema not in SCHEMAS:
        raise InputError(f"schema must be one of {', '.join(SCHEMAS)}, got {schema!r}")
    try:
        parsed = convert_to_type(state, SCHEMAS[schema], f"the state does not fit {schema}")
        (parsed.env_id + parsed.mission).encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"env_id and mission must be valid Unicode, got {state['env_id']!r} and {state['mission']!r:.80}"
        ) from error
    return parsed


def _raise_grid_error(state: State) -> NoReturn:
    """Traverse a malformed grid in Python, and raise an InputError that locates the fault."""
    parsed = parse_state(state)
    if len(parsed.grid) != parsed.width or {*map(len, parsed.grid)} != {parsed.height}:
        raise InputError(f"grid is not {parsed.width} columns of {parsed.height} cells (width, height)")
    for x, column in enumerate(parsed.grid):
        for y, triple in enumerate(column):
            _get_cell_code(triple, f"grid[{x}][{y}]")
    raise InputError("grid must contain only built-in lists and integers")


def get_size(state: State) -> tuple[int, int]:
    """Return the (width, height) of `state`."""
    return state["width"], state["height"]


def get_mission_offset(schema: str, width: int, height: int) -> int | None:
    """Return the byte offset of the mission in a packed board, or None if `schema` has no mission."""
    return rules.get_board_size(width, height) if schema == MISSION else None


def get_packed_size(schema: str, width: int, height: int) -> int:
    """Return the byte count of a packed board, including any mission."""
    return (get_mission_board_size if schema == MISSION else rules.get_board_size)(width, height)


def _is_enclosed_by_doors(state: MissionState, agent: int, grid: Any) -> bool:
    """Treat shut doors as walls for `stop_beside`, where any toggle ends the episode."""
    if state.clauses[0].verb != "stop_beside":
        return False
    sealed = np.array(grid, np.uint8).reshape(-1, 3)
    shut = (sealed[:, 0] == DOOR) & ((sealed[:, 2] > 0) | bool(state.ending))
    shut[agent] = False
    sealed[shut] = TRIPLES[GREY_WALL]
    board = np.zeros(rules.get_board_size(state.width, state.height), np.uint8)
    return _fill_board(sealed.reshape(state.width, state.height, 3).tolist(), state, agent, board) == _VALID


def pack_state(state: State) -> PackedState:
    """Convert `state` to arrays. Raises InputError if it is malformed or impossible."""
    # The grid is validated while it is read, which is much faster than msgspec's type check.
    parsed = parse_state(state | {"grid": []} if isinstance(state, dict) and "grid" in state else state)
    width, height, grid = parsed.width, parsed.height, state["grid"]
    if parsed.step_count > parsed.max_steps:
        raise InputError(f"step_count must be <= max_steps ({parsed.max_steps}), got {parsed.step_count}")
    agent = get_cell_index(parsed, parsed.agent_pos, "agent_pos")
    area, base_size = width * height, rules.get_board_size(width, height)
    board = np.zeros(get_packed_size(parsed.schema, width, height), np.uint8)
    status = _fill_board(grid, parsed, agent, board[:base_size])
    if status == _MALFORMED:
        _raise_grid_error(state)
    x, y = parsed.agent_pos
    if not cells.WALKABLE >> (board.item(area + agent) & KIND) & 1:
        obstacle = cells.describe_object(grid[x][y])
        raise InputError(f"agent_pos {parsed.agent_pos} is not walkable: the agent stands on a {obstacle}")
    if status == _NOT_ENCLOSED and not (
        isinstance(parsed, MissionState) and _is_enclosed_by_doors(parsed, agent, grid)
    ):
        raise InputError("walls do not enclose the agent; MiniGrid fails when it faces off the board")

    held = 0
    if parsed.carrying is not None:
        held = _get_cell_code(parsed.carrying, "carrying")
        if not cells.PORTABLE >> (held & KIND) & 1:
            raise InputError(f"carrying must be a key, ball or box, got {parsed.carrying}")
    head = np.array([x, y, parsed.agent_dir, held, 0, parsed.step_count, parsed.max_steps, 0], np.int32)
    if isinstance(parsed, StateV2 | MissionState):
        _pack_hidden(parsed, head, board)
    if isinstance(parsed, MissionState):
        pack_clauses(parsed, head, board[area : 2 * area], board[base_size:])
    return PackedState(head, board)


def _pack_hidden(state: StateV2 | MissionState, head: np.ndarray, board: np.ndarray) -> None:
    def set_bits(position: list[int], field_name: str, kinds: int, description: str, bits: int) -> None:
        if position == IN_HAND:
            code = head[rules.HELD]
            head[rules.HELD_HIDDEN] |= bits
        else:
            index = get_cell_index(state, position, field_name)
            code = board[state.width * state.height + index]
            board[index] |= bits
        if not kinds >> (int(code) & KIND) & 1:
            raise InputError(f"{field_name} must be the position of {description}, got {position}")

    if state.view_size % 2 == 0:
        raise InputError(f"view_size must be odd, got {state.view_size}")
    head[rules.SEES_THROUGH] = state.see_through_walls
    positions = [tuple(item.position) for item in state.contents]
    if positions != sorted(set(positions)):
        raise InputError(f"contents must be sorted by position, without duplicates, got {positions}")
    for item in state.contents:
        code = _get_cell_code(item.object, "contents[].object")
        if code == cells.EMPTY:
            raise InputError(f"contents must not list an empty box, got one at {item.position}")
        set_bits(item.position, "contents[].position", 1 << BOX, "a box", code & ~OPAQUE)
    if isinstance(state, MissionState) or state.target is None:
        return
    if state.win == "goal":
        raise InputError(f'target must be null when win is "goal", got {state.target}')
    if state.win == "pickup":
        set_bits(state.target, "target", cells.PORTABLE, "an object that can be picked up", TARGET)
    else:
        set_bits(state.target, "target", cells.DOORS, "a door", TARGET)


@compile_kernel
def _copy_overlap(board: np.ndarray, old: tuple[int, ...], out: np.ndarray, new: tuple[int, ...]) -> None:
    """Copy the cells that two layouts share. `old` and `new` are (width, height, mission offset)."""
    old_area, new_area = old[0] * old[1], new[0] * new[1]
    for index in range(new_area, new[2]):
        out[index] = GREY_WALL
    for index in range(MARKS):
        out[new[2] + index] = board[old[2] + index]
    for x in range(min(old[0], new[0])):
        for y in range(min(old[1], new[1])):
            source, target = x * old[1] + y, x * new[1] + y
            out[target] = board[source]
            out[new_area + target] = out[2 * new_area + y * new[0] + x] = board[old_area + source]
            out[new[2] + MARKS + target] = board[old[2] + MARKS + source]


def resize_board(board: np.ndarray, old: tuple[int, int], new: tuple[int, int]) -> np.ndarray:
    """Crop a mission board from size `old` to `new`, or pad it with grey walls, which changes no view."""
    if old == new:
        return board
    out = np.zeros(get_mission_board_size(*new), np.uint8)
    _copy_overlap(board, (*old, rules.get_board_size(*old)), out, (*new, rules.get_board_size(*new)))
    return out


def unpack_state(head: np.ndarray, board: np.ndarray, template: State) -> State:
    """Convert arrays to a state. `template` supplies the constant fields; its grid is ignored."""
    width, height = template["width"], template["height"]
    area = width * height
    x, y, direction, held, held_hidden, step_count, _, _ = head.tolist()
    state = template | {
        "grid": TRIPLES.take(board[area : 2 * area].reshape(width, height), axis=0).tolist(),
        "agent_pos": [x, y],
        "agent_dir": direction,
        "carrying": TRIPLES[held].tolist() if held else None,
        "step_count": step_count,
    }
    if state["schema"] != V1:
        hidden = [(list(IN_HAND), held_hidden)]
        hidden += [
            (list(divmod(index, height)), int(board[index])) for index in board[:area].nonzero()[0].tolist()
        ]
        if state["schema"] == V2:
            state["target"] = next((list(position) for position, bits in hidden if bits & TARGET), None)
        else:
            state |= unpack_clauses(board[rules.get_board_size(width, height) :], template)
        state["contents"] = [
            {"position": position, "object": TRIPLES[bits & ~TARGET].tolist()}
            for position, bits in hidden
            if bits & ~TARGET
        ]
    return state


def get_outcome(state: State) -> int:
    """Return the TERMINATED, SUCCESS and TRUNCATED bits of `state`."""
    truncated = TRUNCATED * (state["step_count"] >= state["max_steps"])
    if state["schema"] == MISSION:
        return OUTCOME_OF_ENDING[state["ending"]] | truncated
    x, y = state["agent_pos"]
    agent_cell_kind, target = state["grid"][x][y][0], state.get("target")
    won = agent_cell_kind == GOAL or target == IN_HAND
    if target is not None and not won:
        object_id, _, door_state = state["grid"][target[0]][target[1]]
        won = object_id == DOOR and door_state == 0
    terminated = TERMINATED * (won or agent_cell_kind == LAVA)
    return terminated | SUCCESS * won | truncated
