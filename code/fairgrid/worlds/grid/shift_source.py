"""The generator of `doorkey-8x8-shifts`, and its env arguments."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fairgrid.errors import InputError, reject_unknown_options
from fairgrid.validation import validate_choice, validate_int
from fairgrid.worlds.base import PairedSource, State, World
from fairgrid.worlds.grid.shifts import FACTORS, Factor, apply_shift
from fairgrid.worlds.grid.world import ShiftWorld, format_protocol_name
from fairgrid.worlds.solver import require_solver

_BASE_MAX_STEPS = 64


class ShiftSettings(NamedTuple):
    """The normalized env arguments. Factors are in the order of `FACTORS`."""

    train_factors: list[Factor]
    validation_factors: list[Factor]  # always starts with "none", the reference of each pair
    max_steps: int


def _parse_factors(name: str, value: Any, required: Sequence[Factor] = ()) -> list[Factor]:
    if not (names := value if isinstance(value, list | tuple) else [value]):
        raise InputError(f"{name} must name at least one of {', '.join(FACTORS)}, got {value!r}")
    selected = {validate_choice(name, factor, FACTORS) for factor in (*names, *required)}
    return [factor for factor in FACTORS if factor in selected]


def _parse_settings(arguments: Mapping[str, Any], max_steps: int | None) -> ShiftSettings:
    reject_unknown_options(sorted(arguments.keys() - ShiftSettings._fields), ShiftSettings._fields)
    if max_steps is not None and "max_steps" in arguments:
        raise InputError(f"max_steps is given twice: {max_steps}, and {arguments['max_steps']} in env_args")
    return ShiftSettings(
        _parse_factors("train_factors", arguments.get("train_factors", "none")),
        _parse_factors("validation_factors", arguments.get("validation_factors", FACTORS), required=["none"]),
        validate_int("max_steps", arguments.get("max_steps", max_steps or _BASE_MAX_STEPS), start=1),
    )


class ShiftSource(PairedSource):
    """Enumerates (base task, factor) pairs by seed.

    The first seeds give each validation task under each validation factor. The rest cycle through the
    training tasks, with the training factors in rotation, so that any range of them is balanced.
    """

    upstream = ("minigrid", "gymnasium", "numpy")
    world: ShiftWorld
    settings: ShiftSettings

    def __init__(
        self,
        base_world: World,
        base_states: Mapping[str, Sequence[State]],
        arguments: Mapping[str, Any],
        max_steps: int | None,
    ) -> None:
        self.settings = _parse_settings(arguments, max_steps)
        protocol = format_protocol_name("doorkey-8x8-shifts", self.settings.max_steps)
        self.world = ShiftWorld(
            base_world.config | {"protocol": protocol, "doorkey_strata": False, "shifts": True}
        )
        self._train_states, self._validation_states = base_states["train"], base_states["validation"]
        self.seeds_per_base_task = len(self.settings.validation_factors)
        self.validation_seed_count = len(self._validation_states) * self.seeds_per_base_task

    def generate(self, seed: int) -> State:
        train_factors, validation_factors, max_steps = self.settings
        if seed < self.validation_seed_count:
            index, factor_index = divmod(seed, self.seeds_per_base_task)
            state, factor = self._validation_states[index], validation_factors[factor_index]
        else:
            epoch, index = divmod(seed - self.validation_seed_count, len(self._train_states))
            state, factor = self._train_states[index], train_factors[(index + epoch) % len(train_factors)]
        # Shift before setting `max_steps`, so that every step limit gives the same boards.
        return apply_shift(state, factor, require_solver(self.world).solve) | {"max_steps": max_steps}

    def cross_check(self, seed: int, state: State, solution: Sequence[int] | None, thorough: bool) -> None:
        from fairgrid.worlds.grid.differential import compare_rollout, sample_actions

        if thorough:  # the world's verifier replays every solution in MiniGrid
            actions = sample_actions(self.world, solution or [], random.Random(seed))
            compare_rollout(self.world, state, self.world.restore_native(state), actions, frames=False)
