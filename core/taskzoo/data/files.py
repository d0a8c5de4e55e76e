"""Opens files and standard input as bytes, text or lines."""

import gzip
import io
import logging
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, TextIO

from taskzoo.errors import DataError

STDIN = "-"
MAX_CHARS = 32_000_000
"""The longest line, field or JSON item: ten times a long novel."""

_SHEET = re.compile(r"(.*\.xlsx(?:\.gz)?):([^:/\\]+)", re.IGNORECASE)


@cache
def warn_once(message: str) -> None:
    """Of something doubtful in the data, which a command may read several times."""
    logging.getLogger("taskzoo").warning(message)


def name_of(source: str) -> str:
    return "standard input" if source == STDIN else source


def split_sheet(source: str) -> tuple[str, str]:
    """The path and the sheet of "book.xlsx:SHEET". Any other source has the sheet ""."""
    parts = _SHEET.fullmatch(source)
    return (parts[1], parts[2]) if parts else (source, "")


def suffix_of(source: str) -> str:
    return Path(split_sheet(source)[0].lower().removesuffix(".gz")).suffix


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Turn a failure to read `source` inside the block into a DataError."""
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 10].decode(errors="replace")
        raise DataError(
            f'{name_of(source)} is not UTF-8 text, at {near!r}. Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
        ) from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise DataError(f"{source} is not a whole gzip file ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise DataError(
            f"Cannot read {name_of(source)}: {error.strerror or error}. Check the path and its permissions."
        ) from None


@contextmanager
def open_bytes(source: str) -> Iterator[IO[bytes]]:
    opener: Any = gzip.open if source.lower().endswith(".gz") else open
    with reading(source):
        if source == STDIN:
            yield sys.stdin.buffer
        else:
            with opener(source, "rb") as stream:
                yield stream


@contextmanager
def open_text(source: str) -> Iterator[TextIO]:
    with open_bytes(source) as stream:
        text = io.TextIOWrapper(stream, encoding="utf-8-sig")
        try:
            yield text
        finally:
            if not text.closed:
                text.detach()  # Or collecting the wrapper would close standard input.


def read_lines(source: str) -> Iterator[str]:
    """Every line with its ending, which is always a line feed."""
    with open_text(source) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_CHARS + 1), ""), 1):
            if len(line) > MAX_CHARS:
                raise DataError(f"{name_of(source)}, line {number} is longer than {MAX_CHARS:,} characters. Split it.")
            # Where files were joined, each one's byte-order mark clings to the start of its first line.
            yield line[1:] if line[0] == "\ufeff" and line[1:2].strip() else line


def placed_lines(source: str) -> Iterator[tuple[str, str]]:
    """(place, line without its ending), blank lines included."""
    name = name_of(source)
    for number, line in enumerate(read_lines(source), 1):
        yield f"{name}, line {number}", line.removesuffix("\n")
