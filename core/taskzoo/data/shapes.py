"""How a task describes the data it accepts, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Shape:
    """One layout that a task accepts, such as scored pairs. A file without a header has its columns in this order."""

    name: str
    columns: tuple[Column, ...]


@dataclass(frozen=True)
class Record:
    """One row: the name of the shape it fits, its values by column name, and a place such as "dev.csv, line 12"."""

    shape: str
    values: Mapping[str, Any]
    place: str


TEXT = Shape("text", (Column("text", ("sentence", "content", "document", "input", "body", "passage", "review")),))
