"""RoboCourier's transition function, shared by the envs and the search.

An episode is one int32 array, `head`, indexed by the constants below. Its first OBSERVATION_SIZE fields are
the vector observation before scaling, in the same order.
"""

import numpy as np

from fairgrid.worlds.base import SUCCESS, TERMINATED, TRUNCATED
from fairgrid.worlds.compiled import compile_inline, compile_kernel

X, Y, PICKUP_X, PICKUP_Y, DROPOFF_X, DROPOFF_Y, HAS_PACKAGE, BATTERY, CHARGER_X, CHARGER_Y = range(10)
STEP_COUNT, MAX_STEPS = 10, 11
OBSERVATION_SIZE, HEAD_SIZE = 10, 12

ACTION_NAMES = ("up", "down", "left", "right", "stay")
STAY = 4  # any higher index, such as an invalid reply's, has the same effect
DELIVERED = TERMINATED | SUCCESS

_STEP_X = np.array([0, 0, -1, 1, 0, 0])
_STEP_Y = np.array([-1, 1, 0, 0, 0, 0])


def make_reward_table(step_cost: float, delivery_reward: float, battery_fail_penalty: float) -> np.ndarray:
    """Return the reward of a step, indexed by the outcome of `apply_action`."""
    reward_table = np.full(8, 0.0 - step_cost)
    reward_table[DELIVERED] += delivery_reward
    reward_table[TRUNCATED] -= battery_fail_penalty
    return reward_table


@compile_inline
def apply_action(head: np.ndarray, grid_size: int, battery_max: int, action: int) -> int:
    """Apply `action` without counting a step. Return DELIVERED, TRUNCATED for an empty battery, or 0."""
    x = min(max(head[X] + _STEP_X[np.uint64(action)], 0), grid_size - 1)
    y = min(max(head[Y] + _STEP_Y[np.uint64(action)], 0), grid_size - 1)
    battery = head[BATTERY] - 1
    # Branchless, because these conditions defeat branch prediction.
    has_charge = battery > 0
    has_package = head[HAS_PACKAGE] | has_charge & (x == head[PICKUP_X]) & (y == head[PICKUP_Y])
    delivers = has_package & has_charge & (x == head[DROPOFF_X]) & (y == head[DROPOFF_Y])
    charges = has_charge & (x == head[CHARGER_X]) & (y == head[CHARGER_Y])
    head[X], head[Y], head[HAS_PACKAGE] = x, y, has_package
    head[BATTERY] = battery + charges * (battery_max - battery)
    return DELIVERED * delivers + TRUNCATED * (1 - has_charge)


@compile_inline
def step_episode(
    head: np.ndarray, grid_size: int, battery_max: int, reward_table: np.ndarray, action: int
) -> tuple[float, int]:
    """Take one step, and return its reward and outcome."""
    outcome = apply_action(head, grid_size, battery_max, action)
    head[STEP_COUNT] += 1
    return reward_table[np.uint64(outcome)], outcome | TRUNCATED * (head[STEP_COUNT] >= head[MAX_STEPS])


@compile_kernel
def is_solution(head: np.ndarray, grid_size: int, battery_max: int, actions: np.ndarray) -> bool:
    """Return whether the episode ends with a delivery exactly at the last of `actions`."""
    outcome = 0
    for action in actions:
        if outcome:
            return False
        outcome = apply_action(head, grid_size, battery_max, action)
    return outcome == DELIVERED
