"""Rows as padded batches with an attention mask."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from taskzoo.rows import Ints, Rows


def like_lengths(lengths: Ints, most_items: Callable[[int], int], small_tokens: int) -> Iterator[Ints]:
    """Groups of rows, longest first. `most_items` limits a group by its longest row, which always gets in.

    A group takes no row that would be a quarter padding, unless it is so small that a further run would cost more.
    """
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest = max(1, int(lengths[order[0]]))
        fitting = order[: max(1, most_items(longest))]
        count = max(1, int((4 * lengths[fitting] > 3 * longest).sum()), min(len(fitting), small_tokens // longest))
        yield order[:count]
        order = order[count:]


def within_tokens(lengths: Sequence[int] | Ints, most_tokens: int, small_tokens: int = 64) -> Iterator[Ints]:
    """`like_lengths`, with each group padded to at most `most_tokens`."""
    return like_lengths(np.asarray(lengths, np.int64), lambda longest: most_tokens // longest, small_tokens)


def padded(rows: Rows, items: int, tokens: int) -> tuple[dict[str, Ints], Ints]:
    """A feed of (items, tokens), and where each of the rows' tokens lies in it when it is flattened."""
    index = np.repeat(np.arange(len(rows)) * tokens, rows.lengths) + rows.places
    feed = {}
    for name, values in {**rows.tokens, "attention_mask": np.ones_like(index)}.items():
        feed[name] = np.zeros((items, tokens), np.int64)
        feed[name].ravel()[index] = values
    # Rows that only fill the batch get one token each, since attention over none is not a number.
    feed["attention_mask"][len(rows) :, 0] = 1
    return feed, index
