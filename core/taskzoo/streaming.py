"""Runs a model over data of any size, a chunk at a time."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from taskzoo import model as models
from taskzoo.data import Data
from taskzoo.data.chunks import chunked
from taskzoo.errors import DataError, InputError, OutputError, placed
from taskzoo.task import input_of

_CHUNK_CHARS = 400_000
"""With long texts, chunks end here, which keeps the progress moving."""


def predict_chunks(
    model: models.Model, data: Data, options: Mapping[str, Any], progress: Callable[[int, int | None], None] | None
) -> Iterator[tuple[Sequence[Any], Any]]:
    """Inputs and their results. `progress` gets the rows done and, if they can be counted, the rows in all."""
    # A first pass finds a bad row before any work is spent, and gives the total. A pipe can be read only once.
    again = all(part.path and part.path.is_file() for part in data.split())
    done, total = 0, sum(1 for _ in _inputs(model, data)) if again else None
    for chunk in chunked(_inputs(model, data), models.CHUNK_ITEMS, _CHUNK_CHARS, lambda row: len(str(row[1]))):
        if progress:
            progress(done, total)
        places, inputs = zip(*chunk, strict=True)
        try:
            results = model.predict(inputs, **options)
        except InputError as error:
            if message := placed(error, places):
                raise DataError(f"{message} To go on past such rows, name a folder as --output.") from None
            raise
        yield inputs, results
        done += len(chunk)


def check_apart(data: Data, output: Path) -> None:
    """Refuse an output that would replace its input, or be read as input by the next run."""
    written = Path(os.path.realpath(output))
    for source in data.sources:
        if (path := Data((source,)).path) is None:
            continue
        read = Path(os.path.realpath(path))
        if read.is_file() and written.is_file() and written.samefile(read):
            raise OutputError(f"{output} is the input too, and would be lost. Choose another --output.")
        if written.is_relative_to(read) or read.is_relative_to(written):
            raise OutputError(f"The input {source} and the output {output} overlap. Choose another --output.")


def _inputs(model: models.Model, data: Data) -> Iterator[tuple[str, Any]]:
    """Each with its place."""
    for record in data.records(*model.plugin.task.inputs):
        item = input_of(record)
        try:
            model.pipeline.check(item)
        except InputError as error:
            raise DataError(f"{record.place}: {error}") from None
        yield record.place, item
