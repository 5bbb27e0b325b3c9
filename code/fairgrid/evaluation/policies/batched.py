"""A user's function as a policy, called with one prompt or with a batch."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairgrid.errors import InputError
from fairgrid.evaluation.policies.base import NoReplyError, PromptPolicy, Reply, parse_policy_output
from fairgrid.evaluation.policies.credentials import Redactor, get_environment_keys
from fairgrid.play.dialogue.prompt import Prompt
from fairgrid.suite.tasks import compute_sha256
from fairgrid.user_code import find_source_files, format_user_error, is_library, load_object
from fairgrid.validation import validate_int

_MAX_BATCH_SIZE = 2**16

PolicyOutput = str | Mapping[Any, float]
PolicyFunction = Callable[[Prompt], PolicyOutput]


@dataclass(frozen=True)
class Batched:
    """A policy function that answers a batch of prompts in one call.

    Args:
        function: Takes a list of prompts, each from a different episode, and returns one answer per prompt,
            in order. An answer is the text of a reply, or a dict from names in `prompt.actions` to
            probabilities. A stateful function distinguishes episodes by `prompt.episode`.
        size: The maximum batch size.

    Raises:
        InputError: `function` is not callable, or `size` is not an integer from 1 to 65,536.
    """

    function: Callable[[list[Prompt]], Iterable[PolicyOutput]]
    size: int = 32

    def __post_init__(self) -> None:
        validate_int("size", self.size, _MAX_BATCH_SIZE + 1, 1)
        if not callable(self.function):
            raise InputError(f"function must be callable, got {self.function!r:.80}")


class FunctionPolicy(PromptPolicy):
    """Wraps a function or a `Batched`, given as an object or as MODULE:NAME."""

    input_kind = "own"
    benefits_from_concurrency = True

    def __init__(self, policy: PolicyFunction | Batched | str) -> None:
        target: Any = policy
        if isinstance(policy, str):
            target, self.sha256 = load_object(policy)
        function: Any = target.function if isinstance(target, Batched) else target
        if not callable(function):
            raise InputError(f"the policy {policy!r:.80} is not callable")
        if isinstance(target, Batched):
            self._call_batch, self.batch_size = function, target.size
        else:
            self._call_batch = lambda prompts: [function(prompts[0])]
        self._function, self._redact_text = function, Redactor(get_environment_keys()).redact_text
        definition = _get_definition(function)
        qualified_name = f"{definition.__module__}:{definition.__qualname__}"
        self.name = policy if isinstance(policy, str) else qualified_name

    @functools.cached_property
    def sha256(self) -> str | None:  # type: ignore[override]
        """The hash of a function object's code. It is lazy because only a stored run needs it."""
        return _hash_function_code(self._function)

    def generate_replies(self, prompts: list[Prompt]) -> list[Reply | NoReplyError]:
        try:
            result = self._call_batch(prompts.copy())  # the function may sort or clear the list
            is_batch = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
            outputs = list(result) if is_batch else []
        except Exception as error:
            message = f"{self.name} raised {format_user_error(error)}"
            redacted = self._redact_text(message)
            raise NoReplyError(redacted) from (error if redacted == message else None)
        if len(outputs) != len(prompts):
            actual = f"{len(outputs)} answers" if is_batch else f"{result!r:.80}, not a list of answers"
            message = f"{self.name} was given {len(prompts)} prompts and returned {actual}"
            raise NoReplyError(self._redact_text(message))
        return list(map(self._parse_output, outputs, prompts))

    def _parse_output(self, output: Any, prompt: Prompt) -> Reply | NoReplyError:
        output = self._redact_text(output) if isinstance(output, str) else output
        try:
            return parse_policy_output(output, prompt.actions)
        except NoReplyError as error:
            return NoReplyError(self._redact_text(f"{self.name} returned {error}"))


def _get_definition(function: Any) -> Any:
    """Return `function`, or its class if it is a callable instance."""
    return function if hasattr(function, "__qualname__") else type(function)


def _hash_function_code(function: Any) -> str | None:
    """Hash the module that defines `function` and the user modules that it imports; None for library code."""
    while isinstance(function, functools.partial):
        function = function.func
    definition, sources = _get_definition(function), list[bytes]()
    file = Path(getattr(sys.modules.get(definition.__module__), "__file__", None) or "")
    paths = find_source_files([file]) if file.is_file() and not is_library(str(file)) else set()
    if definition.__module__ == "__main__":
        # A script is edited to pass `resume=True`, so only the definition counts, not the rest of the file.
        paths.discard(file.resolve())
        with suppress(OSError, TypeError):
            if definition.__name__ != "<lambda>":  # its source is the line of the call
                sources.append(inspect.getsource(definition).encode())
    sources += (path.read_bytes() for path in paths)
    return compute_sha256(" ".join(sorted(map(compute_sha256, sources))).encode()) if sources else None
