"""Makes records of a CSV or TSV file: finds its delimiter, and splits its lines into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from taskzoo.data.chunks import chunked
from taskzoo.data.files import MAX_CHARS, read_lines, suffix_of
from taskzoo.data.matching import SAMPLE_ROWS, Wanted
from taskzoo.data.shapes import BadRow, Record
from taskzoo.data.tables import Row, Table, named_row, read_table
from taskzoo.data.values import CONVERTERS, Converter, to_number
from taskzoo.errors import DataError

_HEAD_CHARS = 2_000_000
"""The first lines are split once for each delimiter, so fewer are taken if they are long."""
_EXCEL_HINT = re.compile(r"sep=([,;\t|])\n", re.IGNORECASE)
# A lone quote in the middle of a cell, which no spreadsheet writes.
_STRAY_QUOTE = re.compile(r'(?:^|\t)[^"\t]+"[^"\t\n]')


def delimited_records(source: str, wanted: Wanted) -> Iterator[Record | BadRow]:
    lines = read_lines(source)
    head = next(chunked(lines, SAMPLE_ROWS, _HEAD_CHARS, len), [])
    if head and (stated := _EXCEL_HINT.fullmatch(head[0])):
        head[0], delimiter = "\n", stated[1]
    else:
        delimiter = _delimiter(source, head, wanted)
    # Spreadsheets write semicolons exactly where the comma marks decimals.
    converters: dict[str, Converter] = {**CONVERTERS, "number": partial(to_number, decimal_comma=delimiter == ";")}
    rows = _split_rows(source, head, lines, delimiter)
    if sample := list(islice(rows, SAMPLE_ROWS)):
        yield from read_table(Table(source, "line", converters, delimiter), sample, rows, wanted)[1]


def _delimiter(source: str, head: Sequence[str], wanted: Wanted) -> str:
    """The one that shows a header, or else the one that splits most rows alike."""
    usual = "\t" if suffix_of(source) == ".tsv" else ","
    samples: dict[str, list[Row]] = {delimiter: [] for delimiter in (usual, "\t", ";", ",", "|")}
    for delimiter, sample in samples.items():
        with suppress(DataError):  # A wrong delimiter, or the end of `head`, can break a quoted cell.
            sample.extend(_split_rows(source, head, (), delimiter))
    named = {each: at for each, sample in samples.items() if (at := named_row(sample, wanted)) is not None}
    if named:
        best = min(named, key=lambda each: (samples[each][named[each]][0], -len(samples[each][named[each]][1])))
        # A spreadsheet that writes semicolons shows none in a single column, and puts no quotes round its commas.
        header, *body = (len(cells) for _, cells in samples[best][named[best] :])
        return ";" if best == "," and header == 1 and 1 in body and max(body) > 1 else best

    def rows_alike(delimiter: str) -> int:
        return max(Counter(len(cells) for _, cells in samples[delimiter] if len(cells) > 1).values(), default=0)

    # Commas lose a tie: they are common inside cells, in prose and as decimal marks.
    best = max("\t;,", key=rows_alike)
    return best if usual == "," and 2 * rows_alike(best) > len(samples[best]) else usual


def _split_rows(source: str, head: Sequence[str], rest: Iterable[str], delimiter: str) -> Iterator[Row]:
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
        problem = f"runs past {MAX_CHARS:,} characters" if "limit" in str(error) else "is not closed properly"
        raise DataError(
            f"{source}, line {number}: a quoted cell {problem}. "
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
