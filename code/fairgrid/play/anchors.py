"""Anchor keys: short state hashes that are comparable across episodes and processes."""

from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from fairgrid.worlds.base import Simulator, State
from fairgrid.worlds.registry import infer_world


def _hash_anchor(task_id: str, node_key: bytes, step_count: int) -> str:
    return xxh3_128_hexdigest(task_id.encode() + node_key, step_count)[:20]


def compute_anchors(simulator: Simulator, slots: np.ndarray, task_ids: list[Any], time: bool) -> list[Any]:
    """Return the anchor key of each of `slots`, or None where its task id is None."""
    node_keys, step_counts = simulator.get_node_keys(simulator.save_snapshot(slots), unpadded=True)
    rows = zip(task_ids, node_keys, (step_counts * time).tolist(), strict=True)
    return [None if row[0] is None else _hash_anchor(*row) for row in rows]


def anchor_key(task_id: str, state: State, time: bool = True) -> str:
    """Return a hash of a task and a state that does not depend on the actions that reached the state.

    Keys agree between processes and machines that run the same version of fairgrid, and equal those of
    `env.anchor()` and `envs.anchors()`.

    Args:
        task_id: The full id of the task.
        state: A state of that task.
        time: Whether the hash includes the step count.

    Returns:
        A string of 20 hexadecimal characters.

    Raises:
        InputError: `state` has no known schema.
    """
    return _hash_anchor(task_id, infer_world(state).get_node_key(state), state["step_count"] * time)
