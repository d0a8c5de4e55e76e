"""Holding part of the data out, for any task and without copying it: each example goes by the hash of a key."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from taskzoo.data import Data, Record, Shape

FEWEST, MOST = 10, 10_000
"""Held-out examples. Fewer could not tell two checkpoints apart, and more only cost time."""
_SHOWN = 2_000


@dataclass(frozen=True)
class Side(Data):
    """The examples of some data whose key is admitted. A record's key is its first text."""

    admits: Callable[[str], bool] = field(repr=False, kw_only=True)
    # A small side that is scored again and again should not cost a pass over the whole each time.
    remembered: dict[Any, list[Record]] | None = field(default=None, repr=False, compare=False, kw_only=True)

    def records(self, *shapes: Shape) -> Iterator[Record]:
        admitted = (record for record in whole(self).records(*shapes) if self.admits(_key(record)))
        if self.remembered is None:
            return admitted
        asked = (self.sources, tuple(self.columns.items()), shapes)
        if asked not in self.remembered:
            self.remembered[asked] = list(admitted)
        return iter(self.remembered[asked])


def whole(data: Data) -> Data:
    """Both sides, for a reader that has a key of its own and asks `keeps` about each example."""
    return Data(**_values(data))


def keeps(data: Data, key: str) -> bool:
    """Whether an example belongs to `data`. Examples that share a key, such as a context, stay on one side."""
    return not isinstance(data, Side) or data.admits(key)


class Census:
    """Counts examples as they are read through `data`, which gives only the first few, so memory stays bounded."""

    def __init__(self, data: Data, seed: int) -> None:
        self._source, self._salt = data, seed.to_bytes(8)
        self._lowest: list[int] = []
        self._counts: Counter[int] = Counter()
        self.examples = 0
        self.data = Side(**_values(data), admits=self._count)

    def split(self, share: float) -> tuple[Data, Data, int] | None:
        """What to train on, what to score on, and the size of the latter. None if that would be too small."""
        wanted, size, held = min(round(share * self.examples), MOST), 0, set()
        for digest, count in sorted(self._counts.items()):
            if size < wanted and size + count <= 1.5 * wanted:
                held.add(digest)
                size += count
        if size < FEWEST:
            return None
        values = _values(self._source)
        return (
            Side(**values, admits=lambda key: self._hash(key) not in held),
            Side(**values, admits=lambda key: self._hash(key) in held, remembered={}),
            size,
        )

    def _count(self, key: str) -> bool:
        self.examples += 1
        digest = self._hash(key)
        if digest not in self._counts:
            heapq.heappush(self._lowest, -digest)
        self._counts[digest] += 1
        if len(self._lowest) > MOST:
            del self._counts[-heapq.heappop(self._lowest)]
        return self.examples <= _SHOWN

    def _hash(self, key: str) -> int:
        text = key.strip().encode(errors="surrogatepass")
        return int.from_bytes(hashlib.blake2b(text, digest_size=8, salt=self._salt).digest())


def _values(data: Data) -> dict[str, Any]:
    return {each.name: getattr(data, each.name) for each in fields(Data)}


def _key(record: Record) -> str:
    return str(next(iter(record.values.values()), ""))
