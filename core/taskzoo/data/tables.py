"""Makes records of a table, with or without a header."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from taskzoo.data.files import warn_once
from taskzoo.data.matching import Layout, Wanted, best_layout
from taskzoo.data.shapes import BadRow, Record
from taskzoo.data.values import CONVERTERS, Converter, mostly, show, to_number
from taskzoo.errors import DataError

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

MAX_COLUMNS = 16_384
"""A spreadsheet's own limit."""
_MAX_TITLE_ROWS = 10
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
# Only how a cell looks matters where this is used, so 1,234 is a number either way.
_any_number = partial(to_number, decimal_comma=True)


@dataclass(frozen=True)
class Table:
    """A file or a sheet whose rows are lists of text."""

    name: str
    unit: str
    """What its rows are called in messages."""
    converters: Mapping[str, Converter]
    delimiter: str = ""
    """A sheet has none, and so no row whose cells can have slipped."""

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def read_table(
    table: Table, sample: Sequence[Row], rest: Iterator[Row], wanted: Wanted
) -> tuple[Layout, Iterator[Record | BadRow]]:
    """The layout that the first rows show, and every record."""
    for number, cells in sample:
        if len(cells) > MAX_COLUMNS:
            raise DataError(f"{table.place(number)} has more than {MAX_COLUMNS:,} cells. Give each row a line.")
    layout, header, start = _layout(table, sample, wanted)
    first_number, first = sample[max(start - 1, 0)]
    width = len(first)
    least = max(len(_trimmed(first)), *(field.key + 1 for field in layout.fields))
    names = _names(header or [], width)
    texts = [key for column, key, _ in layout.fields if column.kind == "text" and column.required]

    def record(number: int, cells: list[str]) -> Record | BadRow:
        place = table.place(number)
        if table.delimiter and len(cells) != width and (len(cells) < least or len(_trimmed(cells)) > least):
            return BadRow(
                f"{place} has {len(cells)} cell{'s' * (len(cells) > 1)}, but line {first_number} has {width}: "
                f"{show(cells)}. Give every row the same columns, "
                f"and put quotes around a cell that holds {table.delimiter!r}."
            )
        if cells == header and width > 1:
            return BadRow(f"{place} repeats the header. Remove that {table.unit}.")
        if not all(cells[key] for key in texts) and _is_total(cells):
            return BadRow(f"{place} looks like a row of totals: {show(cells)}. Remove it.")
        own = names if len(cells) <= width else _names(header or [], len(_trimmed(cells)))
        return layout.record(cells, place, dict(zip(own, cells, strict=False)))

    def records() -> Iterator[Record | BadRow]:
        cells: list[str] = []
        for number, cells in chain(sample[start:], rest):
            yield (last := record(number, cells))
        # Beside a label, a word such as "total" may well be a text.
        if _is_total(cells) and isinstance(last, Record):
            warn_once(f"{last.place} is read as data. If it is a row of totals, remove it: {show(cells)}.")

    return layout, records()


def _names(header: list[str], width: int) -> list[str]:
    """A name for each column, no two alike: its header, or else its number."""
    names: dict[str, None] = {}
    taken = set(header)
    for at in range(width):
        name = header[at] if at < len(header) else ""
        if not name.strip() or name in names:
            name = str(at + 1)
            while name in taken:
                name += "_"
        names[name] = None
    return list(names)


def _is_total(cells: list[str]) -> bool:
    """Whether a row holds only a word such as "Total", and numbers."""
    words = [cell.strip(" :").casefold() for cell in cells if cell.strip() and not mostly(_any_number, [cell])]
    return len(words) == 1 and words[0] in _TOTALS and sum(bool(cell.strip()) for cell in cells) > 1


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets leave at the end of a row."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)]


def _is_prose(cell: str) -> bool:
    """Whether a cell reads as running text, not as a name. Scripts without spaces are judged by length."""
    cell = cell.strip()
    words = len(cell.split(maxsplit=3))
    ends_sentence = cell.endswith(tuple(".?!。？！"))
    return words > 3 or (words > 1 and ends_sentence) or (not cell.isascii() and (ends_sentence or len(cell) > 24))


def _may_be_labels(cells: Sequence[str]) -> bool:
    return 2 * len(set(cells)) <= len(cells) and all(len(x.split(maxsplit=1)) == 1 and not _is_prose(x) for x in cells)


def named_row(sample: Sequence[Row], wanted: Wanted) -> int | None:
    """The index of the first row that names a shape's columns."""
    for index, (_, cells) in enumerate(sample[: _MAX_TITLE_ROWS + 1]):
        layouts = wanted.layouts(cells[:MAX_COLUMNS], range(len(cells)), lambda _: CONVERTERS)
        if any(not wanted.chosen.get(each.column.name, "").isdecimal() for x in layouts for each in x.fields):
            return index
    return None


def _layout(table: Table, sample: Sequence[Row], wanted: Wanted) -> tuple[Layout, list[str] | None, int]:
    """The layout, the header if there is one, and the index of the first row of data."""
    at = named_row(sample, wanted)
    number, first = sample[at or 0]
    place, converters = table.place(number), table.converters
    body = [cells for _, cells in sample[(at or 0) + 1 :] if len(cells) >= len(_trimmed(first))]
    body = [cells + [""] * (len(first) - len(cells)) for cells in body]
    layouts = wanted.layouts(first, range(len(first)), lambda _: converters)
    if at is not None:
        layout = best_layout(layouts, body)
        _check_header(table, sample[: at + 1], body, layout, wanted)
        return layout, first, at + 1

    if len(_trimmed(first)) == 1 and body and all(len(_trimmed(cells)) > 1 for cells in body[-3:]):
        raise DataError(f"{place} looks like a title, with no known header below it: {show(first[0])}. Remove it.")
    if not wanted.chosen:
        layouts = _by_position([first, *body], wanted, converters)
    has_header = _has_header(first, body, wanted)
    if layouts and has_header is False:
        return best_layout(layouts, [first, *body]), None, 0
    if layouts and has_header and wanted.chosen:
        return best_layout(layouts, body), first, 1
    advice = f" If this {table.unit} is data, check its values, then add a header above it"
    numbers_help = not wanted.chosen and (has_header is False or any(map(_is_prose, first)))
    raise wanted.mismatch(
        place, first, advice + (", or give column numbers in place of headers." if numbers_help else ".")
    )


def _check_header(table: Table, top: Sequence[Row], body: Sequence[list[str]], layout: Layout, wanted: Wanted) -> None:
    """Refuse to drop a row that may be data, whether the header (the last of `top`) or a title above it."""
    number, header = top[-1]
    for above, cells in top[:-1]:
        if sum(bool(cell.strip()) for cell in cells) > 1 or len(_trimmed(header)) == 1:
            raise DataError(
                f"{table.place(above)} may be a title or data, as {table.unit} {number} looks like the header: "
                f"{show(header)}. Make the header the first {table.unit}."
            )
    for column, key, _ in layout.fields:
        if column.name in wanted.chosen:
            continue
        if header.count(header[key]) > 1:
            raise DataError(
                f"{table.place(number)}: two columns are named {show(header[key])}. "
                f"Rename one, or choose by number, as in `--columns {column.name}={key + 1}`."
            )
        # A label such as "question" or "review" can make the first row of data look like a header.
        recurs = any(cells[key] == header[key] and cells != header for cells in body)
        if not all(map(wanted.knows, header)) and (recurs or any(map(_is_prose, header))) and not wanted.chosen:
            raise wanted.mismatch(table.place(number), header, f" This {table.unit} may be a header or data.")


def _has_header(first: list[str], body: Sequence[list[str]], wanted: Wanted) -> bool | None:
    """Whether a first row that names no shape is a header. None is doubt."""
    if len(first) > 1 and first == [str(at) for at in range(len(first))]:  # How pandas names unnamed columns.
        return True
    columns = [(cell, [cells[at] for cells in body]) for at, cell in enumerate(first) if cell.strip()]
    prose = [_is_prose(cell) for cell, _ in columns]
    above_numbers = [mostly(_any_number, [cell]) for cell, below in columns if mostly(_any_number, below)]
    if any(above_numbers) or all(prose) or any(cell in below for cell, below in columns):
        return False
    has_names = bool(above_numbers and body) or any(map(wanted.knows, first))
    if any(prose):
        # Giving column numbers for a row of prose says that there is no header.
        return False if wanted.chosen and not has_names else None
    return True if has_names else None


def _by_position(rows: Sequence[list[str]], wanted: Wanted, converters: Mapping[str, Converter]) -> list[Layout]:
    """A layout for each shape that has as many columns as the rows, of the kinds that the cells look like."""
    width = max(len(_trimmed(cells[: len(rows[0])])) for cells in rows)

    def looks_like(kind: str, cells: list[str]) -> bool:
        if kind == "label":
            return 2 * sum(map(_is_prose, cells)) <= len(cells)
        return kind == "any" or mostly(_any_number, cells) == (kind == "number")

    layouts = []
    for shape in wanted.shapes:
        spare = width - sum(column.required for column in shape.columns)
        optional = [column for column in shape.columns if not column.required][: max(spare, 0)]
        columns = [column for column in shape.columns if column.required or column in optional]
        if len(columns) != width:
            continue
        cells = [(column.kind, [row[at] for row in rows]) for at, column in enumerate(columns)]
        # Labels vary less than their texts, which shows when short texts and labels have changed places.
        variety = {kind: len(set(values)) for kind, values in cells}
        if "label" in variety and any(kind == "text" and _may_be_labels(values) for kind, values in cells):
            continue
        if variety.get("label", 0) <= variety.get("text", len(rows)) and all(looks_like(*each) for each in cells):
            fields = tuple(wanted.bind(column, at, converters) for at, column in enumerate(columns))
            layouts.append(Layout(shape, fields, by_position=True))
    return layouts
