"""Tokenised examples on disk, and their order in each epoch. Memory does not grow with their number."""

import marshal
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from taskzoo.data.chunks import chunked

T = TypeVar("T")

_ENTRY = struct.Struct("qqq")
"""An example's place in the file, its size there, and its tokens."""
_BATCHES_SORTED = 50
_INDEXES_AT_ONCE = 4096
_CHARS_AT_ONCE = 2**20


class Store:
    """A sequence of examples, whose arrays come back as lists."""

    def __init__(self, values: IO[bytes], entries: IO[bytes], examples: Iterable[Mapping[str, Any]]) -> None:
        self._values, self._entries, self._count, self.tokens = values, entries, 0, 0
        place = 0
        for example in examples:
            size = values.write(
                marshal.dumps({k: x.tolist() if hasattr(x, "tolist") else x for k, x in example.items()})
            )
            entries.write(_ENTRY.pack(place, size, len(example["input_ids"])))
            place += size
            self._count += 1
            self.tokens += len(example["input_ids"])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        place, size, _ = self._entry(index)
        self._values.seek(place)
        return marshal.loads(self._values.read(size))

    def length(self, index: int) -> int:
        return self._entry(index)[2]

    def _entry(self, index: int) -> tuple[int, ...]:
        if not 0 <= index < self._count:
            raise IndexError(index)
        self._entries.seek(index * _ENTRY.size)
        return _ENTRY.unpack(self._entries.read(_ENTRY.size))


@contextmanager
def stored(examples: Iterable[Mapping[str, Any]], folder: Path | None) -> Iterator[Store]:
    with tempfile.TemporaryFile(dir=folder) as values, tempfile.TemporaryFile(dir=folder) as entries:
        yield Store(values, entries, examples)


def chunks(items: Iterable[T], size: int = 1024) -> Iterator[list[T]]:
    """Enough texts at once to keep a tokenizer's threads busy."""
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk


def text_chunks(texts: Iterable[str], size: int = 1024) -> Iterator[list[str]]:
    """Fewer where they are long, as a tokenizer holds about 100 bytes for each token."""
    return chunked(texts, size, _CHARS_AT_ONCE, len)


def blocks(pieces: Iterable[list[int]], size: int, overlap: int = 0) -> Iterator[list[int]]:
    """The pieces end to end, in blocks of at most `size` that each share `overlap` with the one before."""
    held: list[int] = []
    for piece in pieces:
        held += piece
        start = 0
        while len(held) - start > size:
            yield held[start : start + size]
            start += size - overlap
        del held[:start]
    if held:
        yield held


def shuffled(count: int, *seed: int) -> Iterator[int]:
    """A permutation of range(count) that is never held: a Feistel network's, without the values past the end."""
    half = max((count - 1).bit_length() + 1, 8) // 2
    keys = np.random.SeedSequence(seed).generate_state(6, np.uint64)
    for first in range(0, 4**half, _INDEXES_AT_ONCE):
        left, right = np.divmod(np.arange(first, min(first + _INDEXES_AT_ONCE, 4**half), dtype=np.uint64), 2**half)
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (64 - half))
        values = (left << half) | right
        yield from values[values < count].tolist()


def by_length(order: Iterator[int], length: Callable[[int], int], batch_size: int, *seed: int) -> Iterator[int]:
    """The same indexes, with examples of like length in each batch."""
    generator = np.random.default_rng(seed)
    for window in chunks(order, _BATCHES_SORTED * batch_size):
        full = len(window) // batch_size
        ranked = sorted(window[: full * batch_size], key=length)
        for batch in generator.permutation(full):
            yield from ranked[batch * batch_size : (batch + 1) * batch_size]
        yield from window[full * batch_size :]
