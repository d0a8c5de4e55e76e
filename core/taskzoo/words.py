"""Whole words over a tokenizer's pieces.

A tokenizer's own words will not do: SentencePiece takes "Oslo." for one word, and a line of Chinese for another.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from taskzoo.rows import Ints

Span = tuple[int, int]

_UNSPACED_SCRIPTS = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "BOPOMOFO"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
)


class _Kinds(dict[int, str]):
    """For `str.translate`: w joins its like in a word, m (a mark) joins anything before it, and x stands alone."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        category = unicodedata.category(char)
        if category[0] == "Z" or category == "Cc" or char in "\u200b\ufeff":
            kind = " "
        elif category[0] == "M" or category == "Cf":
            kind = "m"
        elif category[0] in "LN" and not unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS):
            kind = "w"
        else:
            kind = "x"
        self[code] = kind
        return kind


_KINDS = _Kinds()
_WORD = re.compile("w[wm]*|[xm]m*")


def word_spans(text: str) -> list[Span]:
    """Runs of letters and digits. Punctuation, and each character of a script without spaces, stands alone."""
    return [match.span() for match in _WORD.finditer(text.translate(_KINDS))]


@dataclass(frozen=True)
class Words:
    """The words that have tokens, each array (words,). Words that share a token are one."""

    starts: Ints
    ends: Ints
    first_tokens: Ints
    last_tokens: Ints

    def __len__(self) -> int:
        return len(self.starts)

    @classmethod
    def of(cls, spans: Sequence[Span], offsets: Sequence[Span], groups: Sequence[int | None]) -> "Words":
        """From the words' spans and, for each token, its span and the tokenizer's word id."""
        starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
        token_starts, token_ends = np.array(offsets, np.int64).reshape(-1, 2).T
        first = np.searchsorted(ends, token_starts, "right")
        last = np.searchsorted(starts, token_ends) - 1
        # A bare space that the tokenizer counts into the next word is that word's first piece, and so the one
        # that other libraries train to carry its label.
        for token in np.flatnonzero((last < first) & (first < len(starts))).tolist():
            if token + 1 < len(groups) and groups[token] == groups[token + 1] and last[token + 1] >= first[token]:
                last[token] = first[token]
        tokens = np.flatnonzero(first <= last)
        first, last = first[tokens], np.maximum.accumulate(last[tokens])
        is_edge = np.ones(len(tokens) + 1, bool)
        is_edge[1:-1] = first[1:] > last[:-1]
        edges = np.flatnonzero(is_edge)
        opens, closes = edges[:-1], edges[1:] - 1
        return cls(starts[first[opens]], ends[last[closes]], tokens[opens], tokens[closes])

    def within(self, start: int, end: int) -> range:
        """The words that overlap a span of characters."""
        return range(np.searchsorted(self.ends, start, "right"), np.searchsorted(self.starts, end))
