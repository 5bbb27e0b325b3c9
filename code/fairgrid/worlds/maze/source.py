"""Initial states by seed: the first episode of upstream's env created with that seed."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from fairgrid.errors import CheckError, InputError, UnsupportedError
from fairgrid.validation import validate_bool, validate_choice, validate_int
from fairgrid.worlds.base import Source, State
from fairgrid.worlds.maze import native, rules, upstream
from fairgrid.worlds.maze.generation import generate_state
from fairgrid.worlds.maze.options import MazeOptions, convert_control_rate, parse_options
from fairgrid.worlds.maze.world import NATIVE_STEPS, SUITE_OPTIONS, MazeWorld

_ARGUMENTS = (*SUITE_OPTIONS, "control_freq", "max_steps", "randomize_colors")


class MazeSource(Source):
    """The task generator for one maze size."""

    upstream = (*upstream.PINNED_VERSIONS, "numpy")
    world: MazeWorld

    def __init__(self, size: int, arguments: Mapping[str, Any], max_steps: int | None) -> None:
        if unknown := [name for name in arguments if name not in _ARGUMENTS]:
            raise InputError(f"unknown argument {unknown[0]!r}, expected one of {', '.join(_ARGUMENTS)}")
        values = dict(arguments)
        steps = values.pop("max_steps", max_steps)
        if max_steps is not None and steps != max_steps:
            raise InputError(f"max_steps is given twice, as {steps!r} and {max_steps}")
        if steps is not None:
            steps = validate_int("max_steps", steps, rules.MAX_STEPS + 1, 1)
        self._max_steps = steps
        self._randomize_colors = validate_bool("randomize_colors", values.pop("randomize_colors", False))
        self._options, defaults = parse_options(values), MazeOptions()
        changed = [name for name in SUITE_OPTIONS if getattr(self._options, name) != getattr(defaults, name)]
        suite_options = {name: values[name] for name in changed}
        self.world = MazeWorld({"size": size} | ({"options": suite_options} if suite_options else {}))
        self._is_cross_checked = False

    def generate(self, seed: int) -> State:
        validate_int("seed", seed, 2**32)
        state = generate_state(self.world.size, seed, self._options.model_options, self._randomize_colors)
        state = convert_control_rate(state, self._options)
        return state | {"max_steps": self._max_steps or state["max_steps"]}

    def cross_check(self, seed: int, state: State, solution: Sequence[int] | None, thorough: bool) -> None:
        """Compare only the first `thorough` seed, because upstream takes seconds to create a maze."""
        if not thorough or self._is_cross_checked:
            return
        simulator = self.world.make_simulator([], 1, "rgb")
        simulator.set_state(0, state)
        with closing(native.make_env(state, self._options, seed, self._randomize_colors)) as upstream_env:
            try:
                native.compare_rollouts(simulator, upstream_env, upstream_env.reset(), NATIVE_STEPS)
            except CheckError as error:
                raise UnsupportedError(str(error)) from error
        self._is_cross_checked = True


def make_source(env: str | type, arguments: Mapping[str, Any], max_steps: int | None) -> MazeSource:
    """Return the source for the env id `env`, such as "memory-maze-9x9"."""
    sizes = {rules.get_env_id(size): size for size in rules.SIZES}
    source = MazeSource(sizes[validate_choice("env", env, sizes)], arguments, max_steps)
    upstream.require_packages()  # last, so that invalid arguments are reported without the extra
    return source
