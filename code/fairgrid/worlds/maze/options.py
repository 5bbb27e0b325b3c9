"""Upstream's env options, under upstream's names."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from fairgrid.errors import InputError, reject_unknown_options
from fairgrid.files import convert_to_type
from fairgrid.worlds.base import State
from fairgrid.worlds.maze import rules
from fairgrid.worlds.maze.models import ModelOptions

_PHYSICS_RATE = round(1 / rules.TIMESTEP)


class MazeOptions(msgspec.Struct, frozen=True):
    """The keyword arguments of upstream's `memory_maze_NxN` functions."""

    # None keeps the rate of the state.
    control_freq: Annotated[float, msgspec.Meta(ge=1, le=_PHYSICS_RATE)] | None = None
    discrete_actions: bool = True
    image_only_obs: bool | None = None  # None: unless `global_observables` is set
    target_color_in_image: bool = True
    global_observables: bool = False
    top_camera: bool = False
    good_visibility: bool = False
    show_path: bool = False
    # Below 64, upstream's border covers the whole image. 480 is the height of MuJoCo's offscreen buffer.
    camera_resolution: Annotated[int, msgspec.Meta(ge=64, le=480)] = 64

    @property
    def model_options(self) -> ModelOptions:
        return ModelOptions(self.good_visibility, self.top_camera)

    @property
    def image_only(self) -> bool:
        return not self.global_observables if self.image_only_obs is None else self.image_only_obs


def parse_options(values: Mapping[str, Any]) -> MazeOptions:
    """Return `values` as options, or raise InputError if one is unknown or invalid."""
    if "randomize_colors" in values:
        raise InputError(
            "randomize_colors is not an env option, because colors are part of a task: "
            """build a suite with --env-args '{"randomize_colors": true}'"""
        )
    reject_unknown_options(values, MazeOptions.__struct_fields__)
    options = convert_to_type(dict(values), MazeOptions, "invalid Memory Maze option")
    if options.control_freq and not math.isclose(
        options.control_freq * _count_substeps(options), _PHYSICS_RATE
    ):
        raise InputError(
            f"control_freq must divide the physics rate of {_PHYSICS_RATE} Hz (such as 4, 20 or 40), "
            f"got {options.control_freq:g}"
        )
    if options.image_only and not options.target_color_in_image:
        raise InputError(
            "target_color_in_image=False requires image_only_obs=False, or the target is unobservable"
        )
    return options


def _count_substeps(options: MazeOptions) -> int:
    assert options.control_freq
    return round(_PHYSICS_RATE / options.control_freq)


def convert_control_rate(state: State, options: MazeOptions) -> State:
    """Return `state` with its steps counted at `options.control_freq`. Durations in seconds are kept."""
    if options.control_freq is None:
        return state
    old, new = state["substeps"], _count_substeps(options)
    step_count, remainder = divmod(state["step_count"] * old, new)
    max_steps = math.ceil(state["max_steps"] * old / new)
    if remainder or max_steps > rules.MAX_STEPS:
        raise InputError(
            f"control_freq={options.control_freq:g} must give an integer step_count and max_steps <= "
            f"{rules.MAX_STEPS:,}, got step {state['step_count'] * old / new:g} of {max_steps:,} "
            f"from a state at {_PHYSICS_RATE / old:g} Hz"
        )
    return state | {"substeps": new, "step_count": step_count, "max_steps": max_steps}
