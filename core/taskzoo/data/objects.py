"""Makes records of rows that name their own columns: JSON objects, Parquet and Hub rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from taskzoo.data.matching import SAMPLE_ROWS, Layout, Wanted, best_layout
from taskzoo.data.shapes import BadRow, Record
from taskzoo.data.values import CONVERTERS, class_converters, show


def object_records(
    rows: Iterator[tuple[str, Any]], classes: Mapping[str, Sequence[str]], wanted: Wanted
) -> Iterator[Record | BadRow]:
    """The first row's keys settle the shape. Later rows may differ in their other keys."""
    converters = {key: class_converters(names) for key, names in classes.items()}
    sample = list(islice(rows, SAMPLE_ROWS))

    @lru_cache(maxsize=256)
    def layouts(keys: tuple[str, ...]) -> list[Layout]:
        return wanted.layouts(keys, keys, lambda key: converters.get(key, CONVERTERS))

    shape = None
    stored: Mapping[str, Any]
    for place, row in chain(sample, rows):
        if isinstance(row, str):
            found = [wanted.single_text(place)]
            row, stored = [row], {found[0].fields[0].column.name: row}
        elif isinstance(row, Mapping):
            found, stored = layouts(tuple(row)), row
        elif isinstance(row, BadRow):
            yield row
            continue
        else:
            yield BadRow(f"{place}: {show(row)} is not an object. Write one with the keys of {wanted}.")
            continue
        if shape is None and found:
            alike = [other for _, other in sample if isinstance(other, Mapping) and tuple(other) == tuple(row)]
            shape = best_layout(found, alike).shape
        for layout in found:
            if layout.shape is shape:
                yield layout.record(row, place, stored)
                break
        else:
            error = (replace(wanted, shapes=(shape,)) if shape else wanted).mismatch(place, list(row))
            yield BadRow(str(error), stored)
