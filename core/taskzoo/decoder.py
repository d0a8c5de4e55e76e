"""The contract of engines that continue sequences of tokens. Such an engine owns the KV cache."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from taskzoo.rows import Floats, Ints, Rows, check_finite

CHUNK_TOKENS = 256
"""A prompt is fed in pieces of about this size, which bounds a step's memory and how long it delays others."""


class Feed(NamedTuple):
    """One sequence's part in a step."""

    sequence: int
    tokens: Sequence[int]
    """One or more, to follow those that the sequence holds."""
    logits: int
    """How many of the last of these tokens need the logits of the token after them."""


class Logits(Protocol):
    """What a step gives: a row for each position asked for, in the order of the feeds.

    Most callers need only a few values of a row, so an engine on an accelerator can leave the rest there.
    Reading a row that holds NaN raises ModelError.
    """

    @property
    def width(self) -> int:
        """The size of the vocabulary."""

    def top(self, row: int, count: int) -> tuple[Ints, Floats]:
        """The ids of a row's `count` largest logits, in the order of the ids, and those logits."""

    def whole(self, row: int) -> Floats:
        """(vocabulary,), which the caller may change."""


class HostLogits:
    """`Logits` in memory: an array of (rows, vocabulary), or a list of such rows."""

    def __init__(self, values: Floats | Sequence[Floats]) -> None:
        self._values = values

    @property
    def width(self) -> int:
        return len(self._values[0])

    def top(self, row: int, count: int) -> tuple[Ints, Floats]:
        values = self._values[row]
        # Both count NaN as the largest value, so checking the chosen ones checks the row.
        if count == 1:
            ids = values.argmax(0, keepdims=True)
        else:
            ids = np.flatnonzero(~(values < np.partition(values, -min(count, self.width))[-min(count, self.width)]))
        return ids, check_finite(values[ids])

    def whole(self, row: int) -> Floats:
        return check_finite(self._values[row].copy())


class Decoder(ABC):
    """An engine for a causal network. Whoever calls its methods, `run` aside, holds its `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    @abstractmethod
    def open(self, capacity: int) -> int:
        """A new, empty sequence that will never hold more than `capacity` tokens."""

    @abstractmethod
    def fork(self, sequence: int, length: int, capacity: int) -> int:
        """A new sequence that holds the first `length` tokens of another."""

    @abstractmethod
    def truncate(self, sequence: int, length: int) -> None:
        """Forget all but the first `length` tokens."""

    @abstractmethod
    def close(self, sequence: int) -> None:
        """Free a sequence's cache."""

    @abstractmethod
    def step(self, feeds: Sequence[Feed]) -> Logits:
        """Add tokens to one or more different sequences. One sequence's numbers do not depend on the others."""

    def run(self, rows: Rows) -> Floats:
        """`Engine.run`: the logits at `rows.positions`."""
        assert rows.positions is not None, "rows for a decoder need Rows.at(positions)"
        found: dict[int, Floats] = {}
        chosen, tokens = np.unique(rows.positions), rows.tokens["input_ids"]
        with self.lock:
            for start, end in zip(rows.starts.tolist(), (rows.starts + rows.lengths).tolist(), strict=True):
                sequence = self.open(end - start)
                try:
                    for low in range(start, end, CHUNK_TOKENS):
                        high = min(low + CHUNK_TOKENS, end)
                        wanted = chosen[slice(*np.searchsorted(chosen, (low, high)))].tolist()
                        first = min(wanted, default=high)
                        logits = self.step([Feed(sequence, tokens[low:high].tolist(), high - first)])
                        found.update((position, logits.whole(position - first)) for position in wanted)
                finally:
                    self.close(sequence)
        return np.stack([found[position] for position in rows.positions.tolist()])
