"""Reads and restores the missions of Farama's envs, each of which uses different attributes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from minigrid import envs
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel

from fairgrid.errors import UnsupportedError
from fairgrid.worlds.base import State
from fairgrid.worlds.grid.cells import COLOUR_NAMES, OBJECT_NAMES
from fairgrid.worlds.grid.missions import versions
from fairgrid.worlds.grid.missions.instructions import read_instructions, restore_instructions
from fairgrid.worlds.grid.schema import BABYAI_VERBS, make_clause


class _ClauseAttributes(NamedTuple):
    """The names of the env attributes that hold its single clause."""

    verb: str
    kinds: tuple[tuple[str, str], ...] = ()  # (type, colour)
    cells: tuple[str, ...] = ()
    doors: tuple[str, ...] = ()  # objects, whose positions are the clause's cells


_ATTRIBUTES = {
    envs.FetchEnv: _ClauseAttributes("fetch", kinds=(("targetType", "targetColor"),)),
    envs.GoToDoorEnv: _ClauseAttributes("stop_beside", cells=("target_pos",)),
    envs.GoToObjectEnv: _ClauseAttributes("stop_beside", kinds=(("targetType", "target_color"),)),
    envs.PutNearEnv: _ClauseAttributes(
        "put_near", (("move_type", "moveColor"), ("target_type", "target_color")), ("target_pos",)
    ),
    envs.RedBlueDoorEnv: _ClauseAttributes("open_in_order", doors=("red_door", "blue_door")),
    envs.MemoryEnv: _ClauseAttributes("enter", cells=("success_pos", "failure_pos")),
}
MISSION_CLASSES = (RoomGridLevel, *_ATTRIBUTES)


def _get_attributes(env: Any) -> _ClauseAttributes:
    cls = next(cls for cls in _ATTRIBUTES if isinstance(env, cls))
    uses_own_attributes = isinstance(env, versions.GoToMovedObjectEnv) or cls is not envs.GoToObjectEnv
    return _ATTRIBUTES[cls if uses_own_attributes or versions.is_moved_target_tracked() else envs.GoToDoorEnv]


def get_env_class(state: State) -> type:
    """Return an env class whose `step` has the rules that `state` was frozen with."""
    clause = state["clauses"][0]
    if clause["verb"] in BABYAI_VERBS:
        return RoomGridLevel
    if clause["verb"] == "put_near":
        return versions.select_class("absent_target_counts", state["quirks"])
    if clause["verb"] == "stop_beside" and clause["kinds"]:
        return envs.GoToObjectEnv if versions.is_moved_target_tracked() else versions.GoToMovedObjectEnv
    return next(cls for cls, attributes in _ATTRIBUTES.items() if attributes.verb == clause["verb"])


def restore_mission(env: Any, state: State, get_object: Callable[[list[int]], Any]) -> None:
    """Set the mission attributes of `env` from `state`. `get_object` maps a position to its object."""
    if isinstance(env, RoomGridLevel):
        restore_instructions(env, state, get_object)
        return
    attributes, (clause,) = _get_attributes(env), state["clauses"]
    for (kind, colour), triple in zip(attributes.kinds, clause["kinds"], strict=True):
        vars(env).update({kind: OBJECT_NAMES[triple[0]], colour: COLOUR_NAMES[triple[1]]})
    for name, cell in zip(attributes.cells + attributes.doors, clause["cells"], strict=True):
        setattr(env, name, get_object(cell) if attributes.doors else tuple(cell))


def _read_clause(env: Any, won: bool) -> dict[str, Any]:
    attributes, width = _get_attributes(env), env.grid.width
    try:
        cells = [getattr(env, name) for name in attributes.cells]
        cells += [divmod(env.grid.grid.index(getattr(env, name)), width)[::-1] for name in attributes.doors]
        kinds = [
            [OBJECT_NAMES.index(getattr(env, kind)), COLOUR_NAMES.index(getattr(env, colour)), 0]
            for kind, colour in attributes.kinds
        ]
        return make_clause(attributes.verb, done=won, kinds=kinds, cells=[[int(x), int(y)] for x, y in cells])
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"{type(env).__name__} does not name its targets as its base class does"
        ) from error


def read_mission(env: Any, ending: str | None) -> State:
    """Return the `clauses`, `quirks` and `ending` fields. Envs do not record `ending`."""
    if isinstance(env, RoomGridLevel):
        clauses, quirks = read_instructions(env, ending == "won")
    else:
        clauses = [_read_clause(env, ending == "won")]
        has_quirk = isinstance(env, envs.PutNearEnv) and versions.has_quirk(env, "absent_target_counts")
        quirks = ["absent_target_counts"] * has_quirk
    return {"clauses": clauses, "quirks": quirks, "ending": ending}
