"""Finds a credit method by name, or loads a user's."""

from collections.abc import Mapping
from typing import NamedTuple

from fairgrid.credit.methods import Method
from fairgrid.errors import InputError
from fairgrid.user_code import load_object


class CreditMethod(NamedTuple):
    """A credit function with its name. `sha256` is that of a user's file."""

    name: str
    function: Method
    sha256: str | None = None


def load_method(method: str | Method, built_in: Mapping[str, Method], *other_names: str) -> CreditMethod:
    """Look up or load a credit method.

    Args:
        method: A key of `built_in` in any letter case, "FILE.py:FUNCTION", or a function.
        built_in: The methods that the caller supports, by lower-case name.
        *other_names: Further values that the caller accepts, for the error message.

    Returns:
        The method. A user's function with the name of a built-in one is named "custom NAME".

    Raises:
        InputError: `method` is unknown, cannot be imported, or is not callable.
    """
    sha256 = None
    if isinstance(method, str) and ":" in method:
        name, (function, sha256) = method.rpartition(":")[2], load_object(method)
    elif isinstance(method, str):
        name, function = method.strip().lower(), built_in.get(method.strip().lower())
    else:
        name, function = getattr(method, "__name__", type(method).__name__), method
    if not callable(function):
        names = ", ".join([*other_names, *built_in])
        raise InputError(f"method must be {names}, FILE.py:FUNCTION or a function, got {method!r:.80}")
    return CreditMethod(
        name if built_in.get(name, function) is function else f"custom {name}", function, sha256
    )
