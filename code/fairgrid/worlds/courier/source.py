"""Initial states for a suite. Odd seeds need the charger and even seeds do not, if both kinds exist.

Uniform layouts would rarely test the battery: by default only about one in 700 needs the charger. Rejection
sampling would stall under other arguments, so routes are counted by the lengths of their two legs and sampled
directly.
"""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from fairgrid.errors import InputError
from fairgrid.worlds.base import Source, State
from fairgrid.worlds.courier.schema import CourierArguments, make_start_state, parse_arguments
from fairgrid.worlds.courier.world import CourierWorld, make_world
from fairgrid.worlds.solver import require_solver

_MAX_ATTEMPTS = 256


def _sample_index(weights: np.ndarray, rng: random.Random) -> int:
    """Sample an index by `weights`. Unlike NumPy's, Python's `random()` is stable across versions."""
    cumulative = np.cumsum(weights)
    return int(np.searchsorted(cumulative, int(rng.random() * int(cumulative[-1])), "right"))


class _RouteSampler:
    """Samples the (robot, pickup, dropoff) routes whose leg lengths have `allowed[first, second]` set."""

    def __init__(self, grid_size: int, allowed: np.ndarray) -> None:
        self._allowed = allowed.astype(np.int64)
        self._axis_distances = np.abs(np.subtract.outer(np.arange(grid_size), np.arange(grid_size)))
        axis_counts = [np.bincount(row, minlength=grid_size) for row in self._axis_distances]
        distance_counts = np.array([np.convolve(ys, xs) for ys in axis_counts for xs in axis_counts])
        # [pickup, distance to the robot]: the number of allowed dropoffs, excluding the robot's cell.
        dropoff_counts = (distance_counts.astype(float) @ allowed.T).astype(np.int64)
        self._dropoff_counts = dropoff_counts - self._allowed.diagonal()
        self._route_counts = (distance_counts * self._dropoff_counts).sum(1)

    def __bool__(self) -> bool:
        return bool(self._route_counts.any())

    def sample(self, rng: random.Random, max_distance: int) -> list[int] | None:
        """Sample a uniform route and a charger within `max_distance` of the pickup, or return None."""
        pickup = _sample_index(self._route_counts, rng)
        y, x = divmod(pickup, len(self._axis_distances))
        distances = np.add.outer(self._axis_distances[y], self._axis_distances[x]).ravel()
        robot = _sample_index(self._dropoff_counts[pickup][distances], rng)
        dropoffs = self._allowed[distances[robot]][distances]
        dropoffs[robot] = 0
        cells = [robot, pickup, _sample_index(dropoffs, rng)]
        chargers = distances <= max_distance
        chargers[cells] = False
        return [*cells, _sample_index(chargers, rng)] if chargers.any() else None


class CourierSource(Source):
    """The task generator for one set of arguments."""

    world: CourierWorld

    def __init__(self, arguments: CourierArguments) -> None:
        self.world = make_world(arguments)
        grid_size, battery = arguments.grid_size, arguments.battery_max
        first, second = np.ogrid[: 2 * grid_size - 1, : 2 * grid_size - 1]
        possible = (first > 0) & (second > 0) & (first + second <= arguments.max_steps)
        self._direct_routes = _RouteSampler(grid_size, possible & (first + second < battery))
        if not self._direct_routes:
            raise InputError(
                "a delivery requires battery_max >= 3 and max_steps >= 2, "
                f"got battery_max={battery} and max_steps={arguments.max_steps}"
            )
        # One charger can at most double a leg.
        possible &= np.maximum(first, second) <= 2 * (battery - 1)
        self._charging_routes = _RouteSampler(grid_size, possible & (first + second >= battery))

    def generate(self, seed: int) -> State:
        arguments, rng = self.world.arguments, random.Random(seed)
        for _ in range(_MAX_ATTEMPTS if seed % 2 and self._charging_routes else 0):
            # The robot passes the pickup before or after the charger, so one charge must span the two.
            if cells := self._charging_routes.sample(rng, arguments.battery_max - 1):
                state = make_start_state(arguments, cells)
                solution = require_solver(self.world).solve(state)
                if solution and len(solution) <= arguments.max_steps:
                    return state
        cells = self._direct_routes.sample(rng, 2 * arguments.grid_size)
        assert cells is not None
        return make_start_state(arguments, cells)


def make_source(env: str | type, arguments: Mapping[str, Any], max_steps: int | None) -> CourierSource:
    """Return the source for the env id "robocourier" with the rules in `arguments`."""
    if str(env).lower() != CourierWorld.kind:
        raise InputError(f"env must be {CourierWorld.kind!r}, with its sizes as arguments, got {env!r}")
    if max_steps is not None:
        if "max_steps" in arguments:
            raise InputError(f"max_steps is given twice, as {arguments['max_steps']!r} and {max_steps}")
        arguments = {**arguments, "max_steps": max_steps}
    return CourierSource(parse_arguments(arguments))
