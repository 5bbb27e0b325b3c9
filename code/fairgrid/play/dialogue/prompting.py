"""The configuration of prompts and of reply parsing."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec

from fairgrid.errors import InputError, LimitError
from fairgrid.files import convert_to_type
from fairgrid.play.dialogue.grammar import DEFAULT_TAG, LATEST_GRAMMAR, validate_tag
from fairgrid.validation import validate_bool, validate_choice

STYLES, VIEWS = ("fairgrid", "balrog"), ("board", "egocentric")
_INTEGER_RANGES = {
    "history": (0, 100_000),
    "shots": (0, 256),
    "actions_per_reply": (1, 256),
    "grammar": (1, LATEST_GRAMMAR),
}
_BOOLEAN_FIELDS = ("text_only", "system_role", "stateless", "choose")

_PRESETS: dict[str, dict[str, Any]] = {
    "fairgrid": {},
    "fairgrid-vlm-v1": {},
    "fairgrid-text-v1": {"text_only": True},
    # BALROG sends 16 observations, including the current one.
    "balrog": {"style": "balrog", "view": "egocentric", "text_only": True, "history": 15},
    "balrog-vlm": {"style": "balrog", "view": "egocentric", "history": 15},
}


class Prompting(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The configuration of what a model is shown on each turn and how its replies are parsed.

    The default is `fairgrid-vlm-v1`. Evaluation, replay, demonstrations and all trainer adapters take the
    same value. It is immutable and hashable, and `to_dict` and `from_dict` convert it to and from JSON data.

    Attributes:
        style: The source of the action names and text. For BALROG's, start from `Prompting.named("balrog")`.
        view: "board" is fully observed. "egocentric" shows only the agent's field of view.
        text_only: Whether to send a text description instead of an image.
        history: The number of earlier turns to resend, each with its image and reply.
        system: A system prompt to send verbatim instead of fairgrid's.
        system_role: If False, the system prompt is prepended to the first user message, for models without a
            system role.
        shots: The number of few-shot examples of expert play. They always come from the `train` split.
        actions_per_reply: The maximum number of actions in one reply. They are played in order.
        tag: The name of the tag around an action.
        stateless: Whether to omit the step budget and recent actions, so that the prompt depends only on the
            state.
        choose: Whether to request a bare action name, whose probability can be read from the model.
        grammar: The version of the reply grammar.

    Raises:
        InputError: A field is invalid, or two fields conflict.
    """

    style: Literal["fairgrid", "balrog"] = "fairgrid"
    view: Literal["board", "egocentric"] = "board"
    text_only: bool = False
    history: int = 0
    system: str | None = None
    system_role: bool = True
    shots: int = 0
    actions_per_reply: int = 1
    tag: str = DEFAULT_TAG
    stateless: bool = False
    choose: bool = False
    grammar: int = LATEST_GRAMMAR

    def __post_init__(self) -> None:
        self._validate_fields()
        validate_tag(self.tag, self.grammar)
        if self.stateless and self.history:
            raise InputError(f"history must be 0 with stateless=True (exact scores), got {self.history}")
        if self.choose and self.actions_per_reply > 1:
            raise InputError(f"actions_per_reply must be 1 with choose=True, got {self.actions_per_reply}")
        if self.grammar == 1 and (self.actions_per_reply > 1 or self.style == "balrog"):
            raise InputError("grammar must be >= 2 with actions_per_reply > 1 or style='balrog', got 1")
        if self.style == "balrog" and not self.partial_view:
            raise InputError(f"view must be 'egocentric' with style='balrog', got {self.view!r}")

    def _validate_fields(self) -> None:
        # Fields are stored as given, so the coercions of `validate_choice` and `validate_int` cannot apply.
        for name, allowed in (("style", STYLES), ("view", VIEWS)):
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"{name} must be {' or '.join(map(repr, allowed))}, got {value!r}")
        for name, (minimum, maximum) in _INTEGER_RANGES.items():
            if type(value := getattr(self, name)) is not int or value < minimum:
                raise InputError(f"{name} must be an integer >= {minimum}, got {value!r}")
            if value > maximum:
                raise LimitError(f"{name} must be at most {maximum:,}, got {value:,}")
        for name in _BOOLEAN_FIELDS:
            validate_bool(name, getattr(self, name))
        if not isinstance(self.tag, str):
            raise InputError(f"tag must be a string, such as 'action', got {self.tag!r}")
        if self.system is not None and not (isinstance(self.system, str) and self.system.strip()):
            raise InputError(f"system must be a non-blank string or None, got {self.system!r}")

    @classmethod
    def named(cls, name: str, **changes: Any) -> Self:
        """Return the preset that `--prompt NAME` selects.

        Args:
            name: "fairgrid", "fairgrid-vlm-v1", "fairgrid-text-v1", "balrog" or "balrog-vlm", in any case.
            **changes: Fields to override.

        Returns:
            The preset with `changes` applied.

        Raises:
            InputError: `name` is unknown, or `changes` is invalid.
        """
        return cls.from_dict(_PRESETS[validate_choice("prompt name", name, _PRESETS)] | changes)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Create a prompting from the output of `to_dict`.

        Args:
            fields: The field values. Missing fields take their defaults.

        Returns:
            The prompting.

        Raises:
            InputError: A field is unknown or invalid.
        """
        prompting: Self = convert_to_type(dict(fields), cls, "prompting")
        return prompting

    def to_dict(self) -> dict[str, Any]:
        """Convert the prompting to JSON data.

        Returns:
            A dict of all fields.
        """
        return msgspec.structs.asdict(self)

    def replace(self, **changes: Any) -> Self:
        """Copy the prompting with some fields changed.

        Args:
            **changes: The new field values.

        Returns:
            The copy.

        Raises:
            InputError: A field is unknown or invalid.
        """
        return self.from_dict(self.to_dict() | changes)

    @property
    def partial_view(self) -> bool:
        """Whether the model observes less of the board than the oracle does."""
        return self.view == "egocentric"

    @property
    def version(self) -> str:
        """The name of the prompt text, such as "fairgrid-vlm-v1+history4". A name's text never changes."""
        suffixes = {
            "egocentric": self.partial_view and self.style == "fairgrid",
            f"history{self.history}": self.history,
            f"shots{self.shots}": self.shots,
            f"actions{self.actions_per_reply}": self.actions_per_reply > 1,
            "own-system": self.system is not None,
            "no-system-role": not self.system_role,
            "stateless": self.stateless,
            "choose": self.choose,
        }
        base = f"{self.style}-{'text' if self.text_only else 'vlm'}-v1"
        return "+".join([base, *(name for name, applies in suffixes.items() if applies)])


PromptingLike = Prompting | Mapping[str, Any] | str | None


def resolve_prompting(
    prompting: PromptingLike, *, text_only: bool | None = None, tag: str | None = None
) -> Prompting:
    """Convert a name, a dict of fields or None to a `Prompting`, and apply `text_only` and `tag` if set."""
    if prompting is None:
        prompting = _DEFAULT
    elif isinstance(prompting, str):
        prompting = Prompting.named(prompting)
    elif isinstance(prompting, Mapping):
        prompting = Prompting.from_dict(prompting)
    elif not isinstance(prompting, Prompting):
        raise InputError(f"prompting must be a Prompting, a dict or a name, got {prompting!r:.80}")
    changes = {name: value for name, value in (("text_only", text_only), ("tag", tag)) if value is not None}
    return prompting.replace(**changes) if changes else prompting


_DEFAULT = Prompting()
