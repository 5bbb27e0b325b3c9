"""`fairgrid serve`."""

import contextlib
import gc
import sys
from typing import Any

import click

from fairgrid.cli import common
from fairgrid.cli.prompting_options import make_prompting_decorator
from fairgrid.suite.shipped import DEFAULT_SUITE

_RESERVED_FILE_COUNT = 256  # file descriptors for everything but WebSocket connections


def _raise_open_file_limit(file_count: int) -> None:
    """Raise the soft limit towards `file_count`. Its default is 256 on macOS and often 1,024 on Linux."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < file_count:
            limit = file_count if hard == resource.RLIM_INFINITY else min(file_count, hard)
            with contextlib.suppress(ValueError):  # macOS has a maximum below its hard limit
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def _validate_host(context: click.Context, option: click.Parameter, host: str) -> str:
    if not host.strip():  # an unset shell variable would otherwise select every interface
        raise click.BadParameter(f"must be an address or a host name, got {host!r}")
    return host


@click.command("serve")
@click.argument("suites", nargs=-1, metavar="[SUITE[=WEIGHT]]...")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 selects a free port."
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    callback=_validate_host,
    help="The address to listen on. The server has no authentication.",
)
@click.option(
    "--max-sessions",
    type=click.IntRange(1),
    default=1024,
    show_default=True,
    help="The maximum number of connections. Each plays one episode at a time.",
)
@click.option(
    "--ping-timeout",
    type=click.IntRange(1),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="Close a connection whose client answers no ping for this long.",
)
@click.option(
    "--env-args",
    "-a",
    "arguments",
    callback=common.parse_json_object,
    metavar="JSON",
    help="Derive tasks with these.",
)
@make_prompting_decorator()
@common.env_option
@common.revision_option
def command(
    suites: tuple[str, ...], host: str, port: int, max_sessions: int, ping_timeout: int, **options: Any
) -> None:
    """Serve a suite to OpenEnv clients, until interrupted. It needs the openenv extra.

    Several suites are a mixture. The server prints its URL when it is ready.
    """
    # OpenEnv imports Gradio if it can, for a web interface that this process never mounts.
    sys.modules.setdefault("gradio", None)  # type: ignore[arg-type]
    from fairgrid.adapters.config import parse_adapter_config
    from fairgrid.adapters.openenv_server import create_app, create_server, open_listener

    gc.freeze()  # full collections would traverse every imported module while clients wait
    config = parse_adapter_config({"suite": list(suites) or DEFAULT_SUITE, "split": "train", **options})
    server = create_server(create_app(config, max_sessions), ping_timeout)
    _raise_open_file_limit(max_sessions + _RESERVED_FILE_COUNT)
    with open_listener(host, port) as listener, contextlib.suppress(KeyboardInterrupt):
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        click.echo(f"Serving {config.suite.name} with {config.prompting.version} at {url}")
        server.run([listener])
