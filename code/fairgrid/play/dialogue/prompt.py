"""The policy's observation on one turn, and its conversion to chat messages."""

import base64
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from fairgrid.play.dialogue.picture import Picture
from fairgrid.validation import validate_choice

if TYPE_CHECKING:
    from PIL.Image import Image

Content = str | list[dict[str, Any]]
MessageFormat = Literal["openai", "transformers"]


class Exchange(NamedTuple):
    """A user message and its reply: an earlier turn or a few-shot example."""

    text: str
    picture: Picture | None
    reply: str


@dataclass(frozen=True, slots=True)
class Prompt:
    """The policy's observation on one turn. It holds no reference to the state or the task id.

    Equality compares text and images, and ignores `episode`.

    Attributes:
        system: The system prompt: the rules and the reply format.
        text: The text of this turn's user message.
        picture: This turn's image as a `Picture`, rendered on first access, or None in a text-only prompt.
        actions: The action names, as the system prompt gives them.
        step: The number of steps taken. It is always 0 in a stateless prompt.
        episode: A random key that is constant within an episode, for stateful policies.
        earlier: The few-shot examples and then the earlier turns that precede this one.
        system_role: Whether `messages` sends `system` as a system message, or prepends it to the first user
            message.
    """

    system: str
    text: str
    picture: Picture | None
    actions: tuple[str, ...]
    step: int
    episode: str = field(default="", compare=False)
    earlier: tuple[Exchange, ...] = ()
    system_role: bool = True

    @property
    def png(self) -> bytes | None:
        """This turn's image as the bytes of a PNG file, or None in a text-only prompt."""
        return self.picture.png if self.picture else None

    @property
    def image(self) -> "Image | None":
        """This turn's image as an RGB Pillow image, or None in a text-only prompt."""
        return self.picture.image if self.picture else None

    @property
    def pictures(self) -> list[Picture]:
        """Every `Picture` of the request, oldest first. Reading this list renders none of them."""
        return [item for item in (*(turn.picture for turn in self.earlier), self.picture) if item]

    @property
    def images(self) -> "list[Image]":
        """Every image of the request as a Pillow image, oldest first. `image` is the last."""
        return [item.image for item in self.pictures]

    def content(self) -> Content:
        """Convert this turn's user message to OpenAI's chat format.

        Returns:
            A list of an image part and a text part, or a string in a text-only prompt.
        """
        return _build_content(self.text, self.picture, "openai")

    def messages(self, format: MessageFormat = "openai") -> list[dict[str, Any]]:
        """Convert the whole request to chat messages.

        Args:
            format: With "openai", each image is a data URL. With "transformers", each is a placeholder
                `{"type": "image"}` for the next of `images`, and every content is a list of parts, as a
                processor's `apply_chat_template` requires. In a text-only prompt every content is a string.

        Returns:
            A list of dicts with the keys `role` and `content`.

        Raises:
            InputError: `format` is neither "openai" nor "transformers".
        """
        format = validate_choice("format", format, ("openai", "transformers"))
        messages: list[tuple[str, Content]] = []
        for turn in self.earlier:
            messages += [("user", _build_content(turn.text, turn.picture, format)), ("assistant", turn.reply)]
        messages.append(("user", _build_content(self.text, self.picture, format)))
        if self.system_role:
            messages.insert(0, ("system", self.system))
        else:
            prefix, first = f"{self.system}\n\n", messages[0][1]
            content = prefix + first if isinstance(first, str) else [_make_text_part(prefix), *first]
            messages[0] = "user", content
        if format == "transformers" and self.pictures:
            messages = [
                (role, [_make_text_part(item)] if isinstance(item, str) else item) for role, item in messages
            ]
        return [{"role": role, "content": content} for role, content in messages]


def _make_text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _build_content(text: str, image: Picture | None, format: MessageFormat) -> Content:
    if image is None:
        return text
    if format == "transformers":
        return [{"type": "image"}, _make_text_part(text)]
    url = "data:image/png;base64," + base64.b64encode(image.png).decode()
    return [{"type": "image_url", "image_url": {"url": url}}, _make_text_part(text)]


def get_text_key(prompt: Prompt) -> tuple[Any, ...]:
    """Return a key that is equal for prompts whose messages differ only in the pixels of their images."""
    earlier = tuple((turn.text, bool(turn.picture), turn.reply) for turn in prompt.earlier)
    return prompt.system, prompt.system_role, prompt.text, bool(prompt.picture), earlier
