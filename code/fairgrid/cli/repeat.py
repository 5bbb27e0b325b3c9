"""`fairgrid repeat`."""

import functools
from pathlib import Path
from typing import Any

import click

from fairgrid.cli import common
from fairgrid.cli.eval import add_cost_options, run_and_print
from fairgrid.cli.policy_options import add_session_options, get_api_key


@click.command("repeat")
@click.argument("run", type=common.PATH)
@click.option("--policy", "-p", metavar="FILE.py:CALLABLE", help="The function, if the run evaluated one.")
@click.option("--hf", metavar="MODEL", help="The local model, if it has moved.")
@click.option("--base-url", "-b", help="The endpoint.  [default: $OPENAI_BASE_URL]")
@click.option("--api-key-var", "-k", help="The variable that holds the key.  [default: OPENAI_API_KEY]")
@click.option(
    "--sampling-args",
    "-S",
    "sampling",
    callback=common.parse_json_object,
    metavar="JSON",
    help="Confirm the logged request fields that contain text.",
)
@click.option("--suite", help="The suite, if it has moved.")
@common.env_option
@add_session_options
@add_cost_options
@common.json_option
def command(run: Path, api_key_var: str | None, as_json: bool, **options: Any) -> None:
    """Run an evaluation again from its run.json.

    RUN is that file or its directory. Code and server addresses are never taken from it: give --policy,
    --env or --base-url if the run needs one.
    """
    from fairgrid.evaluation.runs.repeat import repeat_run

    run_and_print(functools.partial(repeat_run, run, api_key=get_api_key(api_key_var), **options), as_json)
