"""A model's vectors for many texts, and their nearest neighbours."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from taskzoo import Floats, Ints

Role = Literal["query", "document"]

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_BLOCK = 8192
_QUERIES_AT_ONCE = 512


def prompt_name(prompts: Mapping[str, str | None], role: Role | None) -> str | None:
    """The model's prompt for a side of a search. None is its default."""
    return next((name for name in _PROMPT_NAMES.get(role or "", ()) if prompts.get(name)), None)


class Embedder:
    def __init__(self, model: Any, dimensions: int | None = None) -> None:
        self._model, self._dimensions = model, dimensions

    def __call__(self, texts: Sequence[str], role: Role | None = None, *, unit: bool = False) -> Floats:
        """(texts, dimensions). A text that recurs is run once."""
        rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        options = {
            "dimensions": self._dimensions,
            "normalize": unit or None,
            "prompt_name": prompt_name(self._model.prompts(), role) if role else None,
        }
        vectors: Floats = np.asarray(self._model.predict(list(rows), **{x: y for x, y in options.items() if y}))
        return vectors[[rows[text] for text in texts]]

    def nearest(
        self, queries: Floats, documents: Sequence[str], count: int, role: Role | None, below: Floats | None = None
    ) -> Ints:
        """(queries, up to `count`): the closest documents by cosine, closest first. `queries` have length 1.

        With `below`, only those whose cosine is under the query's value, and -1 where there are too few.
        One block of the documents' vectors is held at a time.
        """
        scores, found = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)
        for start in range(0, len(documents), _BLOCK):
            block = self(documents[start : start + _BLOCK], role, unit=True)
            parts = []
            for first in range(0, len(queries), _QUERIES_AT_ONCE):
                some = slice(first, first + _QUERIES_AT_ONCE)
                cosines = queries[some] @ block.T
                if below is not None:
                    cosines[cosines >= below[some, None]] = -np.inf
                cosines, indexes = _top(cosines, np.broadcast_to(start + np.arange(len(block)), cosines.shape), count)
                parts.append(_top(np.hstack([scores[some], cosines]), np.hstack([found[some], indexes]), count))
            scores, found = (np.vstack(each) for each in zip(*parts, strict=True))
        order = np.lexsort((found, -scores))
        return np.take_along_axis(np.where(np.isfinite(scores), found, -1), order, 1)


def _top(scores: Floats, indexes: Ints, count: int) -> tuple[Floats, Ints]:
    if scores.shape[1] <= count:
        return scores, indexes
    best = np.argpartition(scores, -count, axis=1)[:, -count:]
    return np.take_along_axis(scores, best, 1), np.take_along_axis(indexes, best, 1)
