"""Flags that mean the same in every command, and printing."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import click

from taskzoo.errors import OutputError

if TYPE_CHECKING:
    from rich.console import RenderableType

F = TypeVar("F", bound=Callable[..., Any])


def _parse_columns(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [pair.partition("=") for value in values for pair in value.split(",")]
    if not all(name and header for name, _, header in pairs):
        raise click.BadParameter("write NAME=HEADER or NAME=NUMBER, such as text=review or score=3.")
    return {name.strip(): header.strip() for name, _, header in pairs}


def _trust(ctx: click.Context, param: click.Parameter, value: bool) -> None:
    if value:
        from taskzoo.source import trust_remote_code

        # Not `ctx`, which may be that of a trial parse and is then never closed.
        click.get_current_context().find_root().with_resource(trust_remote_code())


task_flag = click.option("--task", help="Settles the model's task. With no model, picks the task's default one.")
trust_flag = click.option(
    "--trust-remote-code",
    is_flag=True,
    expose_value=False,
    callback=_trust,
    help="Let the Python files that come with a checkpoint run.",
)
device_flag = click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="By default cpu, or cuda for a bundle that is made for a GPU."
)
threads_flag = click.option("--threads", type=click.IntRange(1), help="By default, the cores that may be used.")
max_length_flag = click.option("--max-length", type=click.IntRange(1), help="The most tokens the model reads at once.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def columns_option(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, multiple=True, callback=_parse_columns, metavar="NAME=HEADER", help=help)


columns_flag = columns_option("--columns", "Which column holds what.")


def data_flag(help: str, *, required: bool) -> Callable[[F], F]:
    return click.option("--data", multiple=True, required=required, metavar="FILE", help=f"{help} May repeat.")


def model_flags(command: F) -> F:
    return task_flag(device_flag(threads_flag(max_length_flag(trust_flag(command)))))


@contextmanager
def printing() -> Iterator[None]:
    """Standard output may be a file on a full disk. click ends quietly where it is a pipe that was closed."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # or Python tries again as it exits
        raise OutputError(
            f"Cannot write to standard output: {error.strerror}. What it got is cut short. Free some space."
        ) from error


def show(renderable: "RenderableType") -> None:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    with printing():
        console.print(renderable)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None, whole: int = 0) -> None:
    """The first `whole` columns are never wrapped, so that names in them can be copied."""
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold", no_wrap=at < whole) for at, name in enumerate(header)), title=title)
    for row in rows:
        table.add_row(*row)
    show(table)


def show_json(value: Any) -> None:
    from taskzoo.writers import json_bytes

    with printing():
        click.echo(json_bytes(value), nl=False)


def report_truncation(truncated: int, max_length: int) -> None:
    from taskzoo.usage import truncation_notice

    if truncated:
        click.echo(truncation_notice(truncated, max_length), err=True)
