"""The table env's step as one Numba kernel, which avoids PyTorch's per-call overhead on the CPU."""

from typing import Any

import numpy as np

from fairgrid.errors import InputError
from fairgrid.play.accelerators.tables import Tables
from fairgrid.play.accelerators.transition import EnvState, build_transition
from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED
from fairgrid.worlds.compiled import compile_inline, compile_kernel, run_in_threads
from fairgrid.worlds.raw_bytes import copy_bytes

_ENVS_PER_THREAD = 4096


@compile_inline
def _select(condition: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


@compile_inline
def _get_row(table: np.ndarray, index: int) -> Any:
    return table[np.uint64(index)] + 0  # widened, so that all fields of a state have the same type


_advance = build_transition(_select, _get_row, compile_inline).advance


@compile_kernel
def _step(
    start: int,
    stop: int,
    tables: Tables,
    action_count: int,
    mode: int,
    inputs: tuple[np.ndarray, ...],
    outputs: tuple[np.ndarray, ...],
) -> bool:
    """Step the slots in `range(start, stop)`. Return False if a state is out of range for `tables`."""
    tasks, nodes, step_counts, streams, actions = inputs
    states, flags, rewards, observations = outputs
    for slot in range(start, stop):
        task, node = _get_row(tasks, slot), _get_row(nodes, slot)
        state = EnvState(task, node, _get_row(step_counts, slot), _get_row(streams, slot))
        if not (0 <= task < len(tables.starts) and 0 <= node < len(tables.outcomes)):
            return False
        if not 0 <= state.step_count <= tables.budgets[state.task]:
            return False
        action = _get_row(actions, slot)
        state, reached, outcome, rewards[slot] = _advance(tables, action_count, mode, state, action)
        for field in range(4):
            states[field, slot], states[4 + field, slot] = state[field], reached[field]
        for flag, bit in enumerate((TERMINATED, TRUNCATED, SUCCESS)):
            flags[flag, slot] = outcome & bit
    stride = observations.strides[0]
    for slot in range(start, stop):  # a separate loop, so that cache misses in a large table overlap
        copy_bytes(observations, slot * stride, tables.observations, states[1, slot] * stride, stride)
    return True


def step_arrays(
    tables: Tables, action_count: int, mode: int, inputs: tuple[np.ndarray, ...]
) -> tuple[np.ndarray, ...]:
    """Step a batch of episodes.

    Args:
        tables: The tables, as NumPy arrays.
        action_count: The number of valid actions.
        mode: An index into `AUTORESET_MODES`.
        inputs: The four fields of `EnvState` and the actions, each of shape [envs].

    Returns:
        The fields of the next state and of the reached state [8, envs]; terminated, truncated and success [3,
        envs]; the rewards; and the rows of `tables.observations`.

    Raises:
        InputError: A state is out of range for `tables`.
    """
    env_count, observations = len(inputs[0]), tables.observations
    outputs = (
        np.empty((8, env_count), np.int32),
        np.empty((3, env_count), bool),
        np.empty(env_count, np.float32),
        np.empty((env_count, *observations.shape[1:]), observations.dtype),
    )
    if not all(
        run_in_threads(_step, env_count, _ENVS_PER_THREAD, tables, action_count, mode, inputs, outputs)
    ):
        raise InputError("state must come from this env, got an out-of-range task, node or step_count")
    return outputs
