"""The five BabyAI task types of the BALROG benchmark, as levels with Farama's rules.

No board has distractors, and no mission names the five (kind, colour) pairs that the benchmark holds out.
"""

import itertools
from typing import Any

from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel

from fairgrid.worlds.grid.cells import COLOUR_NAMES

_HELD_OUT = {("box", "yellow"), ("key", "red"), ("door", "red"), ("ball", "green"), ("door", "grey")}
_OBJECTS = [pair for pair in itertools.product(("key", "ball", "box"), COLOUR_NAMES) if pair not in _HELD_OUT]
_DOOR_COLOURS = [colour for colour in COLOUR_NAMES if ("door", colour) not in _HELD_OUT]


class _OneRoom(RoomGridLevel):
    def __init__(self, **options: Any) -> None:
        super().__init__(num_rows=1, num_cols=1, **options)

    def _add_objects(self, count: int) -> list[verifier.ObjDesc]:
        """Place the agent and `count` distinct objects, and return their descriptions."""
        self.place_agent()
        pairs = self._rand_subset(_OBJECTS, count)
        for kind, colour in pairs:
            self.add_object(0, 0, kind, colour)
        return [verifier.ObjDesc(*pair) for pair in pairs]


class GoTo(_OneRoom):
    """Go to the only object."""

    def gen_mission(self) -> None:
        self.instrs = verifier.GoToInstr(*self._add_objects(1))


class Pickup(_OneRoom):
    """Pick up the only object."""

    def gen_mission(self) -> None:
        self.instrs = verifier.PickupInstr(*self._add_objects(1))


class PutNext(_OneRoom):
    """Put one object next to another."""

    def gen_mission(self) -> None:
        self.instrs = verifier.PutNextInstr(*self._add_objects(2))


class PickupThenGoTo(_OneRoom):
    """Pick up one object, then go to another."""

    def gen_mission(self) -> None:
        first, second = self._add_objects(2)
        pickup, goto = verifier.PickupInstr(first), verifier.GoToInstr(second)
        self.instrs = (
            verifier.BeforeInstr(pickup, goto) if self._rand_bool() else verifier.AfterInstr(goto, pickup)
        )


class Open(RoomGridLevel):
    """Two rooms, with the agent and the key on one side of a locked door."""

    def __init__(self, **options: Any) -> None:
        super().__init__(num_rows=1, num_cols=2, **options)

    def gen_mission(self) -> None:
        colour = self._rand_elem(_DOOR_COLOURS)
        self.add_door(0, 0, 0, colour, locked=True)
        self.place_agent(0, 0)
        self.add_object(0, 0, "key", colour)
        self.instrs = verifier.OpenInstr(verifier.ObjDesc("door", colour))


LEVELS = (GoTo, Pickup, Open, PutNext, PickupThenGoTo)
