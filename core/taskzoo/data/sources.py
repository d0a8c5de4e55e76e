"""Where data comes from, and which reader each source gets."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from taskzoo.data.arrow import HUB_PREFIX, hub_rows, parquet_rows
from taskzoo.data.delimited import delimited_records
from taskzoo.data.files import STDIN, name_of, open_text, placed_lines, reading, split_sheet, suffix_of, warn_once
from taskzoo.data.json_files import json_document, json_items, json_lines
from taskzoo.data.matching import Wanted
from taskzoo.data.objects import object_records
from taskzoo.data.shapes import BadRow, Record, Shape
from taskzoo.data.values import show
from taskzoo.data.workbooks import workbook_records
from taskzoo.errors import DataError

_HEAD_CHARS = 65_536
_TEXT_SUFFIXES = (".txt", ".text")
_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata")
"""What Spark and Dask write beside their shards."""
_TABLE_READERS = {".csv": delimited_records, ".tsv": delimited_records, ".xlsx": workbook_records}
CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers")
_OBJECT_READERS = {".jsonl": json_lines, ".ndjson": json_lines, ".json": json_items}


@dataclass(frozen=True)
class Data:
    """Files, folders, "-" for standard input, or hf:REPO[:CONFIG]:SPLIT. Nothing is read until it is asked for.

    `columns` maps a `Column.name` to a header or to a column number, counted from 1. For a label stored as a number,
    "NAME.names" maps to the names of 0, 1 and so on, parted by "/".
    """

    sources: tuple[str, ...]
    columns: Mapping[str, str] = field(default_factory=dict)
    # A file that the user named is plain text by default; one that merely lay in a folder is not.
    _from_folder: bool = field(default=False, repr=False, compare=False, kw_only=True)

    @classmethod
    def of(
        cls,
        data: "Data | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]",
        columns: Mapping[str, str] | None = None,
    ) -> "Data":
        if isinstance(data, Data):
            return replace(data, columns={**data.columns, **columns}) if columns else data
        sources = [data] if isinstance(data, str) or not isinstance(data, Iterable) else list(data)
        if others := [each for each in sources if not isinstance(each, str | os.PathLike)]:
            raise DataError(
                f"Data is named by its path, and {show(others[0])} is none. Save it as a file, and name that."
            )
        # Not Path.expanduser, which would also rewrite ./- and hf: names.
        return cls(tuple(map(os.path.expanduser, sources)), dict(columns or {}))

    def split(self) -> list["Data"]:
        """One Data for each file or hf: source. Folders are expanded in sorted order, without hidden entries."""
        if not self.sources or not all(self.sources):
            raise DataError("No data was given. Name a file, a folder or an hf: data set.")
        parts = []
        for source in self.sources:
            one = replace(self, sources=(source,))
            with reading(source):
                if one.path is None or not stat.S_ISDIR(one.path.stat().st_mode):
                    parts.append(one)
                elif files := list(_files_in(one.path)):
                    parts += [replace(self, sources=(str(file),), _from_folder=True) for file in files]
                else:
                    raise DataError(f"The folder {source} holds no files. Name one that holds the data.")
        return parts

    @property
    def suffix(self) -> str:
        """Of a single source: in lower case, without .gz, and "" for hf: and standard input."""
        source = self._only(self.sources)
        return "" if source.startswith(HUB_PREFIX) else suffix_of(source)

    @property
    def path(self) -> Path | None:
        """Of a single source: its file or folder, without a sheet's name. None for hf: and standard input."""
        source = self._only(self.sources)
        return None if source == STDIN or source.startswith(HUB_PREFIX) else Path(split_sheet(source)[0])

    def digest(self) -> str:
        """Of a single file: it changes with the content and the sheet, and not with the place. Of hf:, its name."""
        source = self._only(self.sources)
        if self.path is None:
            return source
        with reading(source), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() + split_sheet(source)[1]

    def records(self, *shapes: Shape) -> Iterator[Record]:
        """Every record of every source, as a stream. For each source, the first shape that fits wins."""
        wanted = Wanted.of(shapes, self.columns)
        texts = {x.name for shape in shapes for x in shape.columns if x.kind == "text" and x.required}
        # The readers are made first, so that a missing or unknown file is reported before any work is done.
        for source, records in [(part.sources[0], part._reader(wanted)) for part in self.split()]:
            record, blank, first_blank = None, 0, ""
            for record in records:
                if isinstance(record, BadRow):
                    raise DataError(record.message)
                for name, value in record.values.items():
                    if name in texts and isinstance(value, str) and (not value or value.isspace()):
                        blank, first_blank = blank + 1, first_blank or f"{record.place}: {name} is empty"
                yield record
            if record is None:
                raise DataError(f"{name_of(source)} holds no records. Add some, or leave it out.")
            if blank:  # the sign of a wrong column, of merged cells, or of a row of units
                warn_once(f"{first_blank}. Such texts ({blank:,}) are used as they are.")

    def rows(self, *shapes: Shape) -> Iterator[Record | BadRow]:
        """As `records`, but it goes on past a bad row, and a source may be empty."""
        wanted = Wanted.of(shapes, self.columns)
        return chain.from_iterable([part._reader(wanted) for part in self.split()])

    def lines(self) -> Iterator[tuple[str, str]]:
        """(place, line without its ending) for every line, blank ones included: for a plugin's own formats."""
        for part in self.split():
            source, blank = part._file(), True
            for place, line in placed_lines(source):
                blank = blank and not line.strip()
                yield place, line
            if blank:
                raise DataError(f"{name_of(source)} is empty. Add some data, or leave it out.")

    def head(self) -> str:
        """The first characters of a single file, by which a plugin can tell its formats apart."""
        with open_text(self._only([part._file() for part in self.split()])) as text:
            return text.read(_HEAD_CHARS)

    def document(self) -> Any:
        """A single JSON file, parsed whole: for a plugin's own formats."""
        return json_document(self._only([part._file() for part in self.split()]))

    def _only(self, sources: Sequence[str]) -> str:
        if len(sources) != 1:
            raise DataError(f"One file is needed here, but {', '.join(self.sources)} gives {len(sources)}. Name one.")
        return sources[0]

    def _file(self) -> str:
        if self.sources[0].startswith(HUB_PREFIX):
            raise DataError(f"{self.sources[0]} is a data set, but a file is needed here. Name a file.")
        return self.sources[0]

    def _reader(self, wanted: Wanted) -> Iterator[Record | BadRow]:
        source, suffix = self.sources[0], self.suffix
        if source.startswith(HUB_PREFIX):
            return object_records(*hub_rows(source), wanted)
        if suffix == ".parquet":
            return object_records(*parquet_rows(source), wanted)
        if suffix in _OBJECT_READERS:
            return object_records(_OBJECT_READERS[suffix](source), {}, wanted)
        if suffix in _TABLE_READERS:
            return _TABLE_READERS[suffix](source, wanted)
        if suffix in _OTHER_SPREADSHEETS:
            raise DataError(f"{source} is a kind of spreadsheet that is not read. Save it as .xlsx or as CSV UTF-8.")
        if suffix in CONLL_SUFFIXES:
            raise DataError(f"{source} has a word and its tags on each line, not a text. Give one text a line.")
        if self._from_folder and suffix not in _TEXT_SUFFIXES:
            known = ", ".join((*_TEXT_SUFFIXES, *_TABLE_READERS, *_OBJECT_READERS, ".parquet"))
            raise DataError(f"{source} is of no known type ({known}). Move it out of the folder, or name the files.")
        layout = wanted.single_text(name_of(source))
        if self.columns:
            warn_once(f"{name_of(source)} is read as one text a line, so --columns does not apply to it.")
        shape, name = layout.shape.name, layout.fields[0].column.name
        lines = ((place, {name: line}) for place, line in placed_lines(source) if line.strip())
        return (Record(shape, values, place, values) for place, values in lines)


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        # Excel keeps ~$book.xlsx beside a workbook that is open.
        if not path.name.startswith((".", "~$")) and path.name not in _MARKERS:
            yield from _files_in(path) if path.is_dir() else [path]
