"""A reference implementation of RoboCourier in plain Python, independent of the package."""

import copy
import random
from collections import deque

import numpy as np

MOVES = [(0, -1), (0, 1), (-1, 0), (1, 0), (0, 0)]


class ReferenceCourier:
    def __init__(
        self,
        grid_size=10,
        battery_max=30,
        step_cost=0.1,
        delivery_reward=10.0,
        battery_fail_penalty=5.0,
        use_stay=False,
        max_steps=200,
    ):
        self.size, self.battery_max, self.max_steps = grid_size, battery_max, max_steps
        self.step_cost, self.delivery_reward, self.penalty = step_cost, delivery_reward, battery_fail_penalty
        self.actions = 5 if use_stay else 4

    def reset(self, cells=None):
        cells = cells or [divmod(cell, self.size) for cell in random.sample(range(self.size**2), 4)]
        self.robot, self.pickup, self.dropoff, self.charger = map(tuple, cells)
        self.has_package, self.battery, self.steps = False, self.battery_max, 0
        return self.observe()

    def observe(self):
        last = self.size - 1
        (x, y), (px, py), (dx, dy), (cx, cy) = self.robot, self.pickup, self.dropoff, self.charger
        coordinates = [x / last, y / last, px / last, py / last, dx / last, dy / last]
        return np.array(
            [*coordinates, self.has_package, self.battery / self.battery_max, cx / last, cy / last],
            np.float32,
        )

    def move(self, action):
        """Apply `action`, and return the reward, whether it delivered, and whether the battery ran out."""
        x, y = self.robot[0] + MOVES[action][0], self.robot[1] + MOVES[action][1]
        if 0 <= x < self.size and 0 <= y < self.size:
            self.robot = x, y
        self.battery -= 1
        if self.battery == 0:
            return -self.step_cost - self.penalty, False, True
        if self.robot == self.pickup:
            self.has_package = True
        if self.robot == self.dropoff and self.has_package:
            return -self.step_cost + self.delivery_reward, True, False
        if self.robot == self.charger:
            self.battery = self.battery_max
        return -self.step_cost, False, False

    def step(self, action):
        reward, delivered, empty = self.move(action)
        self.steps += 1
        return (
            self.observe(),
            reward,
            delivered,
            empty or self.steps >= self.max_steps,
            {"success": delivered},
        )

    def solve(self):
        """Return the first shortest delivery in action order, by breadth-first search without pruning."""
        env = copy.copy(self)
        start = self.robot, self.has_package, self.battery
        visited, queue = {start}, deque([(start, [])])
        while queue:
            node, path = queue.popleft()
            for action in range(self.actions):
                env.robot, env.has_package, env.battery = node
                _, delivered, empty = env.move(action)
                if delivered:
                    return [*path, action]
                if not empty and (successor := (env.robot, env.has_package, env.battery)) not in visited:
                    visited.add(successor)
                    queue.append((successor, [*path, action]))
        return None


def restore_reference(state):
    names = "grid_size battery_max step_cost delivery_reward battery_fail_penalty use_stay max_steps"
    reference = ReferenceCourier(*(state[name] for name in names.split()))
    reference.reset([state[entity] for entity in ("robot", "pickup", "dropoff", "charger")])
    reference.has_package, reference.battery = state["has_package"], state["battery"]
    reference.steps = state["step_count"]
    return reference
