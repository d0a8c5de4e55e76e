"""`taskzoo run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from taskzoo.cli import common
from taskzoo.cli.task_flags import TaskCommand, flag, given, option_flags
from taskzoo.errors import InputError

if TYPE_CHECKING:
    from taskzoo.model import Model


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
    device: str | None,
    threads: int | None,
    max_length: int | None,
    as_json: bool,
    **rest: Any,
) -> None:
    """Run a model on some text, a file or a folder of shards.

    `taskzoo run MODEL --help` also lists the options of the model's task.
    """
    from taskzoo.data import Data
    from taskzoo.progress import Progress
    from taskzoo.streaming import check_apart, predict_chunks
    from taskzoo.usage import counting
    from taskzoo.writers import file_writer, write_jsonl

    fields, options, job = (given(rest.items(), group) for group in ("field", "option", "job"))
    if sum(map(bool, (texts, fields, sources))) != 1:
        raise click.UsageError("Give the input in one way: as TEXT, with --input FILE, or with the task's own flags.")
    found, data = ctx.meta["found"], Data.of(sources, columns)
    output = Path(destination).expanduser() if destination and destination != "-" else None
    if output and sources and (output.is_dir() or not output.suffix or str(destination).endswith(("/", os.sep))):
        settings = {"options": options, "device": device, "threads": threads, "max_length": max_length, **job}
        with redirect_stdout(sys.stderr), Progress("Row") as progress:  # Ray prints its notices
            report = found.host.load("runner", "bulk")(found, data, output, progress=progress.update, **settings)
        if as_json:
            common.show_json(report)
        click.echo(f"{output} holds the results of {report.rows:,} rows.", err=True)
        return
    if job:
        raise click.UsageError(f"--{min(job).replace('_', '-')} needs --input, and a folder as --output.")
    write = output and file_writer(output)
    if sources:
        data.split()  # a missing file is found before the model is loaded
    if output:
        check_apart(data, output)
    model: Model = found.load(device, threads, max_length)
    typed = [fields] if fields else list(texts)
    with counting() as usage, Progress("Row") as progress:
        if write and sources:
            write(predict_chunks(model, data, options, progress.update))
        elif write:
            write([(typed, model.predict(typed, **options))])
        elif sources:
            shown = None if sys.stdout.isatty() else progress.update  # results that scroll past show it by themselves
            with common.printing():
                write_jsonl(predict_chunks(model, data, options, shown), sys.stdout.buffer)
        else:
            _show(model, typed, options, as_json)
    if output:
        click.echo(f"Wrote {output}", err=True)
    common.report_truncation(usage.truncated, model.max_length)


def _show(model: Model, inputs: Sequence[Any], options: dict[str, Any], as_json: bool) -> None:
    if as_json:
        common.show_json(model.predict(inputs, **options))
    elif (pieces := _pieces(model, inputs, options)) is not None:
        with common.printing():
            for piece in pieces:
                click.echo(piece, nl=False)
            click.echo()
    else:
        common.show(model.pipeline.render(inputs, model.predict(inputs, **options)))


def _pieces(model: Model, inputs: Sequence[Any], options: dict[str, Any]) -> Iterable[str] | None:
    from taskzoo.options import parse

    if len(inputs) > 1:
        return None
    try:
        item = model.pipeline.check(inputs[0])
    except InputError as error:
        raise InputError(f"Input 0: {error}") from None
    return model.pipeline.pieces(item, parse(model.plugin.task.options, options))
