"""The interface for a world's probes: single-turn questions about a state, with exact answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from fairgrid.worlds.base import State

COMPASS = ("north", "northeast", "east", "southeast", "south", "southwest", "west", "northwest")


class Question(NamedTuple):
    """A multiple-choice question. `wording` must not reveal anything that only the scene shows."""

    wording: str
    choices: tuple[str, ...]
    answer: str


class Questions(ABC):
    """Generates probe questions, and variants of a state that keep its difficulty."""

    names: tuple[str, ...]  # the question types, as `fairgrid probe --ask` takes them
    variants: tuple[str, ...]  # any of "recoloured" and "mirrored"

    @abstractmethod
    def generate(self, name: str, state: State) -> list[Question]:
        """Return the questions of type `name` about `state`. Each variant of `state` has as many."""

    @abstractmethod
    def make_variant(self, variant: str, state: State, seed: int) -> State:
        """Return `state` with another appearance and equal difficulty. `seed` selects among several."""


def make_yes_no_question(wording: str, is_true: bool) -> Question:
    """Return a question whose answer is "yes" if `is_true`, and "no" otherwise."""
    return Question(wording, ("yes", "no"), "yes" if is_true else "no")


def make_direction_questions(
    object_name: str, position: Sequence[int], agent: Sequence[int]
) -> list[Question]:
    """Ask the direction of `position` from `agent`, unless equal. Both are (x, y), and y grows southward."""
    dx, dy = position[0] - agent[0], position[1] - agent[1]
    answer = "north" * (dy < 0) + "south" * (dy > 0) + "west" * (dx < 0) + "east" * (dx > 0)
    wording = (
        f"In which compass direction is the {object_name} from you? The top of the board is north. Give a "
        "diagonal direction unless it is in your own row or column."
    )
    return [Question(wording, COMPASS, answer)] if answer else []
