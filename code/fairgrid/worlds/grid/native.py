"""Converts states to and from Farama's MiniGrid envs, the reference implementation for the engine."""

import copy
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # its banner would corrupt --json output

from minigrid.core import world_object
from minigrid.core.constants import COLORS
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.envs import DoorKeyEnv, EmptyEnv, UnlockEnv, UnlockPickupEnv
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import RGBImgObsWrapper

from fairgrid.errors import CheckError, UnsupportedError
from fairgrid.worlds.base import State
from fairgrid.worlds.grid.cells import COLOUR_NAMES, DOOR, EMPTY, LAVA, OBJECT_NAMES, UNSEEN
from fairgrid.worlds.grid.missions import native as missions
from fairgrid.worlds.grid.rasterize import vectorize_drawing
from fairgrid.worlds.grid.rules import WAIT, compute_win_reward
from fairgrid.worlds.grid.schema import IN_HAND, MISSION, V1, V1_IMPLIES

OBJECT_CLASSES = {name: getattr(world_object, name.title()) for name in OBJECT_NAMES[EMPTY + 1 :]}
_PALETTE = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [112, 39, 195], [255, 255, 0], [100, 100, 100]]
# Win rule -> (a Farama class whose `step` implements it, the attribute that holds its target).
WIN_RULES = {"goal": (EmptyEnv, None), "pickup": (UnlockPickupEnv, "obj"), "open": (UnlockEnv, "door")}


def make_object(triple: Sequence[int]) -> Any:
    """Return the MiniGrid object for an (object id, colour, state) triple, or None for an empty cell."""
    # WorldObj.decode would lose the colour of goals and lava.
    object_id, colour, state = triple
    if object_id == EMPTY:
        return None
    if object_id == DOOR:
        return world_object.Door(COLOUR_NAMES[colour], is_open=state == 0, is_locked=state == 2)
    if object_id != LAVA:
        return OBJECT_CLASSES[OBJECT_NAMES[object_id]](COLOUR_NAMES[colour])
    lava = world_object.Lava()
    lava.color = COLOUR_NAMES[colour]
    return lava


def draw_tile(triple: Sequence[int], agent_dir: int | None, size: int, highlight: bool = False) -> np.ndarray:
    """Render one `size` x `size` tile with MiniGrid. Raises UnsupportedError if its palette is modified."""
    if triple[0] == UNSEEN:  # the margin of a board that is smaller than its frame
        return np.zeros((size, size, 3), np.uint8)
    if [COLORS[name].tolist() for name in COLOUR_NAMES] != _PALETTE:
        raise UnsupportedError("minigrid's COLORS was modified, but frames require the default palette")
    if obj := make_object(triple):
        obj.render = functools.partial(vectorize_drawing(type(obj).render), obj)
    # MiniGrid's cache is keyed by triple, so it may hold a tile rendered by a user's subclass.
    no_cache, render_tile = SimpleNamespace(tile_cache={}), vectorize_drawing(Grid.render_tile.__func__)
    return render_tile(no_cache, obj, agent_dir, highlight, size).astype(np.uint8)


def _reset_to_state(env: MiniGridEnv, state: State, *, seed: Any = None, options: Any = None) -> Any:
    _set_state(env, state)
    return env.gen_obs(), {}


def _set_state(env: MiniGridEnv, state: State) -> None:
    env.grid = Grid(state["width"], state["height"])
    rows = zip(*state["grid"], strict=True)
    env.grid.grid = [None if cell[0] == EMPTY else make_object(cell) for row in rows for cell in row]
    env.agent_pos, env.agent_dir = tuple(state["agent_pos"]), state["agent_dir"]
    env.carrying = make_object(state["carrying"]) if state["carrying"] else None
    env.mission, env.step_count = state["mission"], state["step_count"]

    def get_object(position: list[int]) -> Any:
        return env.carrying if position == IN_HAND else env.grid.get(*position)

    for item in state.get("contents", ()):
        get_object(item["position"]).contains = make_object(item["object"])
    if state["schema"] == MISSION:
        missions.restore_mission(env, state, get_object)
    elif attribute := WIN_RULES[state.get("win", "goal")][1]:
        placeholder = world_object.Door("grey")  # a placeholder for a destroyed target
        setattr(env, attribute, get_object(state["target"]) if state["target"] else placeholder)


class _ConstantMission:
    """A picklable function without arguments, as MissionSpace requires."""

    __code__ = (lambda: None).__code__

    def __init__(self, text: str) -> None:
        self.text = text

    def __call__(self) -> str:
        return self.text


@functools.lru_cache(64)
def _make_blank_env(cls: type, view_size: int) -> MiniGridEnv:
    return cls(agent_view_size=view_size, highlight=False, render_mode="rgb_array")


def restore_env(state: State, tile_size: int, shared_spaces: bool = False) -> MiniGridEnv:
    """Create a Farama env in `state`, whose `reset` returns to that state.

    The class is selected by the win rule and never imported by `env_id`, so a suite cannot execute code.

    Args:
        state: A validated state.
        tile_size: The env's tile size in pixels.
        shared_spaces: Whether to reuse cached spaces, whose construction dominates the cost. Only for a
            temporary env that is never reset.

    Returns:
        The unwrapped env.
    """
    completed = V1_IMPLIES | state
    cls = WIN_RULES[completed["win"]][0]
    if completed["win"] == "goal" and state["env_id"].startswith("MiniGrid-DoorKey"):
        cls = DoorKeyEnv
    if state["schema"] == MISSION:
        cls = missions.get_env_class(state)
    if shared_spaces:
        env = copy.copy(_make_blank_env(cls, completed["view_size"]))
    else:
        env = _make_blank_env.__wrapped__(cls, completed["view_size"])
        env.reset = functools.partial(_reset_to_state, env, copy.deepcopy(state))
        env.observation_space["mission"] = MissionSpace(_ConstantMission(state["mission"]))
    env.width, env.height, env.max_steps = state["width"], state["height"], state["max_steps"]
    env.see_through_walls, env.tile_size = completed["see_through_walls"], tile_size
    _set_state(env, state)
    return env


def capture_state(env: MiniGridEnv, env_id: str, schema: str, win: str, ending: str | None = None) -> State:
    """Return the state of a supported Farama env. `ending` is passed in because envs do not record it."""
    width, cells = env.grid.width, env.grid.grid
    triples = [[EMPTY, 0, 0] if cell is None else list(cell.encode()) for cell in cells]
    state = {
        "schema": schema,
        "env_id": env_id,
        "mission": str(env.mission),
        "width": int(width),
        "height": int(env.grid.height),
        "max_steps": int(env.max_steps),
        "step_count": int(env.step_count),
        "grid": [triples[x::width] for x in range(width)],
        "agent_pos": [int(env.agent_pos[0]), int(env.agent_pos[1])],
        "agent_dir": int(env.agent_dir),
        "carrying": list(env.carrying.encode()) if env.carrying else None,
    }
    if schema == V1:
        return state
    attribute = schema != MISSION and WIN_RULES[win][1]
    target = getattr(env, attribute) if attribute else None
    located = [(list(IN_HAND), env.carrying)] if env.carrying else []
    located += [
        ([index % width, index // width], cell)
        for index, cell in enumerate(cells)
        if cell is not None and (cell is target or cell.contains is not None)
    ]
    located.sort(key=lambda pair: pair[0])
    if schema == MISSION:
        state |= missions.read_mission(env, ending)
    else:
        target_position = next((position for position, obj in located if obj is target), None)
        state |= {"win": win, "target": target_position}
    return state | {
        "view_size": int(env.agent_view_size),
        "see_through_walls": bool(env.see_through_walls),
        "contents": [
            {"position": list(position), "object": list(obj.contains.encode())}
            for position, obj in located
            if obj.type == "box" and obj.contains is not None
        ],
    }


def capture_with_template(env: MiniGridEnv, state: State) -> State:
    """Return the state of `env`, with the id, schema, win rule and ending of `state`."""
    return capture_state(env, state["env_id"], state["schema"], state.get("win", "goal"), state.get("ending"))


def step_env(env: MiniGridEnv, action: int) -> tuple[Any, ...]:
    """Call `env.step(action)`, or only advance the step count if `action` is WAIT."""
    if action != WAIT:
        return env.step(action)
    env.step_count += 1
    return env.gen_obs(), 0, False, env.step_count >= env.max_steps, {}


def render_with_wrapper(env: MiniGridEnv, tile_size: int) -> np.ndarray:
    """Return the frame that MiniGrid's RGBImgObsWrapper renders for `env`."""
    return RGBImgObsWrapper(env, tile_size=tile_size).observation({})["image"]


@contextmanager
def disable_observations(env: MiniGridEnv) -> Iterator[None]:
    """Skip `env.gen_obs`, which takes 90% of the time of a step and a third of that of a reset."""
    env.gen_obs = dict
    try:
        yield
    finally:
        del env.gen_obs


def replay_solution(env: MiniGridEnv, actions: Sequence[int]) -> None:
    """Raise CheckError unless the native `actions` win at the last action, with the protocol's reward."""
    with disable_observations(env):
        for step, action in enumerate(actions, 1):
            _, reward, terminated, truncated, _ = env.step(action)
            if step < len(actions) and (terminated or truncated or reward):
                raise CheckError(f"in MiniGrid the solution ends early, at action {step} of {len(actions)}")
    if not actions or not terminated or reward != compute_win_reward(env.step_count, env.max_steps):
        raise CheckError(f"in MiniGrid the solution's {len(actions)} actions do not win")
