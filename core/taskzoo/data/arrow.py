"""Reads Parquet files and Hub data sets, a batch at a time."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from taskzoo.data.files import open_bytes
from taskzoo.errors import DataError, needs_extra

HUB_PREFIX = "hf:"

_BATCH_ROWS = 1024
# A slice such as train[:500] has a colon of its own.
_HUB_SOURCE = re.compile(r"hf:([^:\[]+)(?::([^:\[]+))?:([^:\[]+(?:\[.*)?)")


def _rows(source: str, batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def parquet_rows(source: str) -> Iterator[tuple[str, Any]]:
    with needs_extra("parquet", "Reading Parquet"):
        import pyarrow
        import pyarrow.parquet
    with open_bytes(source) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            yield from _rows(source, file.iter_batches(_BATCH_ROWS, use_threads=False))
        except pyarrow.ArrowException as error:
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
