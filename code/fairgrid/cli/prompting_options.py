"""The options that make a `Prompting`, for every command that prompts a model."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

Command = Callable[..., Any]
_MAX_SYSTEM_BYTES = 2**20


def _read_system_prompt(context: click.Context, option: click.Parameter, path: Path | None) -> str | None:
    if path is None:
        return None
    with path.open("rb") as file:
        content = file.read(_MAX_SYSTEM_BYTES + 1)
    if len(content) > _MAX_SYSTEM_BYTES:
        raise click.BadParameter(f"{path}: is larger than the limit of {_MAX_SYSTEM_BYTES:,} bytes")
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n").strip()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise click.BadParameter(f"{path}:{line}: is not UTF-8 text; save it as UTF-8") from error
    if not text:
        raise click.BadParameter(f"{path}: is empty")
    return text


# Each defaults to None, so that only the given options change the base prompting.
_OPTIONS = {
    "prompt": click.option(
        "--prompt",
        metavar="NAME",
        help="Start from a named prompt: fairgrid (default), balrog or balrog-vlm.",
    ),
    "view": click.option(
        "--view",
        type=click.Choice(["board", "egocentric"], case_sensitive=False),
        help="Show the whole board (default), or only what the agent sees.",
    ),
    "text_only": click.option(
        "--text-only", is_flag=True, default=None, help="Describe the view in words and send no image."
    ),
    "history": click.option(
        "--history", type=click.IntRange(0), metavar="N", help="Resend N earlier turns, with their replies."
    ),
    "system": click.option(
        "--system",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        callback=_read_system_prompt,
        help="Send this file's text as the system prompt.",
    ),
    "system_role": click.option(
        "--system-role/--no-system-role",
        default=None,
        help="Without the role, the system prompt starts the first user message, as Gemma needs.",
    ),
    "shots": click.option(
        "--shots", type=click.IntRange(0), metavar="K", help="Show K examples from the training split first."
    ),
    "actions_per_reply": click.option(
        "--actions-per-reply", type=click.IntRange(1), metavar="K", help="Let a reply name up to K actions."
    ),
    "tag": click.option("--tag", help="The tag around an action.  [default: action]"),
}


_TRAINING_OPTIONS = {
    "choose": click.option(
        "--choose/--no-choose", default=None, help="Sample among the action names, in place of free text."
    ),
    "stateless": click.option(
        "--stateless/--no-stateless",
        default=None,
        help="Leave out the clock and the last actions. Exact metrics need this and --choose.",
    ),
}


def _get_policy_prompting(options: dict[str, Any]) -> Any:
    return getattr(options.get("policy"), "prompting", None)


def make_prompting_decorator(
    *fields: str,
    extra_fields: Sequence[str] = (),
    get_base: Callable[[dict[str, Any]], Any] = lambda options: None,
) -> Callable[[Command], Command]:
    """Return a decorator that adds prompting options, and passes the command one `prompting` instead.

    Args:
        *fields: The fields to add options for; by default all those of evaluation.
        extra_fields: Fields that only training takes.
        get_base: Maps the command's other options to the `Prompting` that the given options change, or to
            None for the default one. `--prompt` replaces it.
    """
    names = (*(fields or _OPTIONS), *extra_fields)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call_with_prompting(*arguments: Any, **options: Any) -> Any:
            from fairgrid.play.dialogue.prompting import Prompting

            given = {name: value for name in names if (value := options.pop(name)) is not None}
            base = get_base(options) or Prompting()
            if "prompt" in given:
                base = Prompting.named(given.pop("prompt"))
            if given.get("history"):  # a model's recorded prompting may exclude these two
                base = base.replace(stateless=False)
            if given.get("actions_per_reply", 1) > 1:
                base = base.replace(choose=False)
            return command(*arguments, prompting=base.replace(**given), **options)

        decorated: Command = call_with_prompting
        for name in reversed(names):
            decorated = (_OPTIONS | _TRAINING_OPTIONS)[name](decorated)
        return decorated

    return decorate


add_prompting_options = make_prompting_decorator(get_base=_get_policy_prompting)
