"""The `fairgrid` command. Each module here holds one command: its arguments and its printing."""

import atexit
import gc
import importlib
import io
import sys
from typing import Any

import click

import fairgrid
from fairgrid.errors import FairgridError

_COMMANDS = (
    "verify", "build", "select", "audit", "show", "play",
    "train", "eval", "repeat", "probe", "report", "results",
    "credit", "study", "demos", "serve", "verl", "export", "publish",
)  # fmt: skip
_GC_THRESHOLD = 50_000  # allocations; at Python's default, collections are a fifth of the import time


def _skip_final_collection() -> None:
    """Save the 0.1 s that collecting Numba's objects takes at exit. Triton would report its own as leaked."""
    if "triton" not in sys.modules:
        gc.freeze()


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f"fairgrid.cli.{name}").command if name in _COMMANDS else None

    def main(self, *arguments: Any, **options: Any) -> Any:
        for stream in sys.stdout, sys.stderr:  # a Windows code page has no π, nor most of users' names
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(_skip_final_collection)
        try:
            return super().invoke(ctx)
        except FairgridError as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(error.exit_code)
        except MemoryError:
            click.echo("error: out of memory", err=True)
            sys.exit(2)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:  # a full disk, a directory that cannot be written
            location = f"{error.filename}: " if error.filename else ""
            click.echo(f"error: {location}{error.strerror or error}", err=True)
            sys.exit(2)


@click.group(
    "fairgrid",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(fairgrid.__version__)
def main() -> None:
    """Frozen, leak-free tasks for vision-language agents, with exact ground truth.

    SUITE is a shipped name (doorkey-8x8 by default), a directory, or a Hub id with a revision.
    Exit status: 0 success, 1 a failed check, 2 bad usage or input.
    """
