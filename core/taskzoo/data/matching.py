"""Matches the columns that a source has to the shapes that a task accepts."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from taskzoo.data.shapes import BadRow, Column, Record, Shape
from taskzoo.data.values import Converter, UnlabelledError, class_converters, mostly, show, to_text, whole_number_in
from taskzoo.errors import DataError

SAMPLE_ROWS = 200
"""How many rows decide a source's layout."""

_NAMES = ".names"
_IGNORED = re.compile(r"[\s_-]")
_LONGEST_HEADER = 200
"""A longer cell matches only as it is written, since rows of long texts are tried as headers too."""


def _plain(header: str) -> str:
    return header if len(header) > _LONGEST_HEADER else _IGNORED.sub("", header).casefold()


def _plain_names(column: Column) -> set[str]:
    return {_plain(name) for name in (column.name, *column.aliases)}


class Field(NamedTuple):
    column: Column
    key: Any  # Indexes a row: a position in a list, or a key of an object.
    convert: Converter

    def fits(self, values: Sequence[Any]) -> bool:
        """One fraction among whole numbers shows that they are all scores."""
        fractions = (isinstance(value, float) and value % 1 > 0 for value in values)
        return mostly(self.convert, values) and not (self.column.kind == "label" and any(fractions))


@dataclass(frozen=True)
class Layout:
    """Where the columns of one shape lie in a source's rows."""

    shape: Shape
    fields: tuple[Field, ...]
    by_position: bool = False

    def record(self, row: Any, place: str, stored: Mapping[str, Any]) -> Record | BadRow:
        values = {}
        for column, key, convert in self.fields:
            value = row[key]
            if value is not None or column.required:
                try:
                    values[column.name] = convert(value)
                except ValueError as error:
                    if column.may_be_unlabelled and isinstance(error, UnlabelledError):
                        continue
                    return BadRow(f"{place}: {column.name} {show(value)} {error}.", stored)
        return Record(self.shape.name, values, place, stored, self.by_position)


@dataclass(frozen=True)
class Wanted:
    """The shapes that a task accepts, best first, and the columns that the user chose for them."""

    shapes: tuple[Shape, ...]
    chosen: Mapping[str, str]
    classes: Mapping[str, Converter] = field(default_factory=dict)
    """By column name, where the user named the classes that its numbers stand for."""

    @classmethod
    def of(cls, shapes: Sequence[Shape], chosen: Mapping[str, str]) -> "Wanted":
        """Only the shapes that have every chosen column, so that no choice goes unused."""

        def keys(shape: Shape) -> set[str]:
            return {x.name for x in shape.columns} | {x.name + _NAMES for x in shape.columns if x.kind == "label"}

        possible = tuple(shape for shape in shapes if chosen.keys() <= keys(shape))
        if not possible:
            given, accepted = ", ".join(chosen), cls(tuple(shapes), {})
            raise DataError(f"--columns names {given}, which fits no layout. Use the names of one of: {accepted}.")
        headers, classes = {}, {}
        for key, value in chosen.items():
            if not key.endswith(_NAMES):
                headers[key] = str(value).strip()
            elif len(names := [name.strip() for name in str(value).split("/")]) > 1 and all(names):
                classes[key.removesuffix(_NAMES)] = class_converters(names)["label"]
            else:
                raise DataError(f"--columns {key}={value} needs the names of 0, 1 and so on, as in {key}=bad/good.")
        return cls(possible, headers, classes)

    def bind(self, column: Column, key: Any, converters: Mapping[str, Converter]) -> Field:
        return Field(column, key, self.classes.get(column.name, converters[column.kind]))

    def __str__(self) -> str:
        def names(shape: Shape) -> str:
            return ", ".join(column.name if column.required else f"[{column.name}]" for column in shape.columns)

        return " or ".join(dict.fromkeys(f"{shape.name} ({names(shape)})" for shape in self.shapes))

    def single_text(self, place: str) -> Layout:
        """The layout of a row that is a list of one bare text."""
        for shape in self.shapes:
            required = [column for column in shape.columns if column.required]
            if len(required) == 1 and required[0].kind == "text":
                return Layout(shape, (Field(required[0], 0, to_text),))
        raise DataError(
            f"{place} is read as plain text, but the task needs {self}. "
            "Give a file with those columns, with a name that ends in .csv, .tsv, .xlsx, .jsonl, .json or .parquet."
        )

    def knows(self, header: str) -> bool:
        return _plain(header) in self._known

    @cached_property
    def _known(self) -> set[str]:
        return {name for shape in self.shapes for column in shape.columns for name in _plain_names(column)}

    def _locate(self, shape: Shape, headers: Sequence[str], plain: Sequence[str]) -> dict[Column, int] | None:
        """The position of each of the shape's columns, or None if a required or chosen one is missing."""
        found: dict[Column, int] = {}
        for column in shape.columns:
            if (choice := self.chosen.get(column.name)) is None:
                continue
            if choice in headers and not choice.isdecimal():
                found[column] = headers.index(choice)
            elif choice.isdecimal() and 1 <= (number := whole_number_in(choice) or 0) <= len(headers):
                found[column] = number - 1
            elif not choice.isdecimal() and _plain(choice) in plain:
                found[column] = plain.index(_plain(choice))
            else:
                return None
        # Names go before aliases, so that one column's alias cannot take another's own header.
        candidates = [(column, column.name) for column in shape.columns]
        candidates += [(column, alias) for column in shape.columns for alias in column.aliases]
        for column, name in candidates:
            if column not in found and _plain(name) in plain:
                at = headers.index(name) if name in headers else plain.index(_plain(name))
                if at not in found.values():
                    found[column] = at
        if any(column.required and column not in found for column in shape.columns):
            return None
        if shape.exact and not self.chosen and sum(map(bool, plain)) > len(found):
            return None
        return {column: found[column] for column in shape.columns if column in found}

    def layouts(
        self, headers: Sequence[str], keys: Sequence[Any], converters: Callable[[Any], Mapping[str, Converter]]
    ) -> list[Layout]:
        """A layout for each shape whose columns are among `headers`. `keys` index a row, one for each header."""
        plain = [_plain(header) for header in headers]
        return [
            Layout(shape, tuple(self.bind(c, keys[at], converters(keys[at])) for c, at in found.items()))
            for shape in self.shapes
            if (found := self._locate(shape, headers, plain))
        ]

    def mismatch(self, place: str, headers: Sequence[str], advice: str = "") -> DataError:
        plain = set(map(_plain, headers))
        lacking = [[c.name for c in x.columns if c.required and not plain & _plain_names(c)] for x in self.shapes]
        example = min(filter(None, lacking), key=len, default=[self.shapes[0].columns[0].name])[0]
        chosen = "".join(f" --columns {name}={header}" for name, header in self.chosen.items())
        return DataError(
            f"{place}: found the columns {show(list(headers))}, but the task needs {self}"
            f"{chosen and ', given' + chosen}. Say which is which with `--columns name=header`, "
            f"as in `--columns {example}=HEADER`.{advice}"
        )


def best_layout(layouts: Sequence[Layout], sample: Sequence[Any]) -> Layout:
    """The first layout whose kinds fit the sample.

    A later one must use the columns that the first could not read: a column of bad scores is to be reported,
    not left out by a shape that has no scores.
    """

    def misfits(layout: Layout) -> set[Any]:
        return {each.key for each in layout.fields if not each.fits([row[each.key] for row in sample])}

    unread = misfits(layouts[0])
    fitting = (layout for layout in layouts if unread <= {f.key for f in layout.fields} and not misfits(layout))
    return next(fitting, layouts[0])
