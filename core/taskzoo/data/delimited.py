"""Splits the lines of a CSV or TSV file into rows of cells."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from taskzoo.data.files import MAX_CHARS
from taskzoo.errors import DataError

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

# A lone quote in the middle of a cell, which no spreadsheet writes.
_STRAY_QUOTE = re.compile(r'(?:^|\t)[^"\t]+"[^"\t\n]')


def split_rows(source: str, head: Sequence[str], rest: Iterable[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not blank. `head`, the first lines, shows how the file is written."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARS))
    lines = chain(head, rest)
    first = next((line.split(delimiter) for line in head if delimiter in line and line.strip(delimiter + " \n")), [""])
    if delimiter == "\t":
        rows = _tab_rows(source, lines, len(first), quoted=not any(map(_STRAY_QUOTE.search, head)))
    else:
        spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:])
        rows = _csv_rows(source, lines, delimiter, spaced)
    return (row for row in rows if any(map(str.strip, row[1])))


def _csv_rows(source: str, lines: Iterator[str], delimiter: str, spaced: bool) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{source}, line {number}: a quoted cell is not closed properly ({error}). "
            'Put quotes around the whole cell, and write each quote inside it as "".'
        ) from None


def _tab_rows(source: str, lines: Iterator[str], width: int, quoted: bool) -> Iterator[Row]:
    """Quotes count as quoting until the first one that cannot be; from there on they are text."""
    number = 1
    for line in lines:
        cells, taken = None, [line]
        if quoted and (line.startswith('"') or '\t"' in line):
            cells = _quoted_row(taken, lines, width)
            quoted = cells is not None
        if cells is None:
            for offset, each in enumerate(taken):
                yield number + offset, each.removesuffix("\n").split("\t")
        elif width == 1 and len(taken) > 1:
            raise DataError(
                f"{source}, line {number}: the quote here may open a cell of {len(taken)} lines, or be text. "
                "Name the file .csv for the first, or .txt for the second."
            )
        else:
            yield number, cells
        number += len(taken)


def _quoted_row(taken: list[str], lines: Iterator[str], width: int) -> list[str] | None:
    """The row that starts in `taken`, which gains the further lines read. None if its quotes are text."""

    def feed() -> Iterator[str]:
        yield taken[0]
        for line in lines:
            taken.append(line)
            yield line

    try:
        cells = next(csv.reader(feed(), delimiter="\t", strict=True))
    except csv.Error:
        return None
    whole_rows = sum(line.count("\t") + 1 == width for line in taken)
    merges_rows = width > 1 and whole_rows > 1
    merges_cells = whole_rows > 0 and len(cells) < width
    return None if merges_rows or merges_cells else cells
