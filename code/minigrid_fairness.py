"""The DoorKey release as four functions of a state: sample, validate, restore and search."""

import functools

from fairgrid.worlds.base import Source, State
from fairgrid.worlds.registry import make_source
from fairgrid.worlds.registry import restore_native as restore_env
from fairgrid.worlds.solver import require_solver

__all__ = ["restore_env", "sample_state", "shortest_path", "validate_state"]


@functools.cache
def _get_source() -> Source:
    return make_source("MiniGrid-DoorKey-8x8-v0", {}, max_steps=64)


def sample_state(seed: int) -> State:
    """Return the initial state that MiniGrid generates from `seed`."""
    return _get_source().generate(seed)


def validate_state(state: State) -> None:
    """Raise ValueError with the cause unless `state` is a valid state of the 8 x 8 board."""
    _get_source().world.validate_state(state)


def shortest_path(state: State) -> list[int] | None:
    """Return a shortest solution as MiniGrid action ids, or None if none fits in the remaining steps."""
    validate_state(state)
    world = _get_source().world
    solution = require_solver(world).solve(state)
    if solution is None or len(solution) > state["max_steps"] - state["step_count"]:
        return None
    return [world.spec.native_actions[action] for action in solution]
