"""How a task describes the data it accepts, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Column:
    """One value of a record. Headers match `name` or an alias in any case, ignoring spaces, '_' and '-'.

    Kinds: `text` is a str, `number` a finite float, `label` a non-empty str, `any` the value as stored.
    An optional column that the source lacks, or that holds null, is absent from `Record.values`.
    """

    name: str
    aliases: tuple[str, ...] = ()
    kind: Literal["text", "number", "label", "any"] = "text"
    required: bool = True
    may_be_unlabelled: bool = False
    """Whether the class number -1, the mark of a row without a label, leaves the value out instead of failing."""


@dataclass(frozen=True)
class Shape:
    """One layout that a task accepts, such as scored pairs. A file without a header has its columns in this order."""

    name: str
    columns: tuple[Column, ...]
    exact: bool = False
    """Whether it fits only a source that has no other named column."""


@dataclass(frozen=True)
class Record:
    """One row: the name of the shape it fits, its values by column name, and a place such as "dev.csv, line 12"."""

    shape: str
    values: Mapping[str, Any]
    place: str
    stored: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Every column of the row, as its source holds it. A column with no name of its own has its number, from 1."""
    by_position: bool = field(default=False, repr=False, compare=False)
    """Whether neither a header nor `--columns` said which column is which."""


@dataclass(frozen=True)
class BadRow:
    """A row that cannot be read, in a source whose other rows can."""

    message: str
    """Its place, the cause and the remedy."""
    stored: Mapping[str, Any] = field(default_factory=dict)
    """Its columns, if they can be told apart."""


TEXT = Shape("text", (Column("text", ("sentence", "content", "document", "input", "body", "passage", "review")),))
