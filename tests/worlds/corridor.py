"""A minimal world: five methods on top of `FunctionalWorld`."""

import numpy as np

from fairgrid.worlds.base import SUCCESS, TERMINATED
from fairgrid.worlds.functional import FunctionalWorld
from fairgrid.worlds.registry import register_world


@register_world
class Corridor(FunctionalWorld):
    kind = "corridor"
    state_fields = dict.fromkeys(("agent", "goal", "pit"), int)
    actions = ("left", "right")
    instructions = "You are the red square on a ring of 12 cells. Green is the goal and blue is a pit."
    mission = "reach the goal and avoid the pit"
    max_steps = 20
    min_reward = -0.01

    def generate_state(self, rng):
        return dict(zip(self.state_fields, rng.sample(range(12), 3), strict=True))

    def compute_transition(self, state, action):
        agent = (state["agent"] + (-1, 1)[action]) % 12
        return {"agent": agent}, 1.0 if agent == state["goal"] else -0.01

    def get_termination(self, state):
        return {state["goal"]: TERMINATED | SUCCESS, state["pit"]: TERMINATED}.get(state["agent"], 0)

    def draw(self, state):
        cells = np.zeros((1, 12, 3), np.uint8)
        cells[0, [state["agent"], state["goal"], state["pit"]], [0, 1, 2]] = 255
        return cells.repeat(16, axis=0).repeat(16, axis=1)

    def describe(self, state):
        return "You are on cell {agent}, the goal on {goal} and the pit on {pit}.".format_map(state)
