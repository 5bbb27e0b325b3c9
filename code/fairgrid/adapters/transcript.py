"""Formatting of several turns as one message, for trainers that do not accept a message list."""

import re
from collections.abc import Iterable

from fairgrid.play.dialogue.prompt import Exchange

IMAGE_PLACEHOLDER = "<image>"
_PLACEHOLDERS = re.compile("<(image|video)>")


def escape_placeholders(text: str) -> str:
    """Escape media placeholders. Trainers count them, so a stray one in a reply or mission aborts the run."""
    return _PLACEHOLDERS.sub(r"[\1]", text)


def format_turn(text: str, has_image: bool) -> str:
    """Return `text`, escaped, after an image placeholder if `has_image`."""
    return f"{IMAGE_PLACEHOLDER}\n{escape_placeholders(text)}" if has_image else escape_placeholders(text)


def format_past_turns(turns: Iterable[Exchange], include_images: bool = True) -> list[str]:
    """Return one paragraph per turn with its reply, with image placeholders if `include_images`."""
    pairs = ((format_turn(turn.text, include_images and bool(turn.picture)), turn.reply) for turn in turns)
    return [f"{text}\nReply: {escape_placeholders(reply)}" for text, reply in pairs]
