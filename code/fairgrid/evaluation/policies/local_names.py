"""The token sequences with which a model can spell each action name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fairgrid.errors import InputError
from fairgrid.play.dialogue.action_aliases import ActionAliases

Tokens = tuple[int, ...]


class NameTokens(NamedTuple):
    """The spellings of some names. No token sequence occurs twice.

    Attributes:
        canonical: Each name, spelt as in the prompt.
        aliases: Other spellings that the reply grammar accepts, each with the index of its name.
    """

    canonical: tuple[Tokens, ...]
    aliases: tuple[tuple[Tokens, int], ...] = ()


def tokenize_names(tokenizer: Any, context: str, names: Sequence[str]) -> NameTokens:
    """Tokenize each name and its aliases, such as `Left` and `turn left`, as continuations of `context`.

    Args:
        tokenizer: A `transformers` tokenizer.
        context: The text just before the name. Its trailing spaces are tokenized with the name.
        names: The action names.

    Returns:
        The token sequences of the names and of their aliases.

    Raises:
        InputError: A name has no token sequence of its own.
    """
    stripped = context.rstrip(" ")
    context_tokens = tokenizer.encode(stripped, add_special_tokens=False)

    def tokenize_text(text: str) -> Tokens:
        tokens = tokenizer.encode(context + text, add_special_tokens=False)
        if tokens[: len(context_tokens)] == context_tokens:
            tokens = tokens[len(context_tokens) :]
        else:  # the text merged with the last token of the context
            tokens = tokenizer.encode(context[len(stripped) :] + text, add_special_tokens=False)
        return () if tokenizer.unk_token_id in tokens else tuple(tokens)

    canonical = tuple(map(tokenize_text, names))
    for name, tokens in zip(names, canonical, strict=True):
        if not tokens or canonical.count(tokens) > 1:
            raise InputError(f"the model's tokenizer cannot spell {name!r}, so the model cannot choose it")
    aliases = {
        tokens: names.index(name)
        for phrase, name in (ActionAliases(names).actions_by_phrase | {name: name for name in names}).items()
        if name is not None
        for spelling in (phrase, phrase.capitalize(), phrase.upper())
        if (tokens := tokenize_text(spelling)) and tokens not in canonical
    }
    return NameTokens(canonical, tuple(aliases.items()))


def is_proper_prefix(prefix: Tokens, tokens: Tokens) -> bool:
    """Whether `tokens` starts with `prefix` and is longer."""
    return len(tokens) > len(prefix) and tokens[: len(prefix)] == prefix
