"""Natural-language aliases of action names."""

import re
from collections.abc import Sequence

# Emphasis, quotes and the box tokens that models are trained to put around an answer. "~~" and "?" are
# excluded because they retract the answer.
_MARKUP = re.compile(
    r"<\|(?:begin_of_box|end_of_box|box_start|box_end)\|>|</?(?:b|i|u|em|strong|code)>"
    r"|\\(?:boxed|text|textbf|texttt|mathrm|mathbf)\b|\\[()\[\]]|[-_*`\"'\u2018\u2019\u201c\u201d$(){}\[\]]"
)
_SEPARATOR = re.compile(r"[,;|\n]|\bthen\b|\band\b")

_COMMON_ALIASES = {
    "forward": ("go forward", "move forward", "step forward", "walk forward", "forwards"),
    "pickup": ("pick up",),
    "noop": ("no op",),
}
# If the agent has a heading, "go left" is ambiguous (a turn or a sidestep), so it is not an alias.
_TURN_ALIASES = {side: (f"turn {side}", f"rotate {side}") for side in ("left", "right")}
_MOVE_ALIASES = {name: (f"go {name}", f"move {name}") for name in ("up", "down", "left", "right")}


def normalize_text(text: str) -> str:
    """Lowercase `text`, remove markup and trailing punctuation, and collapse whitespace."""
    return " ".join(_MARKUP.sub(" ", text.lower()).split()).rstrip(".! ")


class ActionAliases:
    """Matches text against the names and aliases of `actions`."""

    def __init__(self, actions: Sequence[str]) -> None:
        self._by_name = {action.lower(): action for action in actions}
        aliases = _COMMON_ALIASES | (_TURN_ALIASES if "forward" in self._by_name else _MOVE_ALIASES)
        self.actions_by_phrase: dict[str, str | None] = {
            phrase: action for name, action in self._by_name.items() for phrase in aliases.get(name, ())
        }
        names = [normalize_text(action) for action in actions]
        for name, action in zip(names, actions, strict=True):
            self.actions_by_phrase[name] = action if name and names.count(name) == 1 else None
        self._max_word_count = max((phrase.count(" ") + 1 for phrase in self.actions_by_phrase), default=0)

    def match_action(self, text: str) -> str | None:
        """Return the action that all of `text` names, or None."""
        return self._by_name.get(text.strip().lower()) or self.actions_by_phrase.get(normalize_text(text))

    def match_actions(self, text: str) -> list[str] | None:
        """Return the actions that `text` lists, or None if a part of it is unknown or ambiguous."""
        matched: list[str] = []
        for part in filter(normalize_text, _SEPARATOR.split(text.lower())):
            words = [word for word in part.split() if normalize_text(word)]
            word_actions = list(filter(None, map(self.match_action, words)))
            if len(word_actions) == len(words):
                if len(words) > 1 and self.match_action(
                    part
                ):  # "forward left", in a world that has forward_left
                    return None
                matched += word_actions
            elif phrase_action := self.match_action(part):
                matched.append(phrase_action)
            else:
                return None
        return matched or None

    def has_action_prefix(self, text: str) -> bool:
        """Return whether `text` starts with an action's name or alias."""
        words = re.findall(r"\w+", normalize_text(text))[: self._max_word_count]
        return any(self.actions_by_phrase.get(" ".join(words[: count + 1])) for count in range(len(words)))

    def has_action(self, text: str) -> bool:
        """Return whether `text` contains an action's name or alias."""
        words = f" {' '.join(re.findall('[^ ,.;:!?]+', normalize_text(text)))} "
        return any(f" {phrase} " in words for phrase in self.actions_by_phrase if phrase)
