"""Cuts a stream into pieces of bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def chunked(items: Iterable[T], most: int, most_chars: int, chars: Callable[[T], int]) -> Iterator[list[T]]:
    """Lists of `most` items. One ends sooner, with the item that takes it past `most_chars`."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += chars(item)
        if len(chunk) == most or size > most_chars:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
