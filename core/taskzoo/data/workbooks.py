"""Makes records of the one sheet of an xlsx workbook that holds the data."""

import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import date, datetime, time
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from taskzoo.data.files import open_bytes, split_sheet, warn_once
from taskzoo.data.matching import SAMPLE_ROWS, Layout, Wanted
from taskzoo.data.shapes import BadRow, Record
from taskzoo.data.tables import Row, Table, read_table
from taskzoo.data.values import CONVERTERS, Converter, show
from taskzoo.errors import DataError, TaskzooError, needs_extra

MAX_UNPACKED_BYTES = 2_000_000_000
MAX_ROWS = 1_048_576
"""A spreadsheet's own limit. openpyxl counts up to any row number that a damaged file gives."""


class _Fault(str):
    """A cell that holds no value: an error, or a formula never worked out. Only a column in use minds it."""


def workbook_records(source: str, wanted: Wanted) -> Iterator[Record | BadRow]:
    path, chosen = split_sheet(source)
    with ExitStack() as stack:
        book = stack.enter_context(_open(path, values=True))
        formulas = cache(lambda: stack.enter_context(_open(path, values=False)))
        sheets = [each.title for each in book.worksheets if chosen or each.sheet_state == "visible"]
        if chosen and chosen not in sheets:
            raise DataError(f"{path} has no sheet {show(chosen)}. Name one of {show(sheets)}.")
        readers: dict[str, tuple[Layout, Iterator[Record | BadRow]]] = {}
        errors: dict[str, tuple[int, DataError]] = {}
        for name in [chosen] if chosen else sheets:
            rows = _rows(book[name], partial(lambda name: formulas()[name], name))
            if sample := list(islice(rows, SAMPLE_ROWS)):
                try:
                    readers[name] = _read_sheet(f"{path}, sheet {show(name)}", sample, rows, wanted)
                except DataError as error:
                    errors[name] = sum(len(cells) for _, cells in sample), error
        # Notes can pass for a column of text without a header, so a sheet with a header goes first.
        fitting = [name for name, (layout, _) in readers.items() if not layout.by_position]
        if errors and not fitting:
            _, largest = max(errors.values(), key=lambda each: each[0])
            raise DataError(f"{largest} To read another sheet, name it: '{path}:SHEET'.") if readers else largest
        if len(fitting := fitting or list(readers)) > 1:
            raise DataError(f"{path} has data on the sheets {show(fitting)}. Name one, as in '{path}:{fitting[0]}'.")
        for name in fitting:
            if others := [other for other in (*readers, *errors) if other != name]:
                warn_once(f"Reading the sheet {show(name)} of {path}, and not {show(others)}")
            yield from readers[name][1]


@contextmanager
def _open(path: str, *, values: bool) -> Iterator[Any]:
    with needs_extra("xlsx", "Reading xlsx"):
        import openpyxl
    with open_bytes(path) as stream:
        try:
            if sum(part.file_size for part in zipfile.ZipFile(stream).infolist()) > MAX_UNPACKED_BYTES:
                raise DataError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Save it as CSV.")
            with warnings.catch_warnings(action="ignore"):  # about styles and other parts that it cannot keep
                book = openpyxl.load_workbook(stream, read_only=True, data_only=values, keep_links=False)
            yield book
        except TaskzooError:
            raise
        except Exception as error:  # openpyxl lets the errors of zipfile and of its XML parser through
            raise DataError(
                f"{path} is not a whole xlsx workbook ({error}). Save it again as .xlsx, without a password."
            ) from error


def _cells(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some writers store a wrong size, and rows past it would be lost.
    return enumerate(sheet.iter_rows(), 1)


def _rows(sheet: Any, with_formulas: Callable[[], Any]) -> Iterator[Row]:
    """The rows that are not blank. The formulas are read, in step, only if a stored cell turns out to be empty."""
    formula_rows = cache(lambda: _cells(with_formulas()))
    for number, cells in _cells(sheet):
        if number > MAX_ROWS:
            raise ValueError(f"a sheet has more than {MAX_ROWS:,} rows")
        texts = [_text(cell) for cell in cells]
        if empty := [at for at, x in enumerate(cells) if x.value is None and x.data_type == "n" and hasattr(x, "row")]:
            written = next(row for other, row in formula_rows() if other == number)
            for at in empty:
                if written[at].data_type == "f":
                    texts[at] = _Fault(written[at].value)
        if any(map(str.strip, texts)):
            yield number, texts


def _text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return _Fault(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that a spreadsheet keeps
    if isinstance(value, str) and "_x" in value:
        from openpyxl.utils.escape import unescape

        value = unescape(value).replace("\r\n", "\n")  # Excel stores a carriage return as _x000D_
    return "" if value is None else str(value)


def _read_sheet(
    name: str, sample: list[Row], rest: Iterator[Row], wanted: Wanted
) -> tuple[Layout, Iterator[Record | BadRow]]:
    def convert(converter: Converter, value: str) -> Any:
        if isinstance(value, _Fault):
            raise ValueError("is an error, or a formula without a stored result. Mend it in a spreadsheet, and save")
        return converter(value)

    # A sheet does not store the empty cells at the end of a row.
    width = max(len(cells) for _, cells in sample)
    rows = ((number, cells + [""] * (width - len(cells))) for number, cells in chain(sample, rest))
    converters = {kind: partial(convert, converter) for kind, converter in CONVERTERS.items()}
    return read_table(Table(name, "row", converters), list(islice(rows, len(sample))), rows, wanted)
