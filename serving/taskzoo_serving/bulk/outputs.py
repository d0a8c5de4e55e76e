"""Writes a shard's own columns, with a result and an error beside each row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import orjson

from taskzoo import Data, InputError, Record, Shape, needs_extra
from taskzoo.data import BadRow
from taskzoo.data.arrow import parquet_batches
from taskzoo.writers import csv_writer, json_text, stored_json, stored_text

FORMATS = ("parquet", "jsonl", "csv", "tsv")

Columns = dict[str, set[str]]
"""Each column of a shard, with the kinds of value that it holds."""
Answers = Iterator[tuple[Any, str | None]]
"""Each row's vector or JSON text, and its error."""

_BATCH_ROWS = 1024
_ARROW_TYPES = {
    "string": {"text"},
    "bool": {"bool"},
    "int64": {"whole", "long"},
    "double": {"whole", "float"},
}


def output_suffix(input_suffix: str, output_format: str | None) -> str:
    if output_format not in (None, *FORMATS):
        raise InputError(f"No output format '{output_format}'. Use one of {', '.join(FORMATS)}.")
    chosen = output_format or (input_suffix[1:] if input_suffix[1:] in FORMATS else "jsonl")
    if chosen == "parquet":
        with needs_extra("parquet", "Writing Parquet"):
            import pyarrow  # noqa: F401
    return f".{chosen}"


def note_columns(columns: Columns, data: Data, rows: Sequence[Record | BadRow]) -> None:
    if data.suffix == ".parquet":  # its schema has the types, and every row the same columns
        columns.update({name: set() for name in rows[0].stored})
        return
    for row in rows:
        for name, value in row.stored.items():
            kinds = columns.setdefault(name, set())
            if value is not None:
                kinds.add(_kind(value))


def _kind(value: Any) -> str:
    if isinstance(value, str):
        return "text"
    if type(value) is int and -(2**63) <= value < 2**63:
        return "whole" if abs(value) <= 2**53 else "long"  # a float holds only the first exactly
    return type(value).__name__


@dataclass(frozen=True)
class Output:
    """Reads a shard once more to write it. Row n of the output is row n of the input."""

    data: Data
    shapes: tuple[Shape, ...]
    columns: Columns
    added: tuple[str, str]
    """The names of the result's column and the error's."""
    vectors: bool

    def write(self, answers: Answers, suffix: str, file: BinaryIO) -> None:
        if suffix == ".parquet":
            self._write_parquet(answers, file)
            return
        rows = (
            (stored, json_text(value) if self.vectors and value is not None else value, error)
            for stored, (value, error) in zip(self._stored(), answers, strict=True)
        )
        if suffix == ".jsonl":
            for stored, result, error in rows:
                added = (orjson.Fragment(result or "null"), error)
                kept, new = stored_json(stored), stored_json(dict(zip(self.added, added, strict=True)))
                file.write(kept[:-1] + (b"," if stored else b"") + new[1:] + b"\n")
            return
        with csv_writer(file, "\t" if suffix == ".tsv" else ",") as write_row:
            write_row([*self.columns, *self.added])
            for stored, result, error in rows:
                write_row([*(stored_text(stored.get(name)) for name in self.columns), result, error])

    def _stored(self) -> Iterator[Mapping[str, Any]]:
        return (dict(row.stored) for row in self.data.rows(*self.shapes))

    def _write_parquet(self, answers: Answers, file: BinaryIO) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        writer = None
        try:
            for batch in parquet_batches(self.data.sources[0]) if self.data.suffix == ".parquet" else self._batches():
                values, errors = zip(*islice(answers, len(batch)), strict=True)
                # Not lists of a fixed size: Parquet readers refuse a null among those.
                results = _vectors(values) if self.vectors else pa.array(values, pa.string())
                batch = batch.append_column(self.added[0], results)
                batch = batch.append_column(self.added[1], pa.array(errors, pa.string()))
                writer = writer or pq.ParquetWriter(file, batch.schema, use_dictionary=list(self.columns))
                writer.write_batch(batch)
        finally:
            if writer is not None:
                writer.close()

    def _batches(self) -> Iterator[Any]:
        """A column of one kind of value gets that type. Any other becomes JSON text."""
        import pyarrow as pa

        types = {
            name: next((each for each, held in _ARROW_TYPES.items() if kinds <= held), None)
            for name, kinds in self.columns.items()
        }
        stored = self._stored()
        while rows := list(islice(stored, _BATCH_ROWS)):
            arrays = {}
            for name, kind in types.items():
                values: Iterable[Any] = (row.get(name) for row in rows)
                if kind is None:
                    values = (None if value is None else stored_json(value).decode() for value in values)
                arrays[name] = pa.array(
                    list(map(stored_text, values) if kind == "string" else values), kind or "string"
                )
            # Through a struct, since a batch with no columns would forget how many rows it has.
            yield pa.record_batch(arrays) if arrays else pa.record_batch(pa.array([{}] * len(rows), pa.struct([])))


def _vectors(values: Sequence[Any]) -> Any:
    import pyarrow as pa

    offsets = np.cumsum([0, *(0 if each is None else len(each) for each in values)], dtype=np.int32)
    flat = np.concatenate([np.empty(0, np.float32), *(each for each in values if each is not None)], dtype=np.float32)
    return pa.ListArray.from_arrays(offsets, flat, mask=pa.array([each is None for each in values]))
