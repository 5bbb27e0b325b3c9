"""Envs and sources for testing splits and seed statuses."""

from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Door, Goal, Key, Lava
from minigrid.envs import DoorKeyEnv
from minigrid.minigrid_env import MiniGridEnv

from fairgrid.errors import LimitError
from fairgrid.worlds.base import GenerationAbandonedError, Source
from fairgrid.worlds.grid.source import make_source
from fairgrid.worlds.grid.world import GridWorld
from fairgrid.worlds.solver import Solution


class Paraphrased(DoorKeyEnv):
    def __init__(self, size=5, wordings=3, **options):
        super().__init__(size=size, **options)
        self.wordings = wordings

    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.mission = f"reach the goal, wording {self._rand_int(0, self.wordings)}"


class PaintedLava(DoorKeyEnv):
    """Lava's colour is in the state but not in the image."""

    def __init__(self, **options):
        super().__init__(size=6, **options)

    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        lava = Lava()
        lava.color = self._rand_color()
        self.put_obj(lava, 0, 0)


class OneLayout(MiniGridEnv):
    """Nothing depends on the seed, as in Farama's tutorial, unless the agent `turns`."""

    def __init__(self, turns=False):
        super().__init__(MissionSpace(lambda: "get there"), grid_size=7, max_steps=60, see_through_walls=True)
        self.turns = turns

    def _gen_grid(self, width, height):
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.grid.vert_wall(3, 0)
        for obj, x, y in [(Door("blue", is_locked=True), 3, 4), (Key("blue"), 1, 4), (Goal(), 5, 5)]:
            self.put_obj(obj, x, y)
        self.agent_pos, self.agent_dir = (1, 1), self._rand_int(0, 4) if self.turns else 0
        self.mission = "get there"


class Quicksand(Lava):
    def can_overlap(self):
        return False


class RareObject(Paraphrased):
    """The engine finds out only at a later seed that it cannot model this."""

    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        if self.np_random_seed == 21:
            self.put_obj(Quicksand(), 0, 0)


class ShrinkingBudget(Paraphrased):
    """Only playing shows that this has a rule of its own."""

    def reset(self, **options):
        self.max_steps = 50
        return super().reset(**options)

    def __setattr__(self, name, value):
        if name == "carrying" and value is not None:
            self.max_steps = 40
        super().__setattr__(name, value)


class InexactSolver:
    """Proves solutions of up to 14 actions, pads those of up to 22 with two turns, and finds no others."""

    always_exact = False

    def __init__(self, exact):
        self.solve = exact.solve

    def best_win(self, state):
        shortest = self.solve(state)
        if len(shortest) > 22:
            raise LimitError("no win was found")
        return Solution(shortest, len(shortest)) if len(shortest) <= 14 else Solution([0, 1, *shortest], 14)


class InexactWorld(GridWorld):
    def __init__(self, config):
        super().__init__(config)
        self.solver = InexactSolver(self.solver)


class InexactSource(Source):
    """DoorKey with a budget of 20 on odd seeds and 64 on even ones. It abandons every tenth."""

    def __init__(self):
        self.doorkey = make_source("MiniGrid-DoorKey-8x8-v0", {}, 64)
        self.world = InexactWorld(self.doorkey.world.config)

    def generate(self, seed):
        if seed % 10 == 0:
            raise GenerationAbandonedError
        return self.doorkey.generate(seed) | {"max_steps": 20 if seed % 2 else 64}
