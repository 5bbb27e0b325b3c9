"""Upstream's own env: creation, restoration of a state, and comparison with a simulator."""

import functools
from typing import Any

import msgspec
import numpy as np

from fairgrid.errors import CheckError
from fairgrid.worlds.base import Simulator, State
from fairgrid.worlds.maze import geometry, rules, upstream
from fairgrid.worlds.maze.options import MazeOptions, convert_control_rate
from fairgrid.worlds.maze.state import find_center_landmark, get_landmark_cells
from fairgrid.worlds.maze.targets import restore_rng


def make_env(state: State, options: MazeOptions, seed: int | None, randomize_colors: bool = False) -> Any:
    """Create upstream's dm_env environment with the size, control rate and time limit of `state`."""
    step_seconds = state["substeps"] * rules.TIMESTEP
    arguments = msgspec.structs.asdict(options) | {
        "control_freq": 1 / step_seconds,
        "image_only_obs": options.image_only,
        "global_observables": options.global_observables or options.show_path,
    }
    env_factory = getattr(upstream.import_tasks(), "memory_maze_{size}x{size}".format_map(state))
    env = env_factory(seed=seed, randomize_colors=randomize_colors, **arguments)
    _unwrap_env(env)._time_limit = state["max_steps"] * step_seconds - 1e-3
    return env


def _unwrap_env(env: Any) -> Any:
    return _unwrap_env(env.env) if "env" in vars(env) else env


class _TextureRngStub:
    """A stub for the RNG from which upstream samples each block's wall texture."""

    def __init__(self, names: list[str]) -> None:
        self._names = iter([None, *names, None])  # the first and last are for unused wall tokens

    def choice(self, textures: list[Any]) -> Any:
        name = next(self._names)
        return next(texture for texture in textures if name in (None, texture.name))


def restore_env(state: State, options: MazeOptions, seed: int | None = None) -> tuple[Any, Any]:
    """Return upstream's env, created with `seed` and restored to `state`, and its current time step."""
    state = convert_control_rate(state, options)
    env = make_env(state, options, seed)
    base_env = _unwrap_env(env)
    task = base_env.task
    # Both patches are removed below, so that the next `reset` starts a random episode as usual.
    task.initialize_episode_mjcf = lambda _: _restore_layout(task, state)
    base_env.add_extra_hook("initialize_episode", functools.partial(_restore_physics, task, state))
    try:
        return env, env.reset()
    finally:
        del task.initialize_episode_mjcf
        base_env._hooks._initialize_episode.extra_hooks.pop()


def _restore_layout(task: Any, state: State) -> None:
    from dm_control import mjcf
    from labmaze.text_grid import TextGrid

    def to_text_grid(layer: np.ndarray) -> Any:
        return TextGrid("".join("".join(row) + "\n" for row in layer))

    arena, entities = task._maze_arena, geometry.make_wall_layer(state)
    cells = get_landmark_cells(state)
    entities[cells[0][::-1]] = "P"  # upstream requires a spawn cell; the ball is moved afterwards
    arena.maze._entity_layer = to_text_grid(entities)
    arena.maze._variations_layer = to_text_grid(geometry.make_floor_layer(state))
    arena.maze.regenerate = lambda: None
    arena.regenerate(_TextureRngStub(state["wall_textures"]))
    del arena.maze.regenerate

    colors_by_name = dict(zip(rules.COLORS, task._target_colors, strict=True))
    names = dict.fromkeys([*(landmark["color"] for landmark in state["landmarks"]), *rules.COLORS])
    task._target_colors[:] = [colors_by_name[name] for name in names]
    for target, color, cell in zip(task._targets, task._target_colors, cells, strict=False):
        target._texture.rgb1 = target._texture.rgb2 = color
        mjcf.get_attachment_frame(target.mjcf_model).pos = (*rules.to_metres(state["size"], *cell), 0)
    task._current_target_ix = state["target"]


def _restore_physics(task: Any, state: State, physics: Any, rng: np.random.RandomState) -> None:
    for name in ("qpos", "qvel", "qacc_warmstart"):
        getattr(physics.data, name)[:] = state[name]
    physics.data.time = state["step_count"] * state["substeps"] * rules.TIMESTEP
    task._targets_obtained = state["score"]
    touched = find_center_landmark(state) if state["middle_touched"] else None
    for index, target in enumerate(task._targets):
        target._activated = index == touched
        physics.bind(target.material).rgba[-1] = index != touched
    rng.set_state(restore_rng(state["rng_seed"], state["rng_draws"]).get_state())


def compare_rollouts(simulator: Simulator, upstream_env: Any, time_step: Any, max_steps: int) -> None:
    """Step both envs with the planner's actions, and compare them at every step.

    Args:
        simulator: A simulator with one slot and image observations.
        upstream_env: Upstream's env, in the same state.
        time_step: The current time step of `upstream_env`.
        max_steps: The number of steps to compare, unless the episode ends first.

    Raises:
        CheckError: The image, position, target, reward or end of the episode differs.
    """
    image = simulator.observe()[0]
    reward, outcome = 0.0, simulator.world.get_outcome(simulator.get_state(0))
    for step in range(max_steps + 1):
        state = simulator.get_state(0)
        matches = {
            "image": np.array_equal(image, time_step.observation),
            "position": state["qpos"] == upstream_env.physics.data.qpos.tolist(),
            "target": state["target"] == upstream_env.task._current_target_ix,
            "reward": reward == (time_step.reward or 0),
            "end": time_step.first() or time_step.last() == bool(outcome),
        }
        if mismatches := " and ".join(name for name, is_equal in matches.items() if not is_equal):
            raise CheckError(f"upstream's env differs in its {mismatches} at step {state['step_count']}")
        if outcome or step == max_steps:
            return
        action = simulator.world.plan(state)
        image, reward, outcome = simulator.step_one(action)
        time_step = upstream_env.step(action)
