"""MiniGrid env classes as users write them, which a build must freeze or reject."""

import enum
import itertools
import random

import gymnasium
import numpy as np
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava, WorldObj
from minigrid.minigrid_env import MiniGridEnv


class Room(MiniGridEnv):
    def __init__(self, width=9, height=6, max_steps=80, **options):
        mission_space = MissionSpace(mission_func=lambda: "reach the goal")
        super().__init__(mission_space, width=width, height=height, max_steps=max_steps, **options)

    def _gen_grid(self, width, height):
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.place_objects()
        self.place_agent(size=(4, height))
        self.mission = f"reach the goal, traveller n°{self._rand_int(0, 3)}"

    def place_objects(self):
        self.place_obj(Goal())


class BoxedKey(Room):
    def place_objects(self):
        self.grid.vert_wall(4, 0)
        self.put_obj(Door("red", is_locked=True), 4, self._rand_int(1, self.height - 1))
        self.place_obj(Box("blue", Key("red")), size=(4, self.height))
        self.place_obj(Lava(), top=(6, 0))
        self.place_obj(Goal(), top=(5, 0))


class RareBox(Room):
    """Only late seeds show that this world needs box contents and `drop`."""

    def place_objects(self):
        self.place_obj(Goal())
        if self._rand_int(0, 150) == 0:
            self.place_obj(Box("grey", Ball()))


class GlobalRandom(Room):
    def place_objects(self):
        self.put_obj(Goal(), random.randint(5, 7), random.randint(1, 4))


class Unrepeatable(Room):
    counter = itertools.count()

    def place_objects(self):
        self.put_obj(Goal(), 5 + next(self.counter) % 3, 1)


class NoGoal(Room):
    def place_objects(self):
        pass


class OpenEdge(Room):
    def place_objects(self):
        self.grid.set(0, 2, None)
        self.place_obj(Goal(), top=(5, 0))


class OwnStep(Room):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - 0.01, *rest


class OwnReward(Room):
    def _reward(self):
        return 1.0


class Ice(Ball):
    def can_overlap(self):
        return True


class OwnObject(Room):
    def place_objects(self):
        self.place_obj(Goal())
        self.place_obj(Box("red", Ice()), top=(4, 0))


class BareObject(Room):
    def place_objects(self):
        self.place_obj(WorldObj("ball", "red"))


class PatchedObject(Room):
    def place_objects(self):
        goal = Goal()
        goal.can_overlap = lambda: False
        self.place_obj(goal)


class LinkedDoors(Room):
    def place_objects(self):
        door = Door("red")
        self.place_obj(door, top=(4, 0))
        self.place_obj(door, top=(4, 0))
        self.place_obj(Goal())


class Hurried(Room):
    """Changes a rule in a way that static inspection misses and only a rollout detects."""

    def __setattr__(self, name, value):
        super().__setattr__(name, value + 1 if name == "step_count" and value == 3 else value)


class Broken(Room):
    def place_objects(self):
        self.place_obj(Key("mauve"))


# Nine kinds of rule that published MiniGrid classes have and the engine does not.


class Yard(Room):
    """A small room, so that search is fast."""

    def __init__(self, width=6, height=5, max_steps=40, **options):
        super().__init__(width, height, max_steps, **options)

    def get_front_object(self):
        return self.grid.get(*self.front_pos)


class FaceTarget(Yard):
    """Facing the target wins, and a toggle loses."""

    def place_objects(self):
        self.target = Ball("red")
        self.place_obj(self.target, top=(4, 0))

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if action == self.actions.toggle:
            terminated = True
        elif self.get_front_object() is self.target:
            reward, terminated = self._reward(), True
        return observation, reward, terminated, truncated, info


class RightPickup(Yard):
    """The right pickup wins and a wrong one loses. The two balls look alike."""

    def place_objects(self):
        balls = [Ball("green"), Ball("green")]
        for ball in balls:
            self.place_obj(ball, top=(4, 0))
        self.target = self._rand_elem(balls)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.carrying:
            reward, terminated = self._reward() if self.carrying is self.target else -1, True
        return observation, reward, terminated, truncated, info


class TwoCells(Yard):
    """One cell wins and another loses."""

    def place_objects(self):
        self.win_position = self.place_obj(Floor("blue"), top=(4, 0))
        self.loss_position = self.place_obj(Floor("red"), top=(4, 0))

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if tuple(self.agent_pos) in (self.win_position, self.loss_position):
            reward, terminated = self._reward() if tuple(self.agent_pos) == self.win_position else 0, True
        return observation, reward, terminated, truncated, info


class KeyBonus(Yard):
    """A bonus for the key, paid once."""

    BONUS = 0.25

    def place_objects(self):
        self.is_bonus_paid = False
        self.put_obj(Goal(), 4, 3)
        self.place_obj(Key("yellow"), size=(4, self.height))

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.carrying and not self.is_bonus_paid:
            self.is_bonus_paid, reward = True, reward + self.BONUS
        return observation, reward, terminated, truncated, info


class Shaped(Yard):
    """A flat reward, and a shaping reward for approaching the goal."""

    def place_objects(self):
        self.goal = np.array(self.place_obj(Goal(), top=(4, 0)))

    def reset(self, **options):
        result = super().reset(**options)
        self.distance = np.abs(self.goal - self.agent_pos).sum()
        return result

    def _reward(self):
        return 1.0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        previous_distance, self.distance = self.distance, np.abs(self.goal - self.agent_pos).sum()
        return observation, reward + 0.1 * (previous_distance - self.distance) - 0.01, *rest


class Collect(Yard):
    """Balls pay and vanish when picked up."""

    def place_objects(self):
        self.remaining_balls = {Ball("purple") for _ in range(2)}
        for ball in self.remaining_balls:
            self.place_obj(ball)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.carrying:
            self.remaining_balls.remove(self.carrying)
            self.carrying, reward, terminated = None, 0.5, not self.remaining_balls
            observation = self.gen_obs()
        return observation, reward, terminated, truncated, info


class Trail(Yard):
    """Three actions, a trail on the floor, and a view that leaves out the goal."""

    class Moves(enum.IntEnum):
        left, right, forward = range(3)

    def __init__(self, **options):
        super().__init__(height=4, **options)
        self.actions, self.action_space = self.Moves, gymnasium.spaces.Discrete(3)

    def place_objects(self):
        self.place_obj(Goal(), top=(4, 0))

    def step(self, action):
        if action == self.actions.forward and self.grid.get(*self.agent_pos) is None:
            self.grid.set(*self.agent_pos, Floor("yellow"))
        return super().step(action)

    def gen_obs_grid(self, agent_view_size=None):
        grid, visible = super().gen_obs_grid(agent_view_size)
        grid.grid = [None if isinstance(obj, Goal) else obj for obj in grid.grid]
        return grid, visible


class Gate(Door):
    """Opens for two keys, and renders how many are missing."""

    def __init__(self):
        super().__init__("blue", is_locked=True)
        self.missing_key_count = 2

    def toggle(self, env, pos):
        if env.inventory and self.missing_key_count:
            env.inventory.pop()
            self.missing_key_count -= 1
            self.is_open, self.is_locked = not self.missing_key_count, bool(self.missing_key_count)

    def render(self, img):
        img[: len(img) * self.missing_key_count // 3] = 0, 200, 200


class Inventory(Yard):
    """An inventory of several items, a door class of its own, and a bar under the image."""

    briefing = "The gate takes both keys."

    def place_objects(self):
        self.inventory = []
        self.grid.vert_wall(4, 0)
        self.put_obj(Gate(), 4, self._rand_int(1, 4))
        for color in ("red", "green"):
            self.place_obj(Key(color), size=(4, self.height))

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.carrying:
            self.inventory.append(self.carrying)
            self.carrying = None
        if self.agent_pos[0] == 4:
            reward, terminated = self._reward(), True
        return observation, reward, terminated, truncated, info | {"left": self.steps_remaining}

    def get_full_render(self, highlight, tile_size):
        board = super().get_full_render(highlight, tile_size)
        bar = np.zeros((11, board.shape[1], 3), np.uint8)
        bar[:, : 30 * len(self.inventory)] = 255
        return np.vstack([board, bar])


class Charm(Key):
    def render(self, img):
        img[len(img) // 2 :] = 250, 100, 180


class Wanderers(Yard):
    """Obstacles that move at random, by all three generators, and a key class of its own."""

    def place_objects(self):
        self.put_obj(Goal(), 4, 3)
        self.place_obj(Charm("yellow"))
        self.place_obj(Key("yellow"))
        self.obstacle = Ball("grey")
        self.place_obj(self.obstacle)

    def step(self, action):
        if self.obstacle is not self.carrying and (random.random() < 0.5 or np.random.rand() < 0.5):
            self.grid.set(*self.obstacle.cur_pos, None)
            self.place_obj(self.obstacle)
        return super().step(action)


DETERMINISTIC = (FaceTarget, RightPickup, TwoCells, KeyBonus, Shaped, Collect, Trail, Inventory)
PATTERNS = (*DETERMINISTIC, Wanderers)
