"""Parses policy names, identically for every command and function."""

from typing import Literal, NamedTuple

from fairgrid.errors import InputError


class PolicyName(NamedTuple):
    """A parsed policy name."""

    kind: Literal["optimal", "epsilon", "callable"]
    epsilon: float  # the probability of a uniformly random action; 0 for the other kinds
    name: str  # the canonical spelling, which logs store


def parse_policy_name(text: str) -> PolicyName:
    """Parse a policy name without importing anything.

    Args:
        text: oracle (or optimal), random (or uniform), epsilon:E, MODULE:CALLABLE or FILE.py:CALLABLE.

    Returns:
        The policy's kind, epsilon and canonical name.

    Raises:
        InputError: `text` has none of these forms, or E is not from 0 to 1.
    """
    head, colon, number = (part.strip() for part in text.lower().partition(":"))
    if head in ("optimal", "oracle") and not colon:
        return PolicyName("optimal", 0.0, "oracle")
    if head in ("uniform", "random") and not colon:
        return PolicyName("epsilon", 1.0, "random")
    if head == "epsilon":
        try:
            epsilon = float(number)
        except ValueError:
            epsilon = -1.0
        if not 0 <= epsilon <= 1:
            raise InputError(f"{text!r}: epsilon must be a number from 0 to 1, as in epsilon:0.2")
        return PolicyName("epsilon", abs(epsilon), f"epsilon:{abs(epsilon)!r}")
    if head and number:
        return PolicyName("callable", 0.0, text)
    raise InputError(
        f"unknown policy {text!r}; give oracle, random, epsilon:0.2, MODULE:CALLABLE or FILE.py:CALLABLE"
    )
