"""OpenEnv's server for a suite: its limits, its errors and its socket."""

import functools
import socket
from contextlib import closing

from fairgrid.adapters.config import AdapterConfig
from fairgrid.adapters.openenv import ENV_NAME, EpisodeState, PromptObservation, ReplyAction, SuiteEnvironment
from fairgrid.errors import FairgridError, UnsupportedError

# The import of `adapters.openenv` comes first, because it reports a missing extra.
# isort: split
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from openenv.core.env_server import HTTPEnvServer

MAX_MESSAGE_BYTES = 2**20
_PING_INTERVAL_SECONDS = 20


def create_app(config: AdapterConfig, max_sessions: int) -> FastAPI:
    """Create the ASGI app, and play one step so that no client waits for compilation.

    Args:
        config: The suite and the prompting.
        max_sessions: The maximum number of WebSocket connections.

    Returns:
        An app with OpenEnv's routes.

    Raises:
        UnsupportedError: `config` has an `advantage`, whose rewards would reveal the oracle to clients.
    """
    if config.advantage is not None:
        raise UnsupportedError(f"advantage must be None in a server, got {config.advantage!r:.80}")
    make_environment = functools.partial(SuiteEnvironment, config)
    with closing(make_environment()) as environment:
        environment.reset(split=environment.list_splits()[0], index=0)
        environment.step(ReplyAction(reply=None))
    # Unlike OpenEnv's `create_app`, this never mounts Gradio, which sends analytics, or pages that use a CDN.
    app = FastAPI(title=ENV_NAME, docs_url=None, redoc_url=None, max_body_size=MAX_MESSAGE_BYTES)
    app.add_exception_handler(FairgridError, _make_error_response)
    HTTPEnvServer(
        make_environment,
        ReplyAction,
        PromptObservation,
        max_sessions,
        env_name=ENV_NAME,
        state_cls=EpisodeState,
    ).register_routes(app)
    return app


def _make_error_response(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_code=400)


def create_server(app: FastAPI, ping_timeout: float) -> uvicorn.Server:
    """Return a server that closes a connection whose client answers no ping for `ping_timeout` seconds."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_ping_interval=min(_PING_INTERVAL_SECONDS, ping_timeout),
        ws_ping_timeout=ping_timeout,
        ws_per_message_deflate=False,  # a PNG is already compressed, and deflating it again dominates a step
    )
    return uvicorn.Server(config)


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket for `uvicorn.Server.run`. Port 0 selects a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on its own sockets
    return listener
