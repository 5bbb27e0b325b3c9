"""The errors that fairgrid raises deliberately. The command line prints them without a traceback."""

from collections.abc import Collection


class FairgridError(Exception):
    """The base class of every error that fairgrid raises deliberately."""

    exit_code = 2


class InputError(FairgridError, ValueError):
    """An argument, file or state is invalid. The message names its location and the cause."""


class LimitError(InputError):
    """An input or a search exceeded a documented limit."""


class UnsupportedError(InputError):
    """The world does not support the operation, or has rules that are not modelled."""


class UnknownOptionError(InputError, TypeError):
    """An unexpected keyword argument. It is a `TypeError`, as it is for any Python function."""


class EpisodeError(FairgridError, RuntimeError):
    """An env was used before `reset` or after its episode ended."""


class MissingDependencyError(FairgridError, ImportError):
    """An optional package or system library is needed. The message says what to install."""


class CheckError(FairgridError):
    """Data or behaviour failed verification."""

    exit_code = 1


def reject_unknown_options(options: Collection[str], expected: Collection[str], hint: str = "") -> None:
    """Validate the names of keyword arguments.

    Args:
        options: The names received.
        expected: The names accepted.
        hint: Text to append to the error message.

    Raises:
        UnknownOptionError: A name is not in `expected`. The message has CPython's wording, which callers
            such as TorchRL match to find out whether an env accepts `frameskip`.
    """
    for name in options:
        if name not in expected:
            raise UnknownOptionError(
                f"got an unexpected keyword argument {name!r}; expected {', '.join(expected)}{hint}"
            )
