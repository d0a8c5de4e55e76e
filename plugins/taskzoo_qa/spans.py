"""From start and end logits to the best distinct answers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from taskzoo.words import Words, word_spans


@dataclass(frozen=True)
class Answer:
    text: str
    """Empty for "no answer"."""
    start: int
    end: int
    score: float
    """The probability of its start times that of its end, among all of the context's tokens and "no answer"."""


def best_answers(reading: Mapping[str, Any], top_k: int, max_tokens: int, allow_no_answer: bool) -> list[Answer]:
    """`reading` has the `context`, its tokens' `offsets`, `groups` and `logits` (tokens, 2), and `none` (2,)."""
    context = reading["context"]
    logits = np.vstack([np.reshape(reading["logits"], (-1, 2)), reading["none"]]).astype(np.float64)
    logits -= np.logaddexp.reduce(logits)
    words = Words.of(word_spans(context), reading["offsets"], reading["groups"])
    found = {"": Answer("", 0, 0, float(np.exp(logits[-1].sum())))} if allow_no_answer else {}
    for first, last, score in _spans(words, logits, max_tokens):
        start, end = int(words.starts[first]), int(words.ends[last])
        found.setdefault(context[start:end], Answer(context[start:end], start, end, float(np.exp(score))))
        if len(found) == top_k + allow_no_answer:
            break
    return sorted(found.values(), key=lambda answer: -answer.score)[:top_k]


def _spans(words: Words, logits: Any, max_tokens: int) -> Iterator[tuple[int, int, float]]:
    """First word, last word and score of every span, best first. One word is a span however many tokens it has."""
    if not len(words):
        return
    # A word scores as its best piece. The odd results lie between words.
    edges = np.column_stack([words.first_tokens, words.last_tokens + 1]).ravel()
    starts, ends = np.maximum.reduceat(logits, edges)[::2].T
    width = min(max_tokens, len(words))
    # Row i, column j is the span from word i to word i + j, so memory is linear in the context.
    scores = starts[:, None] + sliding_window_view(np.append(ends, np.full(width - 1, -np.inf)), width)
    longest = np.searchsorted(words.last_tokens, words.first_tokens + max_tokens) - np.arange(len(words))
    scores[np.arange(width) >= np.maximum(longest, 1)[:, None]] = -np.inf
    flat = scores.ravel()
    best = int(flat.argmax())
    yield best // width, best // width + best % width, flat[best]
    # Most callers have stopped by now, and are spared the sort.
    for index in np.argsort(-flat, kind="stable")[1 : np.isfinite(flat).sum()]:
        yield index // width, index // width + index % width, flat[index]
