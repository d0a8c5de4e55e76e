"""`taskzoo run`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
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


@click.command(cls=TaskCommand, task_flags=_flags)
@click.argument("model")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@click.option("--input", "sources", multiple=True, metavar="FILE", help="A file or folder of any size, or - for stdin.")
@click.option("--output", "-o", type=click.Path(path_type=Path), help="A .jsonl, .parquet or .npy file.")
@common.columns_flag
@common.model_flags
@common.json_flag
@click.pass_context
def run(
    ctx: click.Context,
    /,
    texts: tuple[str, ...],
    sources: tuple[str, ...],
    output: Path | None,
    columns: dict[str, str],
    device: str,
    threads: int | None,
    max_length: int | None,
    as_json: bool,
    **rest: Any,
) -> None:
    """Run a model on some text, or on a file.

    `taskzoo run MODEL --help` also lists the options of the model's task.
    """
    from taskzoo.data import Data
    from taskzoo.usage import counting
    from taskzoo.writers import write_file, write_jsonl

    fields, options = given(rest.items(), "field"), given(rest.items(), "option")
    if sum(map(bool, (texts, fields, sources))) != 1:
        raise click.UsageError("Give the input in one way: as TEXT, with --input FILE, or with the task's own flags.")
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


def _batches(model: Model, data: Data) -> Iterator[Sequence[Any]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from taskzoo.model import CHUNK_ITEMS

    # A first pass finds a bad row before any work is spent, and gives the total. A pipe can be read only once.
    again = all(Path(source).is_file() or Path(source).is_dir() for source in data.sources)
    total = sum(1 for _ in _inputs(model, data)) if again else None
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=2) as progress:
        bar = progress.add_task("Running", total=total)
        batch, chars = [], 0
        for item in _inputs(model, data):
            batch.append(item)
            chars += len(str(item))
            if len(batch) == CHUNK_ITEMS or chars > _CHUNK_CHARS:
                yield batch
                progress.advance(bar, len(batch))
                batch, chars = [], 0
        if batch:
            yield batch
            progress.advance(bar, len(batch))


def _inputs(model: Model, data: Data) -> Iterator[Any]:
    from taskzoo.task import input_of

    for record in data.records(*model.plugin.task.inputs):
        item = input_of(record)
        try:
            model.pipeline.check(item)
        except InputError as error:
            raise DataError(f"{record.place}: {error}") from None
        yield item
