"""`taskzoo run`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from taskzoo.cli import common
from taskzoo.cli.task_flags import TaskCommand, flag, given, option_flags
from taskzoo.errors import DataError, InputError, OutputError

if TYPE_CHECKING:
    from taskzoo.data import Data
    from taskzoo.model import Model

_CHUNK_CHARS = 400_000
"""With long texts, chunks end here, which keeps the progress bar moving."""
_LOG_EVERY_S = 60


def _flags(ctx: click.Context, values: dict[str, Any]) -> list[click.Option]:
    from taskzoo.model import find

    found = ctx.meta["found"] = find(values["model"], values["task"] if isinstance(values["task"], str) else None)
    task = found.plugin.task
    columns = {column.name: column for shape in task.inputs if len(shape.columns) > 1 for column in shape.columns}
    fields = [
        flag(name, "field", multiple=column.kind == "any", help=f"The {name.replace('_', ' ')} of a single input.")
        for name, column in columns.items()
    ]
    return [*fields, *option_flags(task.options)]


def _job_flags(command: common.F) -> common.F:
    flags: dict[str, dict[str, Any]] = {
        "ray": {
            "is_flag": False,
            "flag_value": "local",
            "metavar": "[ADDRESS]",
            "help": "run on Ray, at this address or in a cluster of its own on this machine.",
        },
        "ray_workers": {"type": click.IntRange(1), "help": "how many. By default, as many as Ray has room for."},
        "output_format": {
            "type": click.Choice(["parquet", "jsonl", "csv", "tsv"]),
            "help": "by default, each input file's own.",
        },
        "result_column": {"metavar": "NAME", "help": "name the new columns NAME and NAME_error.  [default: result]"},
        "allow_bad_rows": {"is_flag": True, "default": None, "help": "exit with 0 even if some rows have no result."},
        "part_rows": {"type": click.IntRange(1), "help": "save the work after this many rows."},
    }
    for name, settings in reversed(flags.items()):
        settings["help"] = f"For a folder: {settings['help']}"
        command = click.option(f"--{name.replace('_', '-')}", f"task_job_{name}", **settings)(command)
    return command


@click.command(cls=TaskCommand, task_flags=_flags)
@click.argument("model")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@click.option("--input", "sources", multiple=True, metavar="FILE", help="A file or folder of any size, or - for stdin.")
@click.option(
    "--output",
    "-o",
    "destination",
    type=click.Path(),
    help="A .jsonl, .parquet, .csv, .tsv or .npy file. Or a folder, for a job that keeps every column and resumes.",
)
@common.columns_flag
@common.model_flags
@common.json_flag
@_job_flags
@click.pass_context
def run(
    ctx: click.Context,
    /,
    texts: tuple[str, ...],
    sources: tuple[str, ...],
    destination: str | None,
    columns: dict[str, str],
    device: str,
    threads: int | None,
    max_length: int | None,
    as_json: bool,
    **rest: Any,
) -> None:
    """Run a model on some text, a file or a folder of shards.

    `taskzoo run MODEL --help` also lists the options of the model's task.
    """
    from taskzoo.data import Data
    from taskzoo.usage import counting
    from taskzoo.writers import write_file, write_jsonl

    fields, options = given(rest.items(), "field"), given(rest.items(), "option")
    if sum(map(bool, (texts, fields, sources))) != 1:
        raise click.UsageError("Give the input in one way: as TEXT, with --input FILE, or with the task's own flags.")
    output, job = Path(destination) if destination else None, given(rest.items(), "job")
    if output and sources and (output.is_dir() or not output.suffix or str(destination).endswith(("/", os.sep))):
        found = ctx.meta["found"]
        settings = {"options": options, "device": device, "threads": threads, "max_length": max_length, **job}
        with redirect_stdout(sys.stderr), _progress() as show:  # Ray prints its notices
            report = found.host.load("runner", "bulk")(
                found, Data.of(sources, columns), output, progress=show, **settings
            )
        if as_json:
            common.show_json(report)
        click.echo(f"{output} holds the results of {report.rows:,} rows.", err=True)
        return
    if job:
        raise click.UsageError(f"--{min(job).replace('_', '-')} needs --input, and a folder as --output.")
    if output and output.exists() and any(Path(each).exists() and output.samefile(each) for each in sources):
        raise OutputError(f"{output} is the input too, and would be lost. Choose another --output.")
    model: Model = ctx.meta["found"].load(device, threads, max_length)
    with counting() as usage:
        typed = [fields] if fields else list(texts)
        batches = _batches(model, Data.of(sources, columns)) if sources else iter([typed])
        chunks = ((inputs, model.predict(inputs, **options)) for inputs in batches)
        if output:
            write_file(chunks, output)
            click.echo(f"Wrote {output}", err=True)
        elif sources:
            write_jsonl(chunks, sys.stdout.buffer)
        elif as_json:
            common.show_json(next(chunks)[1])
        elif (pieces := _pieces(model, typed, options)) is not None:
            for piece in pieces:
                click.echo(piece, nl=False)
            click.echo()
        else:
            common.show(model.pipeline.render(*next(chunks)))
    common.report_truncation(usage.truncated, model.max_length)


def _pieces(model: Model, inputs: Sequence[Any], options: dict[str, Any]) -> Iterable[str] | None:
    from taskzoo.options import parse

    if len(inputs) > 1:
        return None
    try:
        item = model.pipeline.check(inputs[0])
    except InputError as error:
        raise InputError(f"Input 0: {error}") from None
    return model.pipeline.pieces(item, parse(model.plugin.task.options, options))


@contextmanager
def _progress() -> Iterator[Callable[[int, int | None], None]]:
    """A function that shows the rows done and the rows in all: as a bar, or in a log as a line a minute."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
    # One part of a slow model can take minutes, and the estimate needs several.
    progress = Progress(
        *columns, console=console, redirect_stdout=False, refresh_per_second=2, speed_estimate_period=600
    )
    logged = time.monotonic()

    def show(done: int, total: int | None) -> None:
        nonlocal logged
        if not progress.task_ids:
            progress.add_task("Running", total=total, completed=done)
            progress.start()
        progress.update(progress.task_ids[0], completed=done)
        if not console.is_terminal and time.monotonic() - logged > _LOG_EVERY_S:
            logged = time.monotonic()
            click.echo(f"Done {done:,}{f' of {total:,}' if total else ''} rows.", err=True)

    try:
        yield show
    finally:
        if progress.task_ids:
            progress.stop()


def _batches(model: Model, data: Data) -> Iterator[Sequence[Any]]:
    from taskzoo.model import CHUNK_ITEMS

    # A first pass finds a bad row before any work is spent, and gives the total. A pipe can be read only once.
    again = all(Path(source).is_file() or Path(source).is_dir() for source in data.sources)
    total = sum(1 for _ in _inputs(model, data)) if again else None
    with _progress() as show:
        show(0, total)
        batch, chars = [], 0
        for done, item in enumerate(_inputs(model, data), 1):
            batch.append(item)
            chars += len(str(item))
            if len(batch) == CHUNK_ITEMS or chars > _CHUNK_CHARS:
                yield batch
                show(done, total)
                batch, chars = [], 0
        if batch:
            yield batch
            show(done, total)


def _inputs(model: Model, data: Data) -> Iterator[Any]:
    from taskzoo.task import input_of

    for record in data.records(*model.plugin.task.inputs):
        item = input_of(record)
        try:
            model.pipeline.check(item)
        except InputError as error:
            raise DataError(f"{record.place}: {error}") from None
        yield item
