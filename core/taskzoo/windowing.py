"""Texts of any length as overlapping windows, with one output for each token all the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskzoo.rows import Ints, Rows
from taskzoo.text import TextEncoder, windows


def overlap_of(size: int) -> int:
    """The tokens that neighbouring windows of `size` text tokens share. SQuAD's windows of 384 have 128 by custom."""
    return 128 if size >= 320 else size // 4


@dataclass(frozen=True)
class Window:
    """What one row holds."""

    text: int
    tokens: range
    """Of that text."""
    place: int
    """Where in the row the first of them stands."""


@dataclass(frozen=True)
class Windows:
    rows: Rows
    windows: list[Window]
    """One for each row."""
    owners: Ints
    """(all texts' tokens,): an index into the rows' tokens, to the copy that is farthest from a window's edge."""
    bounds: list[int]
    """(texts + 1,): where each text's tokens begin in `owners`."""

    @classmethod
    def of(
        cls, encoder: TextEncoder, texts: Sequence[Sequence[int]], prefixes: Sequence[Sequence[int]] | None = None
    ) -> "Windows":
        """From token ids. A text's prefix, such as a question, comes first in each of its rows, as in a pair."""
        template = encoder.single if prefixes is None else encoder.pair
        found, owners, bounds, row_start = [], [], [0], 0
        for index, ids in enumerate(texts):
            before = () if prefixes is None else (len(prefixes[index]),)
            fixed, place = template.special_count + sum(before), template.start(*before)
            size = encoder.max_length - fixed
            parts = windows(len(ids), size, overlap_of(size))
            edges = [0, *(part.start + overlap_of(size) // 2 for part in parts[1:]), len(ids)]
            for part, (first, stop) in zip(parts, pairwise(edges), strict=True):
                found.append(Window(index, part, place))
                owners.append(np.arange(first, stop) + (row_start + place - part.start))
                row_start += fixed + len(part)
            bounds.append(bounds[-1] + len(ids))
        columns = [[texts[each.text][each.tokens.start : each.tokens.stop] for each in found]]
        if prefixes is not None:
            columns.insert(0, [prefixes[each.text] for each in found])
        return cls(template.rows(*columns), found, np.concatenate(owners), bounds)

    def by_text(self, output: NDArray[Any]) -> list[NDArray[Any]]:
        """An output for every token of the rows, as (its tokens, ...) for each text."""
        return [output[self.owners[first:stop]] for first, stop in pairwise(self.bounds)]

    def at(self, tokens: Ints) -> Rows:
        """Only the rows that own these of all the texts' tokens, with the tokens as their positions."""
        positions = self.owners[tokens]
        used = np.unique(np.searchsorted(self.rows.starts, positions, "right") - 1)
        return self.rows.at(positions).take(used, "position")[0]
