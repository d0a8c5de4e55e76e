"""Continues sequences with a graph that takes their past as an input. The keys and values lie in pages of one pool.

Any sequences can share a step without being moved, and memory follows the tokens held.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from taskzoo import Decoder, Feed, Floats, HostLogits, Ints, Logits
from taskzoo.decoder import CHUNK_TOKENS

PAGE_TOKENS = 64
_FIRST_PAGES = 32


class Move(NamedTuple):
    """The keys and values of `size` adjacent tokens go to a place in the pool."""

    place: int
    source: int
    size: int


class PooledGraph(Protocol):
    """A graph and the pool that it reads. Place 0 holds zeros, for padding."""

    max_batch: int

    def grow(self, places: int) -> None:
        """Enlarge the pool, keeping what it holds."""

    def copy(self, moves: Sequence[Move]) -> None:
        """Each source is another place."""

    def run(self, feed: Mapping[str, Ints], moves: Sequence[Move]) -> Floats:
        """The logits at `positions`. Each source is a new token, counted as `positions` are."""


class PagedDecoder(Decoder):
    """Feeds of one token share a run. Longer ones go a sequence at a time."""

    def __init__(self, graph: PooledGraph, round_up: Callable[[int, int], int] = lambda size, least: size) -> None:
        """`round_up(size, least)` pads a size, for a graph that gains by seeing few shapes."""
        super().__init__()
        self._graph, self._round_up = graph, round_up
        self._numbers = count()
        self._pages: dict[int, list[int]] = {}
        self._lengths: dict[int, int] = {}
        self._page_count = _FIRST_PAGES
        self._free = list(range(_FIRST_PAGES - 1, 0, -1))
        graph.grow(_FIRST_PAGES * PAGE_TOKENS)

    def open(self, capacity: int) -> int:
        sequence = next(self._numbers)
        self._pages[sequence], self._lengths[sequence] = [], 0
        return sequence

    def fork(self, sequence: int, length: int, capacity: int) -> int:
        twin = self.open(capacity)
        try:
            self._reserve(twin, length)
            pairs = zip(self._pages[twin], self._pages[sequence], strict=False)
            self._graph.copy([Move(new * PAGE_TOKENS, old * PAGE_TOKENS, PAGE_TOKENS) for new, old in pairs])
        except BaseException:
            self.close(twin)
            raise
        self._lengths[twin] = length
        return twin

    def truncate(self, sequence: int, length: int) -> None:
        self._lengths[sequence] = length

    def close(self, sequence: int) -> None:
        del self._lengths[sequence]
        self._free += self._pages.pop(sequence)

    def step(self, feeds: Sequence[Feed]) -> Logits:
        rows: dict[int, list[Floats]] = {feed.sequence: [] for feed in feeds}
        short = sorted((x for x in feeds if len(x.tokens) == 1), key=lambda feed: self._lengths[feed.sequence])
        size = self._graph.max_batch
        groups = [short[first : first + size] for first in range(0, len(short), size)]
        groups += [[piece] for feed in feeds if len(feed.tokens) > 1 for piece in _pieces(feed)]
        for group in groups:
            logits = iter(self._run(group))
            for feed in group:
                rows[feed.sequence] += [next(logits) for _ in range(feed.logits)]
        return HostLogits([row for feed in feeds for row in rows[feed.sequence]])

    def _run(self, feeds: Sequence[Feed]) -> Floats:
        """One sequence, or several with one token each."""
        size, most = len(feeds[0].tokens), self._graph.max_batch
        items, tokens = min(self._round_up(len(feeds), 1), most), min(self._round_up(size, 1), CHUNK_TOKENS)
        past = self._round_up(max(1, *(self._lengths[x.sequence] for x in feeds)) + tokens, PAGE_TOKENS) - tokens
        ids, position_ids = np.zeros((2, items, tokens), np.int64)
        places, mask = np.zeros((items, past), np.int64), np.ones((items, past + tokens), np.int64)
        positions: list[int] = []
        moves: list[Move] = []
        for row, (sequence, new, wanted) in enumerate(feeds):
            held = self._lengths[sequence]
            self._reserve(sequence, held + size)
            own = (np.array(self._pages[sequence])[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
            ids[row, :size], position_ids[row, :size] = new, np.arange(held, held + size)
            places[row, past - held :] = own[:held]
            positions += range(row * tokens + size - wanted, row * tokens + size)
            cuts = [held, *range(held - held % PAGE_TOKENS + PAGE_TOKENS, held + size, PAGE_TOKENS), held + size]
            moves += [Move(int(own[a]), row * tokens + a - held, b - a) for a, b in pairwise(cuts)]
        mask[:, :past] = places > 0
        chosen = np.zeros(min(self._round_up(max(1, len(positions)), 1), items * tokens), np.int64)
        chosen[: len(positions)] = positions
        feed = {"input_ids": ids, "position_ids": position_ids, "attention_mask": mask, "positions": chosen}
        logits = self._graph.run({**feed, "past": places}, moves)
        for each in feeds:
            self._lengths[each.sequence] += size
        return logits

    def _reserve(self, sequence: int, length: int) -> None:
        pages = self._pages[sequence]
        while len(pages) * PAGE_TOKENS < length:
            if not self._free:
                self._graph.grow(2 * self._page_count * PAGE_TOKENS)
                self._free = list(range(2 * self._page_count - 1, self._page_count - 1, -1))
                self._page_count *= 2
            pages.append(self._free.pop())


def _pieces(feed: Feed) -> Iterator[Feed]:
    for first in range(0, len(feed.tokens), CHUNK_TOKENS):
        tokens = feed.tokens[first : first + CHUNK_TOKENS]
        later = len(feed.tokens) - first - len(tokens)
        yield Feed(feed.sequence, tokens, min(len(tokens), max(0, feed.logits - later)))
