"""A job's input files, and the parts into which they are cut."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taskzoo import Data, DataError, OutputError, Record, Shape
from taskzoo.data import BadRow
from taskzoo.data.chunks import chunked
from taskzoo.streaming import check_apart
from taskzoo.task import input_of
from taskzoo_serving.bulk.outputs import Columns, note_columns, output_suffix

_PART_CHARS = 200_000
"""With long texts, parts end here, so that each takes about as long as any other."""


@dataclass(frozen=True)
class Shard:
    """One input file."""

    data: Data
    name: str
    """Of its output, relative to the output folder."""
    digest: str

    @property
    def source(self) -> str:
        return self.data.sources[0]


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a shard: the unit of work, and of what a kill can lose."""

    shard: str
    number: int
    inputs: dict[int, tuple[str, Any]]
    """The place and the input of each row that could be read, by its index in the part."""
    errors: dict[int, str]
    """Why each of the others could not."""


@dataclass(frozen=True)
class Survey:
    """What one reading of a shard shows, before any work is spent on it."""

    sizes: list[int]
    """The rows in each part."""
    columns: Columns
    unreadable: str | None
    """The first row's error, if every row has one."""


@dataclass(frozen=True)
class Cutter:
    """Cuts a shard in the same places every time, whichever process reads it."""

    shapes: tuple[Shape, ...]
    part_rows: int

    def survey(self, shard: Shard) -> Survey:
        sizes, readable, error = [], False, None
        columns: Columns = {}
        for rows in self._cut(shard):
            sizes.append(len(rows))
            readable = readable or any(isinstance(row, Record) for row in rows)
            error = error or (rows[0].message if isinstance(rows[0], BadRow) else None)
            note_columns(columns, shard.data, rows)
        return Survey(sizes, columns, None if readable else error)

    def parts(self, shard: Shard, numbers: Container[int]) -> Iterator[Part]:
        for number, rows in enumerate(self._cut(shard)):
            if number in numbers:
                inputs = {at: (row.place, input_of(row)) for at, row in enumerate(rows) if isinstance(row, Record)}
                errors = {at: row.message for at, row in enumerate(rows) if isinstance(row, BadRow)}
                yield Part(shard.name, number, inputs, errors)

    def _cut(self, shard: Shard) -> Iterator[list[Record | BadRow]]:
        def chars(row: Record | BadRow) -> int:
            return len(str(input_of(row))) if isinstance(row, Record) else 0

        return chunked(shard.data.rows(*self.shapes), self.part_rows, _PART_CHARS, chars)


def find_shards(data: Data, output: Path, output_format: str | None) -> list[Shard]:
    check_apart(data, output)
    shards: dict[str, Shard] = {}
    for given in (Data((source,), data.columns) for source in data.sources):
        for part in given.split():
            root, path = given.path, part.path
            if not (root and path and path.is_file()):
                raise DataError(
                    f"{part.sources[0]} is not a file, and a job that resumes must read its input again. "
                    "Save it as a file, or name a file as --output."
                )
            relative = path.relative_to(root if root.is_dir() else root.parent)
            relative = relative.with_suffix("") if relative.suffix.lower() == ".gz" else relative
            name = relative.with_suffix(output_suffix(part.suffix, output_format)).as_posix()
            # Many file systems ignore letter case.
            if other := shards.get(name.casefold()):
                raise OutputError(
                    f"{other.source} and {path} would both be written to {output / name}. "
                    "Rename one, or run them as two jobs."
                )
            shards[name.casefold()] = Shard(part, name, part.digest())
    return list(shards.values())


def check_columns(shard: Shard, survey: Survey, added: Sequence[str]) -> None:
    if taken := [name for name in added if name in survey.columns]:
        raise DataError(
            f"{shard.source} already has a column '{taken[0]}'. Give the new ones another name with --result-column."
        )
