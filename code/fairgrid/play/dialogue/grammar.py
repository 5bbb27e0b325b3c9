"""Parsing of replies into actions. The set of replies that a grammar version accepts never changes."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from fairgrid.errors import InputError
from fairgrid.play.dialogue import reasoning
from fairgrid.play.dialogue.action_aliases import ActionAliases, normalize_text

DOORKEY_ACTIONS = ("left", "right", "forward", "pickup", "toggle")
DEFAULT_TAG = "action"
LATEST_GRAMMAR = 3

CAUSES = {
    "cut_off": "the reply hit the token limit",
    "empty": "the reply is empty, or holds only thoughts",
    "unfinished_thought": "the reply breaks off inside a thought",
    "no_action": "the reply has no action tag, and is not just an action's name",
    "unpaired_tag": "an action tag is not closed, or not opened",
    "unknown_action": "the tag holds something other than an action's name",
    "several_actions": "the reply names different actions, and only one is allowed",
    "too_many_actions": "the reply names more actions than are allowed",
}

_FLAGS = re.IGNORECASE | re.ASCII
# Matches the text between the tags when a reply quotes the format.
_PLACEHOLDER = re.compile(r"(?:(?:your|the|my|action|answer|name|here|and|\u2026)\b|\W)*+")


class ParsedReply(NamedTuple):
    """The actions of a reply in order, or no actions and a key of `CAUSES`."""

    actions: tuple[str, ...]
    cause: str | None = None


def validate_tag(tag: str, grammar: int) -> None:
    """Raise InputError unless `grammar` is a known version in which `tag` can enclose an action."""
    if grammar not in _GRAMMARS:
        raise InputError(f"grammar must be one of {list(_GRAMMARS)}, got {grammar!r}")
    if not re.fullmatch(r"[a-z][\w-]*", tag, _FLAGS) or _GRAMMARS[grammar].reasoning_delimiters.match(
        f"<{tag}>"
    ):
        raise InputError(f"tag must be a plain name, such as 'action', and not a reasoning tag, got {tag!r}")


class Grammar:
    """Version 1: accepts an exact action name, alone or in balanced tags."""

    reasoning_delimiters = reasoning.THINK_TAG

    def __init__(self, actions: Sequence[str], tag: str, limit: int) -> None:
        self._actions, self._limit = actions, limit
        self._tags = re.compile(f"<(/?){tag}>", _FLAGS)

    def parse(self, reply: str | None) -> ParsedReply:
        """Parse `reply`, in time linear in its length."""
        text = self._strip_reasoning(reply or "")
        if text is None:
            return ParsedReply((), "unfinished_thought")
        if not text.strip():
            return ParsedReply((), "empty")
        parts = self._tags.split(text)  # text, slash, text, slash, ..., text
        if len(parts) == 1:
            matched = self._match_actions(text)
            return self._apply_limit(matched) if matched else ParsedReply((), "no_action")
        parts = parts[self._count_mention_parts(parts) :]
        if parts[1::2] != ["", "/"] * (len(parts) // 4):
            return ParsedReply((), "unpaired_tag")
        actions: list[str] = []
        for part in parts[2::4]:
            if not (matched := self._match_actions(part)):
                return ParsedReply((), "unknown_action")
            actions += matched
        return self._apply_limit(actions)

    def _strip_reasoning(self, reply: str) -> str | None:
        return reasoning.strip_reasoning(reply, self.reasoning_delimiters)

    def _apply_limit(self, names: list[str]) -> ParsedReply:
        if self._limit == 1:  # a repeated action counts once
            return ParsedReply((names[0],)) if len(set(names)) == 1 else ParsedReply((), "several_actions")
        return ParsedReply(tuple(names)) if len(names) <= self._limit else ParsedReply((), "too_many_actions")

    def _count_mention_parts(self, parts: list[str]) -> int:
        """Return how many of `parts` precede the first tag that is used rather than mentioned."""
        return 0

    def _match_actions(self, text: str) -> list[str] | None:
        name = text.strip().lower()
        return [action for action in self._actions if action.lower() == name][:1]


class _AliasGrammar(Grammar):
    """Version 2: also accepts unambiguous aliases, markup and mentions of the tag."""

    reasoning_delimiters = reasoning.REASONING_DELIMITERS

    def __init__(self, actions: Sequence[str], tag: str, limit: int) -> None:
        super().__init__(actions, tag, limit)
        self._aliases = ActionAliases(actions)

    def _count_mention_parts(self, parts: list[str]) -> int:
        index = 0
        while index + 5 < len(parts):  # the last pair of tags is always a use
            before, slash, after, next_slash = parts[index : index + 4]
            if slash:
                if self._aliases.has_action(" ".join(before.split()[-2:])):
                    break
                index += 2
            elif next_slash:
                if not self._is_placeholder(after):
                    break
                index += 4
            elif after[:1].isalnum() or self._aliases.has_action_prefix(after):
                break
            else:
                index += 2
        return index

    def _is_placeholder(self, text: str) -> bool:
        words = normalize_text(text)
        is_prose = not text[:1].isalnum() and words.count(" ") > 1
        return (is_prose or bool(_PLACEHOLDER.fullmatch(words))) and not self._aliases.has_action(text)

    def _match_actions(self, text: str) -> list[str] | None:
        if self._limit > 1:
            return self._aliases.match_actions(text)
        if action := self._aliases.match_action(text):
            return [action]
        listed = self._aliases.match_actions(text)
        return listed if listed and len(set(listed)) > 1 else None  # "left, left" asks for two turns


class _ChannelGrammar(_AliasGrammar):
    """Version 3: also ignores raw reasoning channels, such as those of gpt-oss and Gemma 4."""

    reasoning_delimiters = reasoning.ALL_REASONING_DELIMITERS

    def _strip_reasoning(self, reply: str) -> str | None:
        return reasoning.remove_reasoning(reply)


_GRAMMARS = {1: Grammar, 2: _AliasGrammar, 3: _ChannelGrammar}


@functools.lru_cache(256)
def get_grammar(actions: tuple[str, ...], tag: str, limit: int, version: int) -> Grammar:
    """Return the cached parser for these arguments."""
    validate_tag(tag, version)
    return _GRAMMARS[version](actions, tag, limit)


def parse_reply(
    reply: str | None,
    actions: Sequence[str],
    tag: str = DEFAULT_TAG,
    *,
    limit: int = 1,
    grammar: int = LATEST_GRAMMAR,
) -> ParsedReply:
    """Return the at most `limit` of `actions` that `reply` names, or the cause of its invalidity."""
    return get_grammar(tuple(actions), tag, limit, grammar).parse(reply)


def parse_action(
    reply: str | None,
    actions: Sequence[str] = DOORKEY_ACTIONS,
    tag: str = DEFAULT_TAG,
    grammar: int = LATEST_GRAMMAR,
) -> str | None:
    """Extract the action from a model's reply, in time linear in its length.

    A valid reply has one action in `<tag>` tags, or consists of only an action. Case, emphasis and reasoning
    blocks are ignored, and aliases such as "turn left" are accepted. An ambiguous reply is invalid.

    Args:
        reply: The model's output text.
        actions: The valid action names. The default is DoorKey's five.
        tag: The name of the tag around the action.
        grammar: The version of these rules. Version 1 accepts only exact names, and reasoning in `<think>`.
            Version 2 does not recognize raw reasoning channels.

    Returns:
        The action's name, or None if the reply is invalid.

    Raises:
        InputError: `tag` or `grammar` is invalid.
    """
    return next(iter(parse_reply(reply, actions, tag, grammar=grammar).actions), None)
