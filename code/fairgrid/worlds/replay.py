"""Replaying a sequence of actions in a simulator of one slot."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fairgrid.worlds.base import Simulator


class ReplayStep(NamedTuple):
    """The number of actions applied so far, and the reward and outcome of the last (0 before the first)."""

    action_count: int
    reward: float
    outcome: int


def iter_steps(simulator: Simulator, actions: Iterable[int]) -> Iterator[ReplayStep]:
    """Apply `actions` lazily, and stop early if the episode ends.

    Args:
        simulator: A simulator of one slot, in the start state.
        actions: Action indexes.

    Yields:
        One step for the start state and one after each action, while `simulator` is in that state.
    """
    yield ReplayStep(0, 0.0, 0)
    for action_count, action in enumerate(actions, 1):
        _, reward, outcome = simulator.step_one(action)
        yield ReplayStep(action_count, reward, outcome)
        if outcome:
            return


class MilestoneTracker:
    """Accumulates the milestones of an episode. It caches them by node key, so use one tracker per task."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._reached = simulator, set[str]()
        self._cache: dict[bytes, tuple[str, ...]] = {}

    def record_state(self) -> None:
        """Add the milestones that hold in the simulator's current state."""
        simulator = self._simulator
        if simulator.world.spec.milestones:
            if (node_key := simulator.get_node_key(0)) not in self._cache:
                self._cache[node_key] = simulator.world.scorer.get_milestones(simulator.get_state(0))
            self._reached.update(self._cache[node_key])

    def pop_milestones(self) -> set[str]:
        """Return the milestones recorded since the previous call."""
        reached, self._reached = self._reached, set()
        return reached
