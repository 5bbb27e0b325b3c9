"""The `Policy` interface, which maps a batch of `Item`s to a `Reply` for each."""

import functools
import hashlib
import math
import operator
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

import msgspec
import numpy as np

from fairgrid.errors import FairgridError
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.play.dialogue.prompting import Prompting
from fairgrid.worlds.base import SimulatorSnapshot, State

_SUM_TOLERANCE = 0.02  # for a sum of probabilities, because bfloat16 has only 8 bits of precision
CHOICE_MAX_TOKENS = 16  # enough for a name inside a tag
MIN_NAME_PROBABILITY = 0.01  # of all names in total; less is not rescaled, and the reply is invalid


class NoReplyError(FairgridError):
    """A request to the policy failed. This is not an agent error, so nothing is scored."""


class Reply(msgspec.Struct, omit_defaults=True):
    """A policy's output. If it has `probabilities`, they decide the action and `text` is only logged."""

    text: str = ""
    cut_off: bool = False  # whether it reached the token limit
    reasoning: str = ""  # a separate field of the server's response; never parsed for an action
    prompt_tokens: int = 0
    completion_tokens: int = 0
    probabilities: list[float] | None = None  # of each choice in order, and then of an invalid reply
    reasoning_tokens: int = 0  # included in completion_tokens
    cached_tokens: int = 0  # included in prompt_tokens
    served_models: Sequence[str] = ()  # the distinct `model` values of the responses
    system_fingerprints: Sequence[str] = ()
    request_count: int = 1  # how many requests with the same prompt the token counts cover


TOKEN_COUNT_FIELDS = ("prompt_tokens", "completion_tokens", "reasoning_tokens", "cached_tokens")


def sum_usage(records: Collection[Any]) -> dict[str, Any]:
    """Return the total token counts and distinct server identifiers of replies, episodes or state answers."""
    totals = {name: sum(map(operator.attrgetter(name), records)) for name in TOKEN_COUNT_FIELDS}
    return totals | {
        name: sorted(set().union(*map(operator.attrgetter(name), records)))
        for name in ("served_models", "system_fingerprints")
    }


class Item(ABC):
    """The subject of one or more requests to a policy: an episode, a state or a probe question."""

    choices: Sequence[str]  # the names that a reply may give
    done = False
    past_actions: Sequence[str | None] = ()  # an episode's actions so far

    @property
    @abstractmethod
    def key(self) -> str:
        """A string that is unique to the item and turn. With the run's seed, it determines random draws."""

    @property
    @abstractmethod
    def state(self) -> State:
        """The world state, which only the built-in policies read."""

    @abstractmethod
    def prompt(self) -> Prompt: ...

    @abstractmethod
    def apply_reply(self, reply: Reply) -> str | None:
        """Play or score the reply to the current prompt, and return the cause if it is invalid."""

    def detect_failure(self, reply: Reply) -> NoReplyError | None:
        """Return a failure if `reply` must not be scored, given this item's earlier replies."""
        return None

    def get_correct_choices(self) -> Sequence[str] | None:
        """Return the correct choices of a question, or None if the item needs an action."""
        return None

    def abandon(self) -> None:  # noqa: B027 (most items hold nothing to release)
        """Release resources after a failed request. The item is not used again."""


Request = Callable[[], Sequence[Reply | NoReplyError]]
InputKind = Literal["prompt", "own", "state"]


class Policy(ABC):
    """A policy. The first five attributes are logged, and a run resumes only if they are unchanged."""

    name: str
    model: str | None = None
    sha256: str | None = None  # of the code or the weights
    sampling: Mapping[str, Any] = MappingProxyType({})  # other settings that affect replies, as JSON
    scores_choices = False  # whether it is prompted for a bare name, and returns the probability of each

    input_kind: InputKind = "state"  # see `Conditions.policy_input`
    prompting: Prompting | None = None  # the default of `run_eval`, such as the one it was trained with
    server: str | None = None
    samples_text = False  # whether its text is a random sample, which an exact run rejects
    is_deterministic = False  # whether equal prompts are known to get equal replies; else an exact run checks
    has_full_support = False  # whether it is known to give every action a positive probability
    batch_size = 1  # the maximum number of items in a request
    concurrency = 1  # the default number of requests in flight
    benefits_from_concurrency = False  # whether several requests at once can save time
    resumes_episodes = False  # whether an interrupted episode continues from its logged replies, or restarts

    @abstractmethod
    def prepare_request(self, items: Sequence[Item]) -> Request:
        """Read `items` now, and return a call for any thread that returns replies or raises NoReplyError."""

    @property
    def max_reply_tokens(self) -> int | None:
        """The token limit of one completion, or None if it is unknown."""
        limit = self.sampling.get("max_completion_tokens") or self.sampling.get("max_tokens")
        if isinstance(limit, int) and limit > 0:
            return limit
        return CHOICE_MAX_TOKENS if self.scores_choices else None

    def get_keys(self) -> list[str]:
        """Return the API keys that this policy holds, which a run refuses to store."""
        return []

    def close(self) -> None:  # noqa: B027 (most policies hold nothing to release)
        pass


class SnapshotPolicy(Policy):
    """A policy that computes its action distribution from packed states, which an exact run prefers."""

    @abstractmethod
    def compute_probabilities(self, snapshot: SimulatorSnapshot) -> np.ndarray:
        """Return the probability of each action and of an invalid reply, with one row per state."""


class PromptPolicy(Policy):
    """A policy whose only input is the prompt."""

    input_kind: InputKind = "prompt"

    def prepare_request(self, items: Sequence[Item]) -> Request:
        return functools.partial(self.generate_replies, [item.prompt() for item in items])

    @abstractmethod
    def generate_replies(self, prompts: list[Prompt]) -> Sequence[Reply | NoReplyError]:
        """Return a reply or a failure for each prompt, in order. Raise NoReplyError if all of them fail."""


def parse_policy_output(output: Any, choices: Sequence[str]) -> Reply:
    """Convert text, or probabilities by name (None for an invalid reply), or raise NoReplyError."""
    if isinstance(output, str):
        return Reply(sanitize_text(output))
    if not isinstance(output, Mapping):
        raise NoReplyError(f"{output!r:.80}, not text such as {choices[0]!r} or a dict of probabilities")
    columns = (*choices, None)
    for name in output:
        if name not in columns:
            raise NoReplyError(f"a probability of {name!r:.40}, which is not one of {', '.join(choices)}")
    try:
        probabilities = [float(output.get(name, 0.0)) for name in columns]
    except (TypeError, ValueError, RuntimeError):  # torch raises the last for a tensor of several numbers
        raise NoReplyError(f"{output!r:.120}, whose probabilities are not numbers") from None
    if not (abs((total := sum(probabilities)) - 1) <= _SUM_TOLERANCE and min(probabilities) >= 0):
        raise NoReplyError(f"{output!r:.120}; probabilities must be at least 0 and sum to 1")
    return Reply(probabilities=[probability / total for probability in probabilities])


def sanitize_text(text: str) -> str:
    """Replace lone surrogates, which a token limit can leave and UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def format_excerpt(text: str, length: int = 300) -> str:
    """Return the first `length` characters of `text` on one line, without terminal control characters."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text.strip()[:length]).strip()


def apply_temperature(log_probabilities: Sequence[float], temperature: float | None) -> list[float]:
    """Convert the log-probability of each choice to `Reply.probabilities`.

    Args:
        log_probabilities: The model's values, before renormalization over the choices.
        temperature: The softmax temperature. None means 1, and 0 selects the first maximum.

    Returns:
        The probability of each choice, and then of an invalid reply. The last is 1 if the choices have less
        than `MIN_NAME_PROBABILITY` in total, and otherwise 0.
    """
    if math.fsum(map(math.exp, log_probabilities)) < MIN_NAME_PROBABILITY:
        return [*(0.0 for _ in log_probabilities), 1.0]
    maximum = max(log_probabilities)
    if temperature == 0:
        weights = [0.0] * len(log_probabilities)
        weights[list(log_probabilities).index(maximum)] = 1.0
    else:
        weights = [math.exp((value - maximum) / (temperature or 1)) for value in log_probabilities]
    total = math.fsum(weights)
    return [*(weight / total for weight in weights), 0.0]


def derive_random_numbers(seed: int, key: str) -> tuple[int, float]:
    """Hash `seed` and `key` to a 64-bit integer and a float in [0, 1], independently of call order."""
    integer, uniform_bits = struct.unpack_from(">QQ", hashlib.sha256(f"{seed}:{key}".encode()).digest())
    return integer, uniform_bits / 2**64


def sample_index(probabilities: Sequence[float], seed: int, key: str) -> int:
    """Sample an index from `probabilities`. An index with probability 0 is never returned."""
    remaining, sampled_index = derive_random_numbers(seed, key)[1], 0
    for index, probability in enumerate(probabilities):
        if probability and remaining >= 0:
            remaining, sampled_index = remaining - probability, index
    return sampled_index
