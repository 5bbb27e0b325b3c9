"""Values derived from a state: task metadata, dataset columns, milestones and similarity keys."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from fairgrid.worlds.base import SUCCESS, SimilarityLevel, State
from fairgrid.worlds.columns import Columns
from fairgrid.worlds.grid.cells import DIRECTIONS, DOOR, DOOR_STATES, GOAL, KEY, LAVA, WALL, describe_object
from fairgrid.worlds.grid.packing import get_outcome
from fairgrid.worlds.grid.schema import MISSION, SCHEMAS
from fairgrid.worlds.grid.triples import get_object_ids, get_triples

_OPEN_DOOR = bytes([DOOR, 0])  # an object id and a state; no state is as high as DOOR


class EmptyMetadata(msgspec.Struct):
    """The metadata of a world without strata."""

    pass


class DoorKeyMetadata(msgspec.Struct):
    """The y of DoorKey's door and the x of its wall."""

    door_position: int
    wall_position: int


class LevelMetadata(msgspec.Struct):
    """The level that generated a task."""

    level: str


class GridFeatures(msgspec.Struct):
    """Dataset columns. With several keys, doors or goals, they describe the first by x, then y."""

    mission: str
    agent_position: list[int]
    agent_direction: str
    key_position: list[int] | None
    door_position: list[int] | None
    door_state: str | None
    goal_position: list[int] | None
    holding: str | None


def _find_first_positions(state: State) -> dict[int, list[int]]:
    ids, height = get_object_ids(state), state["height"]
    return {kind: list(divmod(ids.index(kind), height)) for kind in (KEY, DOOR, GOAL) if kind in ids}


def get_doorkey_metadata(state: State) -> dict[str, Any]:
    """Return the fields of `DoorKeyMetadata`, or -1 for both if there is no door."""
    x, y = _find_first_positions(state).get(DOOR, (-1, -1))
    return {"door_position": y, "wall_position": x}


def get_level_metadata(state: State) -> dict[str, Any]:
    """Return the fields of `LevelMetadata`."""
    return {"level": re.sub(r"^(BabyAI|MiniGrid)-|-v\d+$", "", state["env_id"])}


def extract_features(state: State) -> dict[str, Any]:
    """Return the fields of `GridFeatures`."""
    positions = _find_first_positions(state)
    door = positions.get(DOOR)
    return {
        "mission": state["mission"],
        "agent_position": list(state["agent_pos"]),
        "agent_direction": DIRECTIONS[state["agent_dir"]],
        "key_position": positions.get(KEY),
        "door_position": door,
        "door_state": DOOR_STATES[state["grid"][door[0]][door[1]][2]] if door else None,
        "goal_position": positions.get(GOAL),
        "holding": describe_object(state["carrying"]) if state["carrying"] else None,
    }


def has_milestone(milestone: str, state: State) -> bool:
    """Return whether `state` satisfies `milestone`."""
    if milestone == "key":
        return state["carrying"] is not None and state["carrying"][0] == KEY
    if milestone == "door":
        return _OPEN_DOOR in get_triples(state)[..., ::2].tobytes()
    return bool(get_outcome(state) & SUCCESS)


def encode_layout(width: int, ids: bytes) -> bytes:
    """Encode walls, doors and lava without colours or locks, so that recolouring preserves the key."""
    return bytes([width]) + ids.translate(_FIXED_KINDS)


def get_similarity_key(state: State, level: SimilarityLevel) -> bytes:
    """Return a key that is equal for states that match at `level` ("layout", "board" or "group")."""
    if level == "layout":
        return encode_layout(state["width"], get_object_ids(state))
    if level == "board":
        fields = {key: state.get(key) for key in ("grid", "contents", "target")}
    elif state["schema"] == MISSION:  # the group depends on the scene only, not on the mission
        fields = {key: state[key] for key in ("grid", "contents", "agent_pos", "carrying")}
    else:
        fields = {key: value for key, value in state.items() if key != "agent_dir"}
    return msgspec.json.encode(fields, order="sorted")


_FIXED_KINDS = bytes(kind if kind in (WALL, DOOR, LAVA) else 0 for kind in range(256))


def make_columns(schema: str, doorkey_strata: bool) -> Columns:
    """Return the dataset columns and strata of a world with this `schema`."""
    metadata: tuple[Any, Callable[[State], dict[str, Any]]] = EmptyMetadata, lambda state: {}
    strata: tuple[str, ...] = ()
    if schema == MISSION:
        metadata, strata = (LevelMetadata, get_level_metadata), ("level",)
    elif doorkey_strata:
        metadata, strata = (DoorKeyMetadata, get_doorkey_metadata), ("wall_position", "door_position")
    return Columns(SCHEMAS[schema], *metadata, GridFeatures, extract_features, strata, {"grid": get_triples})
