"""Splits an env into its layers (the MiniGrid env and its wrappers), and infers its action names."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from typing import Any

import gymnasium

from fairgrid.errors import InputError, LimitError, UnsupportedError
from fairgrid.worlds.grid.envs import CHECKERS
from fairgrid.worlds.grid.schema import MAX_SIDE
from fairgrid.worlds.hosted.schema import MAX_ACTIONS

_MINIGRID_METHODS = ("_gen_grid", "_rand_int", "gen_obs", "get_frame", "front_pos")
_FORWARDING_TRIALS = 8
_MOVE_ACTIONS = ("east", "south", "west", "north", "pickup", "drop", "toggle", "done")  # of MoveActionWrapper


def _is_minigrid_env(value: Any) -> bool:
    """Return whether `value` is a `MiniGridEnv`, or an instance of a copy of that class."""
    return all(hasattr(type(value), name) for name in _MINIGRID_METHODS)


def _list_chain(env: Any, ancestors: Sequence[Any] = ()) -> list[tuple[Any, str]]:
    """Return the layers from the MiniGrid env (if any) out to `env`, each with its inner env's attribute."""
    if isinstance(env, gymnasium.Wrapper):
        candidates = {"env": env.env}
    elif _is_minigrid_env(env):
        return [(env, "")]
    else:
        candidates = vars(env) if isinstance(env, gymnasium.Env) and env not in ancestors else {}
    chains = [
        [*chain, (env, name)]
        for name, value in candidates.items()
        if (chain := _list_chain(value, [*ancestors, env]))
    ]
    if len({id(chain[0][0]) for chain in chains}) > 1:
        names = ", ".join(chain[-1][1] for chain in chains)
        raise UnsupportedError(f"{type(env).__name__} has several MiniGrid envs ({names}); expected one")
    return max(chains, key=len, default=[])


def unwrap_env(env: Any) -> tuple[list[Any], int | None]:
    """List the layers of `env`, removing any `TimeLimit`.

    That wrapper's counter would make time a part of every state, and would not count invalid replies.

    Returns:
        The MiniGrid env followed by its wrappers and owners, and the step limit of any `TimeLimit`.

    Raises:
        UnsupportedError: `env` does not contain exactly one MiniGrid env.
    """
    if not (chain := _list_chain(env)):
        name = type(getattr(env, "unwrapped", env)).__name__
        raise UnsupportedError(f"{name} is not a MiniGridEnv, and its __init__ stores none in an attribute")
    layers, limits = [chain[0][0]], []
    for layer, attribute in chain[1:]:
        if type(layer) is gymnasium.wrappers.TimeLimit:
            limits.append(layer._max_episode_steps)
        elif type(layer) not in CHECKERS:
            setattr(layer, attribute, layers[-1])
            layers.append(layer)
    return layers, min(limits, default=None)


def find_owners(layers: Sequence[Any]) -> list[Any]:
    """Return the layers that keep the env below in an attribute without being a `gymnasium.Wrapper`."""
    return [layer for layer in layers[1:] if not isinstance(layer, gymnasium.Wrapper)]


def check_owners(layers: Sequence[Any]) -> None:
    """Raise UnsupportedError if an owner no longer refers to the env that its `__init__` made."""
    for owner in find_owners(layers):
        inner = layers[layers.index(owner) - 1]
        if not any(value is inner for value in vars(owner).values()):
            raise UnsupportedError(
                f"{type(owner).__name__}.reset replaces its MiniGrid env; create it once, in __init__"
            )


def validate_grid_size(grid: Any) -> tuple[int, int]:
    """Return the width and height of an env or a grid, or raise LimitError if one exceeds MAX_SIDE."""
    if max(grid.width, grid.height) > MAX_SIDE:
        raise LimitError(f"a {grid.width}x{grid.height} board is past the limit of {MAX_SIDE} a side")
    return int(grid.width), int(grid.height)


def _count_actions(layer: Any) -> int:
    space = layer.action_space
    if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
        raise UnsupportedError(f"{type(layer).__name__}.action_space must be Discrete(n), got {space}")
    if space.n > MAX_ACTIONS:
        raise LimitError(f"{space.n:,} actions are past the limit of {MAX_ACTIONS}")
    return int(space.n)


def _find_forwarded_action(owner: Any, inner: Any, action: int) -> int | None:
    """Return the action that `owner.step(action)` most often passes to `inner`, if it passes exactly one."""
    calls: list[int] = []
    forwarded, step = Counter[tuple[int, ...]](), inner.step

    def record_step(inner_action: Any) -> Any:
        calls.append(int(inner_action))
        return step(inner_action)

    inner.step = record_step
    try:
        for seed in range(_FORWARDING_TRIALS):
            owner.reset(seed=seed)
            calls.clear()
            owner.step(action)
            forwarded[tuple(calls)] += 1
    finally:
        del inner.step
    most_common = (action,) if (action,) in forwarded else forwarded.most_common(1)[0][0]
    return most_common[0] if len(most_common) == 1 else None


def _infer_raw_names(layers: Sequence[Any]) -> list[str | None]:
    *inner, layer = layers
    count = _count_actions(layer)
    if (declared := getattr(layer, "action_names", None)) is not None:
        if len(declared) != count or len({_normalize_name(name) for name in declared} - {""}) != count:
            raise InputError(
                f"{type(layer).__name__}.action_names must be {count} different names, got {declared!r:.80}"
            )
        return list(declared)
    if not inner:
        members = layer.actions if isinstance(layer.actions, type) and issubclass(layer.actions, Enum) else ()
        names_by_value = {member.value: member.name for member in members}
        return [names_by_value.get(action) for action in range(count)]
    if type(layer).__name__ == "MoveActionWrapper":
        return list(_MOVE_ACTIONS[:count])
    inner_names = _infer_raw_names(inner)
    if not isinstance(layer, gymnasium.Wrapper):
        forwarded = (_find_forwarded_action(layer, inner[-1], action) for action in range(count))
        return [None if action is None else inner_names[action] for action in forwarded]
    if isinstance(layer, gymnasium.ActionWrapper):
        mapped_actions = [[int(layer.action(action)) for _ in range(99)] for action in range(count)]
        # If a wrapper maps an action randomly, the action keeps its own name.
        return [
            inner_names[trials[0] if len(set(trials)) == 1 else action]
            for action, trials in enumerate(mapped_actions)
        ]
    return inner_names if count == len(inner_names) else [None] * count


def _normalize_name(name: object) -> str:
    return re.sub(r"\W+", "_", str(name).lower()).strip("_")[:64]


def infer_action_names(layers: Sequence[Any]) -> list[str]:
    """Return names from a layer's `action_names`, else from the env's `actions`, else like "action_3"."""
    names = [name and _normalize_name(name) for name in _infer_raw_names(layers)]
    return [name if name and names.count(name) == 1 else f"action_{n}" for n, name in enumerate(names)]
