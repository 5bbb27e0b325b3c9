"""The action grammar of the DoorKey release: `parse_action(reply)` is an action's name, or None."""

from fairgrid.play.dialogue.grammar import DOORKEY_ACTIONS as ACTIONS
from fairgrid.play.dialogue.grammar import parse_action

__all__ = ["ACTIONS", "parse_action"]
