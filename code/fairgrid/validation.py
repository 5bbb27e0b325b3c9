"""Validation of scalar arguments. Each error names the parameter, the expected value and the actual one."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any

from fairgrid.errors import InputError


def _format_range(minimum: float, maximum: float) -> str:
    if maximum == math.inf:
        return "" if minimum == -math.inf else f" >= {minimum}"
    return f" from {minimum} to {maximum}"


def validate_int(name: str, value: Any, stop: float = math.inf, start: int = 0) -> int:
    """Return `value` as an int, or raise InputError unless it is an integer in `range(start, stop)`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = start - 1
    if not start <= number < stop or isinstance(value, bool):
        raise InputError(f"{name} must be an integer{_format_range(start, stop - 1)}, got {value!r:.80}")
    return number


def validate_float(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a float, or raise InputError unless it is finite and within the inclusive bounds."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and minimum <= value <= maximum and abs(value) < math.inf):
        raise InputError(
            f"{name} must be a finite number{_format_range(minimum, maximum)}, got {value!r:.80}"
        )
    return float(value)


def validate_bool(name: str, value: Any) -> bool:
    """Return `value`, or raise InputError unless it is True or False."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, got {value!r:.80}")
    return value


def validate_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Return `value`, in lower case if it is a string, or raise InputError unless that is in `choices`."""
    folded = value.lower() if isinstance(value, str) else value
    if folded not in tuple(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r:.80}")
    return folded
