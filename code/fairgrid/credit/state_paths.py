"""Converts the states that episodes visited to the fields of `Rollouts`."""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import numpy as np


def index_state_paths[Key: Hashable](
    paths: Iterable[Iterable[Key]],
    get_milestones: Callable[[Key], Collection[str]],
    describe_state: Callable[[Key], str],
) -> dict[str, Any]:
    """Number the states of episodes, and flag the steps that reach a new milestone.

    Args:
        paths: Per episode, the key of its initial state and then of the state after each step.
        get_milestones: Maps a key to the milestones that hold in its state. It is called once per key.
        describe_state: Maps a key to the text of its state.

    Returns:
        The `Rollouts` fields `states`, `next_states`, `milestones` and `describe_state`.
    """
    indexes: dict[Key, int] = {}
    index_paths = [[indexes.setdefault(key, len(indexes)) for key in path] for path in paths]
    keys = list(indexes)
    state_milestones = list(map(get_milestones, keys))
    states, next_states, milestones = [], [], []
    for path in index_paths:
        states += path[:-1]
        next_states += path[1:]
        reached = set(state_milestones[path[0]])
        for index in path[1:]:
            milestones.append(not reached.issuperset(state_milestones[index]))
            reached.update(state_milestones[index])
    return {
        "states": np.array(states),
        "next_states": np.array(next_states),
        "milestones": np.array(milestones),
        "describe_state": lambda index: describe_state(keys[index]),
    }
