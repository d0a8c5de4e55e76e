"""Token sequences without padding, and the batches that engines make of them."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from taskzoo.errors import ModelError

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]

Axis = Literal["item", "token", "position"]
"""What the first axis of a network's output counts: rows, all tokens, or the chosen positions."""


def flat(pieces: Iterable[Sequence[int]]) -> Ints:
    """Lists of whole numbers, end to end. struct reads them faster than numpy does."""
    joined: list[int] = []
    for piece in pieces:
        joined.extend(piece)
    values = np.empty(len(joined), np.int64)
    struct.Struct(f"{len(joined)}q").pack_into(values.data, 0, *joined)
    return values


@dataclass(frozen=True)
class Rows:
    """Token sequences laid end to end. A row is what the network sees at once: a text, a pair or a window."""

    lengths: Ints
    """(rows,)"""
    tokens: Mapping[str, Ints]
    """Name to (total tokens,): `input_ids`, `token_type_ids`, and any extra input of the head."""
    positions: Ints | None = None
    """For the "position" axis: the indexes, into the total tokens, at which the head runs."""

    @classmethod
    def of(cls, input_ids: Sequence[Sequence[int]], token_type_ids: Sequence[Sequence[int]] | None = None) -> Self:
        lengths = np.fromiter(map(len, input_ids), np.int64, len(input_ids))
        ids = flat(input_ids)
        types = np.zeros_like(ids) if token_type_ids is None else flat(token_type_ids)
        return cls(lengths, {"input_ids": ids, "token_type_ids": types})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Several calls' rows as those of one. Its output is theirs, end to end."""
        names = [name for name in parts[0].tokens if all(name in part.tokens for part in parts)]
        tokens = {name: np.concatenate([part.tokens[name] for part in parts]) for name in names}
        positions, start = [], 0
        for part in parts:
            if part.positions is not None:
                positions.append(part.positions + start)
            start += len(part.tokens["input_ids"])
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(lengths, tokens, np.concatenate(positions) if positions else None)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> Ints:
        """(rows,): the index of each row's first token."""
        ends: Ints = self.lengths.cumsum()
        return ends - self.lengths

    @property
    def places(self) -> Ints:
        """(total tokens,): each token's place in its own row."""
        return np.arange(int(self.lengths.sum()), dtype=np.int64) - np.repeat(self.starts, self.lengths)

    def at(self, positions: Ints) -> Self:
        return replace(self, positions=positions)

    def with_tokens(self, **extras: Ints) -> Self:
        return replace(self, tokens={**self.tokens, **extras})

    def take(self, members: Ints, axis: Axis) -> tuple[Self, Ints]:
        """Some of the rows, in the order given, and where their output belongs on the first axis of the whole."""
        lengths = self.lengths[members]
        index = np.arange(lengths.sum()) + (self.starts[members] - lengths.cumsum() + lengths).repeat(lengths)
        part = type(self)(lengths, {name: values[index] for name, values in self.tokens.items()})
        if axis != "position":
            return part, members if axis == "item" else index
        assert self.positions is not None, "rows for a 'position' network need Rows.at(positions)"
        owners = np.searchsorted(self.starts, self.positions, "right") - 1
        new_starts = np.full(len(self), -1)
        new_starts[members] = part.starts
        chosen = np.flatnonzero(new_starts[owners] >= 0)
        return part.at((self.positions - self.starts[owners] + new_starts[owners])[chosen]), chosen

    def output_size(self, axis: Axis) -> int:
        if axis == "position":
            assert self.positions is not None, "rows for a 'position' network need Rows.at(positions)"
            return len(self.positions)
        return len(self) if axis == "item" else int(self.lengths.sum())


@dataclass(frozen=True)
class Batch:
    feed: dict[str, Ints]
    """Name to (items, tokens); for the "position" axis also `positions`, indexes into the flattened batch."""
    destination: Ints
    """Where the batch's output belongs on the first axis of the whole output."""


def equal_length_batches(rows: Rows, axis: Axis, max_batch_tokens: int) -> Iterator[Batch]:
    """Batch rows of equal length together, longest first.

    With no padding there is no wasted work and no mask, and a row's numbers cannot depend on its neighbours.
    """
    # Once they are in order, a batch is a slice.
    rows, destination = rows.take(np.argsort(-rows.lengths, kind="stable"), axis)
    shapes, bounds = [], [0]
    for length, run in groupby(rows.lengths.tolist()):
        count, most = len(list(run)), max(1, max_batch_tokens // length)
        for first in range(0, count, most):
            shapes.append((min(most, count - first), length))
            bounds.append(bounds[-1] + shapes[-1][0] * length)
    cuts = bounds if axis == "token" else [0, *accumulate(items for items, _ in shapes)]
    if (positions := rows.positions) is not None:
        order = positions.argsort(kind="stable")
        positions, destination = positions[order], destination[order]
        cuts = positions.searchsorted(bounds).tolist()
    for shape, (start, stop), (first, last) in zip(shapes, pairwise(bounds), pairwise(cuts), strict=True):
        if first < last:
            feed = {name: values[start:stop].reshape(shape) for name, values in rows.tokens.items()}
            if positions is not None:
                feed["positions"] = positions[first:last] - start
            yield Batch(feed, destination[first:last])


def assemble(rows: Rows, axis: Axis, parts: Iterator[tuple[Ints, Floats]]) -> Floats:
    """Put each batch's (destination, output) in its place."""
    destination, output = next(parts)
    whole = np.empty((rows.output_size(axis), *output.shape[1:]), np.float32)
    whole[destination] = output
    for destination, output in parts:
        whole[destination] = output
    return whole


def check_finite(values: Floats) -> Floats:
    """Return a network's output, unless it holds NaN or infinity."""
    if not np.isfinite(values).all():
        raise ModelError("The model's output is NaN or infinite. Its weights are damaged or overflowed.")
    return values
