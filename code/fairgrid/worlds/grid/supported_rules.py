"""Rejects envs and objects with custom rules, which the engine would simulate incorrectly."""

import functools
from typing import Any

from minigrid import envs
from minigrid.core.grid import Grid
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.envs.obstructedmaze import ObstructedMazeEnv
from minigrid.minigrid_env import MiniGridEnv

from fairgrid.errors import UnsupportedError
from fairgrid.worlds.grid.missions.native import MISSION_CLASSES
from fairgrid.worlds.grid.native import OBJECT_CLASSES, WIN_RULES

_WIN_RULE_BY_STEP = {
    MiniGridEnv.step: "goal",
    envs.BlockedUnlockPickupEnv.step: "pickup",
    envs.KeyCorridorEnv.step: "pickup",
    ObstructedMazeEnv.step: "pickup",
    envs.UnlockPickupEnv.step: "pickup",
    envs.UnlockEnv.step: "open",
    **{cls.step: "mission" for cls in MISSION_CLASSES},
}
# The members that stepping, observation and rendering call.
_ENV_RULES = (
    "_reward", "front_pos", "dir_vec", "right_vec", "gen_obs", "gen_obs_grid", "get_view_exts", "get_frame",
    "get_full_render",
)  # fmt: skip
_GRID_RULES = ("get", "set", "slice", "rotate_left", "process_vis", "encode", "render", "render_tile")
_OBJECT_RULES = frozenset({"can_overlap", "can_pickup", "see_behind", "toggle", "encode", "render"})


@functools.cache
def _list_overrides(cls: type, base: type, names: frozenset[str] | tuple[str, ...]) -> list[str]:
    def find_definition(owner: type, name: str) -> Any:
        return next((vars(parent)[name] for parent in owner.__mro__ if name in vars(parent)), None)

    return sorted(name for name in names if find_definition(cls, name) is not find_definition(base, name))


def _reject_overrides(obj: Any, base: type, names: frozenset[str] | tuple[str, ...]) -> None:
    if overrides := _list_overrides(obj.__class__, base, names) or sorted(vars(obj).keys() & names):
        raise UnsupportedError(
            f"{type(obj).__name__} has its own {', '.join(overrides)}, and only {base.__name__}'s is modelled"
        )


def infer_win_rule(env: Any) -> str:
    """Return "goal", "pickup", "open" or "mission". Raises UnsupportedError if `env` overrides a rule."""
    if not isinstance(env, MiniGridEnv):
        raise UnsupportedError(f"{type(env).__name__} is not a MiniGridEnv; wrappers are not modelled")
    _reject_overrides(env, MiniGridEnv, _ENV_RULES)
    if "step" in vars(env) or type(env).step not in _WIN_RULE_BY_STEP:
        raise UnsupportedError(
            f"{type(env).__name__} has its own step, and only MiniGrid's deterministic ones are modelled"
        )
    win = _WIN_RULE_BY_STEP[type(env).step]
    is_inherited = any(isinstance(env, cls) and type(env).step is cls.step for cls in MISSION_CLASSES)
    if win == "mission" and not is_inherited:
        raise UnsupportedError(f"{type(env).__name__} uses the step of a class that is not its base")
    if isinstance(env, RoomGridLevel):
        _reject_overrides(env, RoomGridLevel, ("update_objs_poss",))
    if dict(env.actions.__members__) != dict(envs.EmptyEnv().actions.__members__):
        raise UnsupportedError(f"{type(env).__name__} has its own actions")
    return win


def _check_object(obj: Any) -> None:
    base = OBJECT_CLASSES.get(getattr(obj, "type", ""))
    if base is None or not isinstance(obj, base):
        raise UnsupportedError(f"{type(obj).__name__} is not modelled: it is not a MiniGrid object")
    if type(obj) is not base or not _OBJECT_RULES.isdisjoint(vars(obj)):
        _reject_overrides(obj, base, _OBJECT_RULES)
    if obj.type == "door" and obj.is_open and obj.is_locked:
        raise UnsupportedError("a door that is both open and locked is not modelled")


def collect_objects(env: MiniGridEnv, win: str) -> list[Any]:
    """Return the objects of a reset env, boxed ones too, except plain walls. May raise UnsupportedError."""
    _reject_overrides(env.grid, Grid, _GRID_RULES)
    if (env.grid.width, env.grid.height) != (env.width, env.height):
        raise UnsupportedError(
            f"env.grid is {env.grid.width}x{env.grid.height}, but the env declares {env.width}x{env.height}"
        )
    plain_wall, is_plain = OBJECT_CLASSES["wall"], _OBJECT_RULES.isdisjoint
    objects = [
        obj
        for obj in (*env.grid.grid, env.carrying)
        if obj is not None and not (type(obj) is plain_wall and is_plain(vars(obj)))
    ]
    for obj in objects:
        _check_object(obj)
    boxed = [obj.contains for obj in objects if obj.type == "box" and obj.contains is not None]
    for obj in boxed:
        _check_object(obj)
        if obj.type == "box" and obj.contains is not None:
            raise UnsupportedError("a box inside a box must be empty; deeper nesting is not modelled")

    doors = [id(obj) for obj in (*objects, *boxed) if obj.type == "door"]
    if len(set(doors)) < len(doors):
        raise UnsupportedError("one Door object stands in several cells; linked doors are not modelled")
    if win == "mission":
        if any(obj.type == "goal" for obj in objects) or not all(obj.can_pickup() for obj in boxed):
            raise UnsupportedError(
                "an env with a mission is not modelled if it has a goal, or a box with a non-portable object"
            )
    elif attribute := WIN_RULES[win][1]:
        target = getattr(env, attribute, None)
        if any(obj is target for obj in boxed) or sum(obj is target for obj in objects) != 1:
            raise UnsupportedError(
                f"the target, env.{attribute}, must stand in exactly one cell, outside any box"
            )
    return objects + boxed
