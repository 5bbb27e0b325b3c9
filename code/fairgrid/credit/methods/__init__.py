"""Credit methods: functions from `Rollouts` to an array with one advantage estimate per step.

Methods that compare rollouts give zeros to a group whose rollouts are all equal. Most trainers add an
epsilon to each standard deviation; here `epsilon` defaults to 0, except in `graphgpo` and `tree_grpo`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fairgrid.credit.methods.episode_level import dr_grpo, grpo, rloo, tree_grpo
from fairgrid.credit.methods.graph_based import graphgpo, rewardflow
from fairgrid.credit.methods.step_level import beacon, gigpo, hgpo, proxmo
from fairgrid.credit.methods.value_based import gae, reinforce, reinforce_plus_plus, vineppo
from fairgrid.credit.rollouts import ExactRollouts, Rollouts
from fairgrid.errors import FairgridError, InputError
from fairgrid.oracle.probabilities import convert_to_floats
from fairgrid.oracle.trajectories import MAX_CREDIT
from fairgrid.user_code import format_user_error
from fairgrid.validation import validate_choice

Method = Callable[[Any], Any]

METHODS: dict[str, Method] = {
    "grpo": grpo,
    "rloo": rloo,
    "gigpo": gigpo,
    "dr-grpo": dr_grpo,
    "gigpo-std": functools.partial(gigpo, std=True),
    "gigpo-timed": functools.partial(gigpo, time=True),
    "grpo-steps": functools.partial(grpo, over_steps=True),
    "rloo-steps": functools.partial(rloo, over_steps=True),
    "gigpo-steps": functools.partial(gigpo, over_steps=True),
    "hgpo": hgpo,
    "reinforce": reinforce,
    "reinforce++": reinforce_plus_plus,
    "gae": gae,
    "vineppo": vineppo,
    "graphgpo": graphgpo,
    "rewardflow": rewardflow,
    "beacon": beacon,
    "proxmo": proxmo,
    "tree-grpo": tree_grpo,
}
NEED_NO_GROUPS = ("reinforce", "reinforce++", "gae", "vineppo")

# Reference points for a method's scores: the upper bound, no information, and two plausible but biased rules.
CONTROLS: dict[str, Callable[[ExactRollouts], np.ndarray]] = {
    "exact": lambda rollouts: rollouts.advantages,
    "constant": lambda rollouts: np.ones(len(rollouts.rewards)),
    "progress": lambda rollouts: np.where(rollouts.closer, 1.0, -1.0),
    "changed": lambda rollouts: np.where(rollouts.changed, 1.0, -1.0),
}


def chosen_baselines(names: Iterable[str], own: Mapping[str, Method]) -> dict[str, Method]:
    """Look up built-in methods by name.

    Args:
        names: Keys of `METHODS`, in any letter case.
        own: The user's methods, whose names must differ from `names` and from those of the controls.

    Returns:
        The built-in methods by lower-case name.

    Raises:
        InputError: A name is unknown or reserved, or `own` is not a mapping to functions.
    """
    names = [names] if isinstance(names, str) else names
    selected = [validate_choice("baseline", name.strip(), METHODS) for name in names]
    if not isinstance(own, Mapping) or not all(map(callable, own.values())):
        raise InputError(f"methods must be a dict from names to functions, got {own!r:.80}")
    if reserved := own.keys() & {*selected, *CONTROLS}:
        raise InputError(f"methods must not use the name of a baseline or control, got {reserved.pop()!r}")
    return {name: METHODS[name] for name in selected}


def checked_credit(name: str, method: Method, rollouts: Rollouts) -> np.ndarray:
    """Call a method on a read-only view of the rollouts and validate its result.

    Args:
        name: The method's name, for error messages.
        method: Returns one number per step, as a flat array or as one list per episode.
        rollouts: The batch.

    Returns:
        One advantage estimate per step.

    Raises:
        InputError: The method raised an exception, or its result has the wrong shape or is not finite.
        FairgridError: The method raised it.
    """
    fields = {field.name: vars(rollouts)[field.name] for field in dataclasses.fields(rollouts)}
    fields |= {
        key: np.broadcast_to(value, value.shape)
        for key, value in fields.items()
        if isinstance(value, np.ndarray)
    }
    try:
        result = method(type(rollouts)(**fields))
        is_nested = isinstance(result, list) and any(hasattr(item, "__len__") for item in result[:1])
        credit = (
            np.concatenate(list(map(convert_to_floats, result))) if is_nested else convert_to_floats(result)
        )
    except FairgridError:
        raise
    except Exception as error:
        raise InputError(f"the method {name} failed: {format_user_error(error)}") from error
    if credit.shape != rollouts.rewards.shape or not (abs(credit) <= MAX_CREDIT).all():
        raise InputError(
            f"the method {name} must return a finite number for each of the {len(rollouts.rewards):,} steps, "
            f"got {result!r:.80}"
        )
    return credit
