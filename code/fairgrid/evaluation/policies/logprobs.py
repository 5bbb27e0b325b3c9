"""The probability of each name, from the top log-probabilities of one or more sampled completions."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from fairgrid.play.dialogue.action_aliases import ActionAliases

# A list of 20 tokens can omit a token of up to this probability, so less than this is not resolved.
RESOLUTION = 0.05
# Some servers give no log-probabilities for the end-of-sequence position. After this many completions
# that end at a prefix and none that continues it, the prefix counts as a whole reply.
_END_SAMPLE_COUNT = 10
_MIN_PREFIX_LENGTH = 4  # "To" and "For" start sentences, not toggle and forward

_LEADING_MARKUP = re.compile(r"(?:\\boxed|<(?!think)\w+>|<\|(?:begin_of_box|box_start)\|>|[^\w<]|_)*")
_PARTIAL_TAG = re.compile(r"(?:<\w*)?")
_NAME_TERMINATOR = re.compile(r"[<\n.!]")
_PROSE_PUNCTUATION = re.compile(r"[,;:?]")
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
_WHITESPACE_MARKERS = str.maketrans("Ġ▁Ċ", "  \n")  # how some servers show whitespace in a token
_END_OF_SEQUENCE = "<|end|>"


class Candidate(msgspec.Struct):
    """An entry of `top_logprobs`."""

    token: str
    logprob: float

    @property
    def text(self) -> str:
        """The decoded token. Some servers decode the end-of-sequence token as an empty string."""
        return self.token.translate(_WHITESPACE_MARKERS) or _END_OF_SEQUENCE


class Token(Candidate):
    """A generated token, with the most probable alternatives at its position."""

    top_logprobs: list[Candidate] = []


class IncompleteLogprobsError(Exception):
    """`top_logprobs` omits enough probability to change the distribution over names."""


class NameDistribution(NamedTuple):
    """Unnormalized probabilities of the names, and of each prefix whose continuation is not yet sampled."""

    probabilities: list[float]
    unresolved: dict[str, float]


class _Match(NamedTuple):
    complete: int | None  # the index of the name that a text spells
    reachable: frozenset[int]  # the indices of the names that it spells or starts
    is_open: bool  # whether the next token can change the name


def _normalize_name(text: str) -> str:
    return _NON_ALPHANUMERIC.sub("", text.lower())


class TokenTree:
    """The next-token distributions that sampled completions of one prompt have shown, by answer prefix."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = [_normalize_name(name) for name in names]
        self._indices = {
            _normalize_name(phrase): names.index(name)
            for phrase, name in ActionAliases(names).actions_by_phrase.items()
            if name
        } | {name: index for index, name in enumerate(self._names)}
        self._next_tokens: dict[str, Token] = {}
        self._end_counts = Counter[str]()

    def add_sample(self, tokens: Sequence[Token]) -> None:
        """Record the tokens of one completion's answer, which exclude its thoughts."""
        prefix = ""
        for token in tokens:
            self._next_tokens.setdefault(prefix, token)
            prefix += token.text
            if not self._match_text(prefix).is_open:
                return
        self._end_counts[prefix] += 1

    def is_name(self, text: str) -> bool:
        """Return whether `text` spells one of the names."""
        return self._match_text(text).complete is not None

    def compute_distribution(self) -> NameDistribution:
        """Sum the probability of every token sequence that spells a name.

        Returns:
            The probabilities of the names and of the unresolved prefixes.

        Raises:
            IncompleteLogprobsError: A position that decides between names lists too few tokens.
        """
        # A name is assumed to end the reply, until a sample shows that this model continues names as prose.
        # Discounting only the sampled name would make the result depend on the sample.
        has_prose = any(
            sum(self._sum_probabilities(prefix, verify_names=True).probabilities) < 1 - RESOLUTION
            for prefix in self._next_tokens
            if self._determines_name(prefix)
        )
        return self._sum_probabilities("", verify_names=has_prose)

    def _sum_probabilities(self, root: str, verify_names: bool) -> NameDistribution:
        """Return the distribution given the prefix `root`. `verify_names` also expands determined names."""
        distribution = NameDistribution([0.0] * len(self._names), {})
        pending = [(root, 1.0, False)] if root in self._next_tokens else []
        while pending:
            prefix, probability, is_verified = pending.pop()
            match, is_determined = self._match_text(prefix), self._determines_name(prefix)
            if match.is_open and probability > RESOLUTION and (verify_names or not is_determined):
                if prefix in self._next_tokens:
                    children = self._expand_prefix(prefix, match)
                    pending += (
                        (text, probability * share, is_determined) for text, share in children.items()
                    )
                    continue
                if not is_verified and self._end_counts[prefix] < (1 if is_determined else _END_SAMPLE_COUNT):
                    distribution.unresolved[prefix] = probability
                    continue
            indices = self._attribute_prefix(prefix, match)
            for index in indices:
                distribution.probabilities[index] += probability / len(indices)
        return distribution

    def _match_text(self, text: str) -> _Match:
        body = _LEADING_MARKUP.sub("", text, count=1)
        if _PARTIAL_TAG.fullmatch(body):
            return _Match(None, frozenset(range(len(self._names))), True)
        name, *terminated = _NAME_TERMINATOR.split(body, maxsplit=1)
        if _PROSE_PUNCTUATION.search(name):
            return _Match(None, frozenset(), False)
        letters = _normalize_name(name)
        complete = self._indices.get(letters)
        if terminated:
            return _Match(complete, frozenset(() if complete is None else (complete,)), False)
        reachable = frozenset(index for phrase, index in self._indices.items() if phrase.startswith(letters))
        if name.endswith("_") and len(reachable) > 1:  # "forward_" starts forward_left, and is not forward
            complete, reachable = None, reachable - {complete}
        return _Match(complete, reachable, bool(reachable))

    def _expand_prefix(self, prefix: str, match: _Match) -> dict[str, float]:
        """Return the conditional probability of each listed one-token extension of `prefix`."""
        token, children = self._next_tokens[prefix], dict[str, float]()
        is_listed = any(candidate.token == token.token for candidate in token.top_logprobs)
        for candidate in token.top_logprobs if is_listed else (*token.top_logprobs, token):
            text = prefix + candidate.text
            children[text] = children.get(text, 0.0) + math.exp(candidate.logprob)
        total = sum(children.values())
        if len(match.reachable) > 1 or not prefix:
            # An omitted token is at most as likely as the last of a ranked list. One entry is no ranking.
            ranked = [math.exp(candidate.logprob) for candidate in token.top_logprobs]
            omitted_bound = min(1 - total, *ranked) if len(ranked) > 1 else 1 - total
            listed_names = {index for text in children for index in self._match_text(text).reachable}
            if omitted_bound > RESOLUTION and (len(ranked) < 2 or listed_names < match.reachable):
                raise IncompleteLogprobsError(
                    f"top_logprobs lists {len(ranked)} token(s) with a total probability of {total:.2f}, so "
                    f"an omitted name may have {omitted_bound:.2f}; expected at most {RESOLUTION}"
                )
        return {text: probability / max(total, 1) for text, probability in children.items()}

    def _determines_name(self, prefix: str) -> bool:
        """Return whether `prefix` spells or clearly starts one name, and starts no other."""
        match = self._match_text(prefix)
        if len(match.reachable) != 1:
            return False
        (index,), letters = match.reachable, _normalize_name(_LEADING_MARKUP.sub("", prefix, count=1))
        starts_name = len(letters) >= _MIN_PREFIX_LENGTH and self._names[index].startswith(letters)
        return match.complete is not None or starts_name

    def _attribute_prefix(self, prefix: str, match: _Match) -> frozenset[int]:
        """Return the indices of the names that share the probability of a prefix that is not expanded."""
        if match.complete is not None:
            return frozenset((match.complete,))
        letters = _normalize_name(_LEADING_MARKUP.sub("", prefix, count=1))
        if self._end_counts[prefix] >= _END_SAMPLE_COUNT or "<" in prefix.rpartition(">")[2]:
            return frozenset()
        return match.reachable if len(letters) >= _MIN_PREFIX_LENGTH else frozenset()
