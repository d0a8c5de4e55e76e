"""`taskzoo push`."""

import click

from taskzoo.cli import common


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("repo_id")
@click.option("--public/--private", default=False, show_default=True, help="Who can see the repository.")
@click.option("--message", "-m", default="Upload with taskzoo", help="The commit's message.")
@click.option("--endpoint", metavar="URL", help="Another Hub than HF_ENDPOINT or huggingface.co.")
@common.json_flag
def push(folder: str, repo_id: str, public: bool, message: str, endpoint: str | None, as_json: bool) -> None:
    """Upload a checkpoint or a bundle to the Hugging Face Hub."""
    from taskzoo import pushing

    address = pushing.push(folder, repo_id, public=public, message=message, endpoint=endpoint)
    if as_json:
        common.show_json({"url": address, "private": not public})
    else:
        click.echo(address)
