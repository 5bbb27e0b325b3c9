"""The options that name a policy and a run directory, for each command that asks a policy."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fairgrid.cli import common

if TYPE_CHECKING:
    from fairgrid.evaluation.policies.resolution import PolicyLike

Command = Callable[..., Any]

_POLICY_OPTIONS = (
    click.option("--policy", "-p", help="oracle, random, epsilon:E, MODULE:CALLABLE or FILE.py:CALLABLE."),
    click.option("--model", "-m", help="A model at an OpenAI-compatible endpoint."),
    click.option("--hf", metavar="MODEL", help="A transformers model or LoRA adapter, run in this process."),
    click.option("--choose", is_flag=True, help="Take the probability of each name, in place of free text."),
    click.option("--max-tokens", "-t", type=click.IntRange(1), help="The most tokens in a reply."),
    click.option("--temperature", "-T", type=click.FloatRange(0), help="The sampling temperature."),
    click.option("--batch-size", type=click.IntRange(1), help="Prompts that --hf answers at once."),
    click.option("--base-url", "-b", help="The endpoint.  [default: $OPENAI_BASE_URL]"),
    click.option("--api-key-var", "-k", help="The variable that holds the key.  [default: OPENAI_API_KEY]"),
    click.option(
        "--sampling-args",
        "-S",
        callback=common.parse_json_object,
        metavar="JSON",
        help="More request fields; with --hf, image processor options and chat template variables.",
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(0, 1e6, min_open=True),
        default=600,
        show_default=True,
        help="Seconds for a whole request.",
    ),
    click.option(
        "--retries", type=click.IntRange(0), default=5, show_default=True, help="Of a failed request."
    ),
)
# For each dependent option, the policy options with which it has an effect.
_APPLICABLE_POLICY_OPTIONS = {
    "max_tokens": ("model", "hf"),
    "temperature": ("model", "hf"),
    "sampling_args": ("model", "hf"),
    "batch_size": ("hf",),
    **dict.fromkeys(("base_url", "api_key_var", "timeout", "retries"), ("model",)),
}


def _parse_labels(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    for pair in pairs:
        name, _, text = (part.strip() for part in pair.partition("="))
        if not (name and text) or name in labels:
            raise click.BadParameter(f"give each label once, as in method=ppo; not {pair!r}")
        labels[name] = text if name == "method" else _parse_label_value(text)
    return labels


def _parse_label_value(text: str) -> str | float:
    for kind in (int, float):
        try:
            if abs(number := kind(text)) < 2**63 and math.isfinite(number):
                return number
        except ValueError:
            continue
    return text


_SESSION_OPTIONS = (
    click.option("--out", "-o", type=common.PATH, help="The run directory.  [default: a new one in runs/]"),
    click.option("--resume", is_flag=True, help="Continue the run in --out, with the same weights."),
    click.option(
        "--concurrency", "-c", type=int, help="Requests in flight.  [default: 32; 1 for a callable]"
    ),
)
_RUN_OPTIONS = (
    *_SESSION_OPTIONS,
    click.option("--seed", default=0, show_default=True, help="Fixes every random draw of fairgrid's."),
    click.option(
        "--label",
        "labels",
        multiple=True,
        callback=_parse_labels,
        metavar="NAME=VALUE",
        help="Stored with the run; reports pool by method, seed and step.",
    ),
)


def _add_options(command: Command, options: tuple[Callable[[Command], Command], ...]) -> Command:
    return functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def add_session_options(command: Command) -> Command:
    """Add the arguments `out`, `resume` and `concurrency`."""
    return _add_options(command, _SESSION_OPTIONS)


def add_run_options(command: Command) -> Command:
    """Add the arguments `out`, `resume`, `seed`, `concurrency` and `labels`."""
    return _add_options(command, _RUN_OPTIONS)


def add_policy_options(command: Command) -> Command:
    """Add many options, and pass on one argument: the `policy` that they name."""

    @functools.wraps(command)
    def call_with_policy(choose: bool, **options: Any) -> Any:
        given = {kind: name for kind in ("policy", "model", "hf") if (name := options.pop(kind))}
        if len(given) != 1:
            raise click.UsageError("give one of --policy, --model and --hf")
        ((kind, name),) = given.items()
        source, arguments = click.get_current_context().get_parameter_source, {}
        for option, applicable in _APPLICABLE_POLICY_OPTIONS.items():
            value = options.pop(option)
            if kind in applicable:
                arguments[option] = value
            elif source(option) != click.core.ParameterSource.DEFAULT:
                needed = " or ".join(f"--{each}" for each in applicable)
                raise click.UsageError(f"--{option.replace('_', '-')} has no effect without {needed}")
        policy = (
            name
            if kind == "policy"
            else (_make_local_model if kind == "hf" else _make_endpoint)(name, choose, **arguments)
        )
        return command(policy=policy, **options)

    return _add_options(call_with_policy, _POLICY_OPTIONS)


def _make_local_model(
    model: str, choose: bool, sampling_args: dict[str, Any], **options: Any
) -> "PolicyLike":
    from fairgrid.evaluation.policies.local_model import LocalModel

    seed = click.get_current_context().params["seed"]
    return LocalModel(model, choose=choose or None, seed=seed, processor_options=sampling_args, **options)


def _make_endpoint(model: str, choose: bool, **options: Any) -> "PolicyLike":
    from fairgrid.evaluation.policies.endpoint import Endpoint

    sampling, variable = options.pop("sampling_args"), options.pop("api_key_var")
    for name in ("max_tokens", "temperature"):
        if (value := options.pop(name)) is not None:
            if name in sampling:
                raise click.UsageError(f"{name} is given twice: by its own option and in --sampling-args")
            sampling[name] = value
    return Endpoint(model, sampling=sampling, api_key=get_api_key(variable), choose=choose, **options)


def get_api_key(variable: str | None) -> str | None:
    """Return the value of the environment variable that --api-key-var names, or None without that option."""
    if variable and not os.environ.get(variable):  # it is not named, in case it is the key itself
        raise click.UsageError("the environment variable that --api-key-var names is not set")
    return os.environ[variable] if variable else None


def announce_run(directory: Path, result_count: int) -> None:
    """Print where a run logs to. It is a command's `on_start` callback."""
    click.echo(
        f"Logging to {directory}" + (f", whose {result_count:,} results are kept" if result_count else ""),
        err=True,
    )
