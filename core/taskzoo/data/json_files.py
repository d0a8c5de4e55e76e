"""Parses JSON Lines, JSON lists (an item at a time) and whole JSON documents."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from taskzoo.data.files import MAX_CHARS, name_of, open_text, placed_lines
from taskzoo.data.shapes import BadRow
from taskzoo.errors import DataError

_CHUNK_CHARS = 1 << 16
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()
_MEND = "Mend it, or copy the file again if it is cut short."


def _invalid(place: str, error: Exception, remedy: str) -> DataError:
    if isinstance(error, RecursionError):
        return DataError(f"{place}: the JSON is nested too deeply. Keep it under 500 levels.")
    return DataError(f"{place}: not valid JSON ({_cause(error)}). {remedy}")


def _cause(error: Exception) -> str:
    """Without the position, which counts from wherever the parse began."""
    return str(getattr(error, "msg", error)).removesuffix(" at").removesuffix(" starting")


def json_document(source: str) -> Any:
    with open_text(source) as text:
        content = text.read()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        where = f", line {error.lineno}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise _invalid(name_of(source) + where, error, _MEND) from None


def json_lines(source: str) -> Iterator[tuple[str, Any]]:
    for place, line in placed_lines(source):
        if line := line.strip():
            try:
                yield place, json.loads(line)
            except (ValueError, RecursionError) as error:
                remedy = "Write one whole object a line, or a list of them in a .json."
                yield place, BadRow(str(_invalid(place, error, remedy)))


def json_items(source: str) -> Iterator[tuple[str, Any]]:
    """The items of a list, or else JSON Lines, which pandas and datasets also save as .json."""
    with open_text(source) as text:
        window = _Window(text)
        if window.take("["):
            yield from _list_items(source, window)
            return
    yield from json_lines(source)


def _list_items(source: str, window: "_Window") -> Iterator[tuple[str, Any]]:
    number = 0
    try:
        while not window.take("]"):
            number += 1
            if number > 1 and not window.take(","):
                raise ValueError("Expecting ',' or ']'")
            yield f"{source}, item {number}", window.value()
        if window.peek():
            raise ValueError("More follows the end of the list")
    except (ValueError, RecursionError) as error:
        if isinstance(error, UnicodeDecodeError):
            raise
        raise _invalid(f"{source}, item {number}", error, _MEND) from None


class _Window:
    """The unread part of a JSON text, refilled on demand so that a long list is never held whole."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._at = text, "", 0

    def _refill(self) -> bool:
        rest = self._buffer[self._at :]
        # Doubling keeps the repeated parses of one long item linear in all.
        more = self._text.read(min(max(_CHUNK_CHARS, len(rest)), MAX_CHARS - len(rest)))
        self._buffer, self._at = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._buffer, self._at)
                return value
            except json.JSONDecodeError as error:
                if self._refill():
                    continue
                if len(self._buffer) < MAX_CHARS:
                    raise
                raise ValueError(f"{_cause(error)}, or the item is longer than {MAX_CHARS:,} characters") from None
