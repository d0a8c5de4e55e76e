"""The `taskzoo` command. Its subcommands are entry points, and import their work only when they run."""

import atexit
import gc
import logging
import os
import signal
import sys
from typing import Any

import click

from taskzoo.cli.completion import add_completers
from taskzoo.cli.default_model import with_default_model
from taskzoo.errors import TaskzooError
from taskzoo.installed import entry_points

_GROUP = "taskzoo.commands"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(entry_points(_GROUP).names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for entry in entry_points(_GROUP).select(name=cmd_name):
            try:
                command: click.Command = entry.load()
            except Exception as error:
                click.echo(f"The command '{cmd_name}' ({entry.value}) failed to load: {error}", err=True)
            else:
                return command
        return None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and ctx.resilient_parsing:  # the shell asks what could come next
            add_completers(command)
        elif command:
            _show_progress()
            rest = with_default_model(command, rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TaskzooError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Nothing was left half-written.", err=True)
            ctx.exit(130)


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


def _show_progress() -> None:
    log = logging.getLogger("taskzoo")
    log.handlers, log.propagate = [_Progress()], False
    log.setLevel(logging.INFO)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="taskzoo")
def cli() -> None:
    """Train NLP models, export them, prove the export right, and run it without PyTorch."""


def main() -> None:
    # Nearly all that a command allocates while it starts is kept, so the collector's passes over it are wasted.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # A stop from a supervisor cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    cli(prog_name="taskzoo")
