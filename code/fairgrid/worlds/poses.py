"""The interface of a world whose states mostly differ only in the agent's pose."""

from collections.abc import Hashable
from typing import Protocol, runtime_checkable

from fairgrid.worlds.base import SimulatorSnapshot


@runtime_checkable
class PoseSplitter(Protocol):
    """A world that lets callers decode one state for all poses on a board."""

    def split_poses(self, snapshot: SimulatorSnapshot) -> tuple[list[bytes], list[Hashable]]:
        """Separate the agent's pose from the rest of each state, ignoring the step count.

        Args:
            snapshot: Packed states of this world.

        Returns:
            For each state, the prefix of `World.encode_state` that holds the pose, and a board key. Equal
            board keys imply equal remainders of the encoding and, given equal outcomes, equal milestones and
            metrics. A board key is valid while a snapshot that contains its state is referenced.
        """
