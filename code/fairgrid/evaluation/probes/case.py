"""A probe question with its exact answer."""

from typing import NamedTuple

from fairgrid.worlds.base import State


class ProbeCase(NamedTuple):
    """One question about one or more states, in any modality."""

    task_id: str
    state: State
    wording: str  # empty for the best action, which uses the evaluation prompt
    choices: tuple[str, ...]
    answers: tuple[str, ...]
    value_lost: tuple[float, ...] | None = None  # the regret of each action, then of an invalid reply
    # Only critic questions set the remaining fields.
    later_states: tuple[State, ...] = ()  # shown after `state`
    actions: tuple[str, ...] = ()  # taken in sequence from `state`
    distances: tuple[int | None, ...] = ()  # to a win, of each state and of the last action's successor
    advantage: float | None = None  # A* of the action, for "optimal"

    @property
    def states(self) -> tuple[State, ...]:
        """Every state that the prompt shows, in order."""
        return self.state, *self.later_states
