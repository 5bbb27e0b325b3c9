"""The interface for the text of a world's prompts."""

from abc import ABC, abstractmethod
from typing import ClassVar

from fairgrid.errors import UnsupportedError
from fairgrid.worlds.base import Camera, State


class Narrator(ABC):
    """Writes prompt text, which must not reveal oracle information or depend on `step_count`."""

    # Whether the agent's image is a thread-safe function of the state alone, so that rendering can be
    # deferred until it is read. Not so in a maze, whose `draw` is a map, or a hosted world (user code).
    renders_lazily: ClassVar[bool] = False

    @abstractmethod
    def get_instructions(self) -> str:
        """Return the rules, the image's legend and the effect of each action."""

    @abstractmethod
    def get_status(self, state: State) -> dict[str, str]:
        """Return the labels and values that accompany the image in a prompt, starting with the mission."""

    @abstractmethod
    def describe_transition(self, before: State, action: int, after: State) -> str:
        """Return a short phrase for the effect of the valid `action`."""

    def describe(self, state: State) -> str:
        """Return the "text" observation of `state`, in a world whose `observations` include it."""
        raise UnsupportedError("this world has no text observation")

    def get_action_name(self, action: str) -> str:
        """Return the name that prompts use for `action`, an entry of `World.actions`."""
        return action

    def make_egocentric(self, camera: Camera | None) -> "Narrator":
        """Return the narrator for an agent that sees only `camera`, which is `World.egocentric`."""
        raise UnsupportedError("view must be 'board', got 'egocentric': this world has no egocentric view")

    def make_balrog(self, camera: Camera | None) -> "Narrator":
        """Return an egocentric narrator with the action names and text view of the BALROG benchmark."""
        raise UnsupportedError("the balrog prompt is for MiniGrid and BabyAI worlds that are not hosted")
