"""Reads Parquet files and Hub data sets, a batch at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from taskzoo.data.files import open_bytes
from taskzoo.data.values import show
from taskzoo.errors import DataError, needs_extra

HUB_PREFIX = "hf:"

_BATCH_ROWS = 1024
# A slice such as train[:500] has a colon of its own.
_HUB_SOURCE = re.compile(r"hf:([^:\[]+)(?::([^:\[]+))?:([^:\[]+(?:\[.*)?)")


class _Row(Mapping[str, Any]):
    """A column becomes Python values only if it is asked for: others may be large, or of types that Python lacks."""

    def __init__(self, names: list[str], column: Callable[[str], list[Any]], index: int) -> None:
        self._names, self._column, self._index = names, column, index

    def __getitem__(self, name: str) -> Any:
        return self._column(name)[self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _rows(source: str, batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    rows = (row for batch in batches for row in _batch_rows(source, batch))
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _batch_rows(source: str, batch: Any) -> Iterator[_Row]:
    names = batch.schema.names

    @cache
    def column(name: str) -> Any:
        if names.count(name) > 1:
            raise DataError(f"{source} has two columns named {show(name)}. Rename one.")
        try:
            return batch.column(name).to_pylist()
        except (ValueError, OverflowError) as error:  # such as nanoseconds, or a date past 9999
            raise DataError(
                f"{source} has a value that only Parquet can hold, in the column {show(name)} ({error}). "
                "Mend it, or if the column is only to be copied, choose Parquet as output."
            ) from None

    return (_Row(names, column, index) for index in range(len(batch)))


def parquet_rows(source: str) -> tuple[Iterator[tuple[str, Any]], dict[str, list[str]]]:
    """The rows, and the class names that `datasets` stored with them."""
    with _open_parquet(source) as file:
        stored = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    try:
        features = json.loads(stored).get("info", {}).get("features", {})
        kinds = {key: kind.get("feature", kind) for key, kind in features.items() if isinstance(kind, dict)}
        classes = {key: x["names"] for key, x in kinds.items() if "_type" in x and x["_type"] == "ClassLabel"}
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise DataError(f"{source} describes its columns in a damaged way ({error}). Write it again.") from None
    return _rows(source, parquet_batches(source)), classes


def parquet_batches(source: str) -> Iterator[Any]:
    with _open_parquet(source) as file:
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)


@contextmanager
def _open_parquet(source: str) -> Iterator[Any]:
    with needs_extra("parquet", "Reading Parquet"):
        import pyarrow
        import pyarrow.parquet
    with open_bytes(source) as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(f"{source} is not a whole Parquet file ({error}). Copy or write it again.") from None


def hub_rows(source: str) -> tuple[Iterator[tuple[str, Any]], dict[str, list[str]]]:
    """The rows, and the class names of each ClassLabel column."""
    if not (parts := _HUB_SOURCE.fullmatch(source)):
        raise DataError(f"{source} names no split. Write hf:REPO[:CONFIG]:SPLIT, as in hf:nyu-mll/glue:mnli:train.")
    with needs_extra("train", "Reading an hf: data set"):
        import datasets
    try:
        dataset = datasets.load_dataset(parts[1], parts[2], split=parts[3])
    except Exception as error:  # datasets has no common base for its network, naming and parsing errors.
        raise DataError(f"Cannot load {source}: {error}\nCheck its name, config and split, and the network.") from error
    kinds = {key: getattr(kind, "feature", kind) for key, kind in dataset.features.items()}  # a list's items
    classes = {key: kind.names for key, kind in kinds.items() if isinstance(kind, datasets.ClassLabel)}
    return _rows(source, dataset.with_format("arrow").iter(_BATCH_ROWS)), classes
