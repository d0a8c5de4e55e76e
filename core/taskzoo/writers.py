"""Writes results a chunk at a time, so that memory does not grow with the input."""

import base64
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from taskzoo.agreement import plain
from taskzoo.errors import OutputError, needs_extra
from taskzoo.publish import staged_file

Chunks = Iterable[tuple[Sequence[Any], Any]]
"""Inputs and their results."""

# What a spreadsheet takes for the start of a formula, unless the whole cell is a number.
_FORMULA = re.compile(r"[\t\r]|\s*[=+@＝＋＠－-]")
_NUMBER = re.compile(r" *[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)? *", re.ASCII)


def json_bytes(value: Any) -> bytes:
    return orjson.dumps(value, default=plain, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def json_text(value: Any) -> str:
    return json_bytes(value)[:-1].decode()


def stored_json(value: Any) -> bytes:
    """Of a value from a user's file, which may hold what no result does."""
    try:
        return orjson.dumps(value, default=_spelled)
    except TypeError:  # a number past 64 bits, or half of a surrogate pair, both of which JSON can spell
        return json.dumps(value, separators=(",", ":"), default=_spelled).encode()


def stored_text(value: Any) -> str | None:
    """Of a value from a user's file, for a cell: text as it is, and anything else as JSON."""
    if value is None:
        return None
    text = value if isinstance(value, str) else stored_json(value).decode()
    if not isinstance(value, str) and text.startswith('"'):  # a date or the like, which needs no quotes
        return text[1:-1]
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _spelled(value: Any) -> str:
    """Values that Parquet has and JSON lacks: bytes, decimals, durations."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def is_vectors(results: Any) -> bool:
    return isinstance(results, np.ndarray) and results.ndim == 2


@contextmanager
def csv_writer(file: BinaryIO, delimiter: str) -> Iterator[Callable[[Iterable[str | None]], None]]:
    """A function that writes one row. Text that a spreadsheet would run as a formula gets an apostrophe first."""
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text, delimiter=delimiter)
    try:
        yield lambda cells: writer.writerow(
            f"'{cell}" if cell and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell for cell in cells
        )
    finally:
        text.detach()


def _write_table(chunks: Chunks, file: BinaryIO, delimiter: str) -> None:
    with csv_writer(file, delimiter) as write_row:
        write_row(("input", "result"))
        for inputs, results in chunks:
            for item, result in zip(inputs, results, strict=True):
                write_row((stored_text(item), json_text(result)))


def write_jsonl(chunks: Chunks, file: BinaryIO) -> None:
    for inputs, results in chunks:
        for item, result in zip(inputs, results, strict=True):
            file.write(json_bytes({"input": orjson.Fragment(stored_json(item)), "result": result}))
        file.flush()


def _write_npy(chunks: Chunks, file: BinaryIO) -> None:
    header: dict[str, Any] = {}
    for _, results in chunks:
        if not isinstance(results, np.ndarray):
            raise OutputError("A .npy file holds one array, and this task's results are not one. Use .jsonl.")
        if not header:
            header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(results[:0]))
            np.lib.format.write_array_header_1_0(file, header)
        header["shape"] = (header["shape"][0] + len(results), *results.shape[1:])
        file.write(results.tobytes())
    # numpy pads the header so that the first axis can grow in place.
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header)


def _write_parquet(chunks: Chunks, file: BinaryIO) -> None:
    with needs_extra("parquet", "Writing Parquet"):
        import pyarrow as pa
        import pyarrow.parquet as pq

    writer = None
    try:
        for inputs, results in chunks:
            # Only texts and vectors have a type that the first chunk settles; all else is stored as JSON text.
            if is_vectors(results):
                column = pa.FixedSizeListArray.from_arrays(results.ravel(), results.shape[1])
            else:
                column = pa.array([json_text(result) for result in results])
            table = pa.table({"input": list(map(stored_text, inputs)), "result": column})
            writer = writer or pq.ParquetWriter(file, table.schema, use_dictionary=False)
            writer.write_table(table)
    finally:
        if writer is not None:
            writer.close()


_WRITERS: dict[str, Callable[[Chunks, BinaryIO], None]] = {
    ".jsonl": write_jsonl,
    ".npy": _write_npy,
    ".parquet": _write_parquet,
    ".csv": partial(_write_table, delimiter=","),
    ".tsv": partial(_write_table, delimiter="\t"),
}


def file_writer(path: Path) -> Callable[[Chunks], None]:
    """A function that writes the file, which appears only when it is complete."""
    write = _WRITERS.get(path.suffix.lower())
    if write is None or path.is_dir():
        raise OutputError(
            f"Cannot write results to {path}. Name a file that ends in {', '.join(_WRITERS)}, "
            "or with --input a folder that ends in /."
        )

    def write_file(chunks: Chunks) -> None:
        with staged_file(path) as staged, staged.open("wb") as file:
            write(chunks, file)

    return write_file
