"""Makes records of rows that name their own columns: JSON objects, Parquet and Hub rows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from taskzoo.data.matching import SAMPLE_ROWS, Layout, Wanted, best_layout
from taskzoo.data.shapes import Record
from taskzoo.data.values import CONVERTERS, class_converters, show
from taskzoo.errors import DataError


def object_records(
    rows: Iterator[tuple[str, Any]], wanted: Wanted, classes: Mapping[str, Sequence[str]] | None = None
) -> Iterator[Record]:
    """The first row's keys settle the shape. Later rows may differ in their other keys."""
    converters = {key: class_converters(names) for key, names in (classes or {}).items()}
    sample = list(islice(rows, SAMPLE_ROWS))

    @lru_cache(maxsize=256)
    def layouts(keys: tuple[str, ...]) -> list[Layout]:
        return wanted.layouts(keys, keys, lambda key: converters.get(key, CONVERTERS))

    shape = None
    for place, row in chain(sample, rows):
        if isinstance(row, str):
            row, found = [row], [wanted.single_text(place)]
        elif isinstance(row, dict):
            found = layouts(tuple(row))
        else:
            raise DataError(f"{place}: {show(row)} is not an object. Write one with the keys of {wanted}.")
        if shape is None and found:
            alike = [other for _, other in sample if isinstance(other, dict) and tuple(other) == tuple(row)]
            shape = best_layout(found, alike).shape
        for layout in found:
            if layout.shape is shape:
                yield layout.record(row, place)
                break
        else:
            raise (Wanted((shape,), wanted.chosen) if shape else wanted).mismatch(place, list(row))
