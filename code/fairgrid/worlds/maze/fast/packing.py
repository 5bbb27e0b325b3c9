"""The array layout of a maze state, for the compiled kernels.

A head (int32) holds the scalar fields, and starts with the ball's ten joint values as float64. A board is two
square planes, [y, x]: the texture index of each wall (0 for no wall), then that of each floor.
"""

import numpy as np

from fairgrid.worlds.base import State
from fairgrid.worlds.maze import rules
from fairgrid.worlds.maze.state import copy_state, find_center_landmark

# The float64 fields: MuJoCo's `qpos`, then its `qvel`.
EAST, NORTH, UP, STEER, ROLL, EAST_RATE, NORTH_RATE, UP_RATE, STEER_RATE, ROLL_RATE = range(10)
# The int32 fields. Each landmark has three: x, y and its color index.
STEP_COUNT, MAX_STEPS, SUBSTEPS, TARGET, SCORE, RNG_DRAWS, HIDDEN, LANDMARK_COUNT, LANDMARKS = range(20, 29)
HEAD_SIZE = LANDMARKS + 3 * len(rules.COLORS)

TEXTURES = ("floor_blue", "floor_blue_bright", *(f"wall_{name}" for name in rules.WALL_TEXTURES))
_INT_KEYS = ("step_count", "max_steps", "substeps", "target", "score", "rng_draws")
_COLOR_NAMES = list(rules.COLORS)


def pack_state(state: State) -> tuple[np.ndarray, np.ndarray]:
    """Return the head and the board of `state`."""
    head, landmarks = np.zeros(HEAD_SIZE, np.int32), state["landmarks"]
    hidden = find_center_landmark(state) if state["middle_touched"] else None
    head.view(np.float64)[: ROLL_RATE + 1] = state["qpos"] + state["qvel"]
    head[STEP_COUNT:HIDDEN] = [state[name] for name in _INT_KEYS]
    head[HIDDEN], head[LANDMARK_COUNT] = -1 if hidden is None else hidden, len(landmarks)
    for fields, landmark in zip(head[LANDMARKS:].reshape(-1, 3), landmarks, strict=False):
        fields[:] = landmark["x"], landmark["y"], _COLOR_NAMES.index(landmark["color"])
    symbols = np.frombuffer("".join(state["cells"]).encode(), np.uint8)
    textures = np.array([TEXTURES.index(f"wall_{name}") for name in state["wall_textures"]])
    walls = textures[rules.get_texture_blocks(state["size"]).ravel()] * (symbols == ord(rules.WALL))
    return head, np.concatenate([walls, symbols != ord(rules.CORRIDOR)]).astype(np.uint8)


def unpack_state(head: np.ndarray, template: State) -> State:
    """Return the state of `head`, with the constant fields of `template`."""
    joints = head.view(np.float64)[: ROLL_RATE + 1].tolist()
    state = copy_state(template) | dict(zip(_INT_KEYS, head[STEP_COUNT:HIDDEN].tolist(), strict=True))
    has_stepped = state["step_count"] != template["step_count"]
    return state | {
        "qpos": joints[:EAST_RATE],
        "qvel": joints[EAST_RATE:],
        "qacc_warmstart": [0.0] * 5 if has_stepped else list(template["qacc_warmstart"]),
        "middle_touched": bool(head[HIDDEN] >= 0),
    }
