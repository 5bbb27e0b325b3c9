"""RoboCourier's arguments and states. A state includes the arguments, so it is sufficient for restoring."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from fairgrid.errors import InputError
from fairgrid.files import convert_to_type
from fairgrid.worlds.base import TRUNCATED, State
from fairgrid.worlds.courier.rules import DELIVERED

SCHEMA = "robocourier-state-v1"
MAX_GRID_SIZE = 128
MAX_COUNT = 1_000_000  # of steps, and of units of battery
MAX_REWARD = 1_000_000_000

ENTITIES = ("robot", "pickup", "dropoff", "charger")
REWARD_ARGUMENTS = ("step_cost", "delivery_reward", "battery_fail_penalty")
WORLD_ARGUMENTS = ("grid_size", "battery_max", *REWARD_ARGUMENTS, "use_stay")  # these identify a world

GridSize = Annotated[int, Meta(ge=2, le=MAX_GRID_SIZE)]
Count = Annotated[int, Meta(ge=1, le=MAX_COUNT)]
RewardMagnitude = Annotated[float, Meta(ge=0, le=MAX_REWARD)]
Position = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=2, max_length=2)]

_REWARD_RANGE = f"a number from 0 to {MAX_REWARD:,}"
_EXPECTED = {
    "grid_size": f"an integer from 2 to {MAX_GRID_SIZE}",
    "battery_max": f"an integer from 1 to {MAX_COUNT:,}",
    "step_cost": f"{_REWARD_RANGE} (it is subtracted)",
    "delivery_reward": _REWARD_RANGE,
    "battery_fail_penalty": f"{_REWARD_RANGE} (it is subtracted)",
    "use_stay": "true or false",
    "max_steps": f"an integer from 1 to {MAX_COUNT:,}",
}


class CourierArguments(Struct, frozen=True):
    """The parameters of the rules."""

    grid_size: GridSize = 10
    battery_max: Count = 30
    step_cost: RewardMagnitude = 0.1
    delivery_reward: RewardMagnitude = 10.0
    battery_fail_penalty: RewardMagnitude = 5.0
    use_stay: bool = False
    max_steps: Count = 200


class CourierState(Struct, forbid_unknown_fields=True):
    """The schema of a state."""

    schema: Literal["robocourier-state-v1"]
    grid_size: GridSize
    battery_max: Count
    step_cost: RewardMagnitude
    delivery_reward: RewardMagnitude
    battery_fail_penalty: RewardMagnitude
    use_stay: bool
    max_steps: Count
    step_count: Annotated[int, Meta(ge=0)]
    robot: Position
    pickup: Position
    dropoff: Position
    charger: Position
    has_package: bool  # stays true once the package is delivered
    battery: Annotated[int, Meta(ge=0)]


def _normalize_number(value: Any) -> Any:
    """Normalize a number, so that 10, 10.0 and NumPy's 10 are identical, as are 0.0 and -0.0."""
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_arguments(arguments: Mapping[str, Any]) -> CourierArguments:
    """Return `arguments` with their defaults, or raise InputError if one is unknown or invalid."""
    parsed = {}
    for name, value in arguments.items():
        if name not in _EXPECTED:
            raise InputError(f"unknown argument {name!r}, expected one of {', '.join(_EXPECTED)}")
        try:
            parsed[name] = msgspec.convert(_normalize_number(value), CourierArguments.__annotations__[name])
        except msgspec.ValidationError as error:
            raise InputError(f"{name} must be {_EXPECTED[name]}, got {value!r}") from error
    return CourierArguments(**parsed)


def make_start_state(arguments: CourierArguments, cells: Sequence[int]) -> State:
    """Return the initial state with `ENTITIES` at the row-major indexes `cells`."""
    grid_size = arguments.grid_size
    return {
        "schema": SCHEMA,
        **msgspec.structs.asdict(arguments),
        "step_count": 0,
        **{
            entity: [cell % grid_size, cell // grid_size]
            for entity, cell in zip(ENTITIES, cells, strict=True)
        },
        "has_package": False,
        "battery": arguments.battery_max,
    }


def validate_state(state: State) -> None:
    """Raise InputError unless `state` is a possible state under the arguments that it includes."""
    if violation := _find_violation(convert_to_type(state, CourierState, "not a RoboCourier state")):
        raise InputError(f"impossible RoboCourier state: {violation}")


def _find_violation(state: CourierState) -> str | None:
    for entity in ENTITIES:
        if max(position := getattr(state, entity)) >= state.grid_size:
            return f"{entity} must have coordinates < grid_size ({state.grid_size}), got {position}"
    if state.pickup in (state.dropoff, state.charger) or state.dropoff == state.charger:
        cells = state.pickup, state.dropoff, state.charger
        return f"pickup, dropoff and charger must be different cells, got {cells}"
    if state.battery > state.battery_max:
        return f"battery must be <= battery_max ({state.battery_max}), got {state.battery}"
    if state.step_count > state.max_steps:
        return f"step_count must be <= max_steps ({state.max_steps}), got {state.step_count}"
    if state.battery and state.robot == state.pickup and not state.has_package:
        return "has_package must be true on the pickup, got false"
    if state.robot == state.charger and 0 < state.battery < state.battery_max:
        return f"battery must be {state.battery_max} on the charger, got {state.battery}"
    return None


def get_untimed_outcome(state: State) -> int:
    """Return the outcome bits of `state`, ignoring `max_steps`."""
    if not state["battery"]:
        return TRUNCATED
    return DELIVERED if state["has_package"] and list(state["robot"]) == list(state["dropoff"]) else 0


def pack_state(state: State) -> np.ndarray:
    """Return the head of `state`."""
    cargo = state["has_package"], state["battery"]
    counters = state["step_count"], state["max_steps"]
    fields = *state["robot"], *state["pickup"], *state["dropoff"], *cargo, *state["charger"], *counters
    return np.array(fields, np.int32)


def unpack_state(head: np.ndarray, template: State) -> State:
    """Return the state of `head`. `template` is any state of the same world."""
    x, y, px, py, dx, dy, has_package, battery, cx, cy, step_count, max_steps = head.tolist()
    return template | {
        "max_steps": max_steps,
        "step_count": step_count,
        "robot": [x, y],
        "pickup": [px, py],
        "dropoff": [dx, dy],
        "charger": [cx, cy],
        "has_package": bool(has_package),
        "battery": battery,
    }
