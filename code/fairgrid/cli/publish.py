"""The `publish` command."""

from pathlib import Path

import click

from fairgrid.cli import common


@click.command("publish")
@click.argument("directory", metavar="DIR", type=common.PATH)
@click.argument("repo_id")
@click.option("--public", is_flag=True, help="Make a new repository public.  [default: private]")
@click.option("--overwrite", is_flag=True, help="Replace files that someone else added or modified.")
@common.json_option
def command(directory: Path, repo_id: str, public: bool, overwrite: bool, as_json: bool) -> None:
    """Upload an export and print the SHA of its last commit.

    The token is the one from `hf auth login` or HF_TOKEN.
    """
    from fairgrid.hub.publish import publish_export

    revision = publish_export(directory, repo_id, public=public, overwrite=overwrite)
    if as_json:
        common.print_json({"repo_id": repo_id, "revision": revision})
    else:
        click.echo(revision)
