"""How well the nearest documents answer queries. The metrics are trec_eval's."""

from collections.abc import Mapping, Sequence
from math import log2
from statistics import fmean

from taskzoo import DataError, Scores
from taskzoo_embedding.beir import Retrieval
from taskzoo_embedding.data import Example
from taskzoo_embedding.vectors import Embedder

_DEPTH = 100


def score_retrieval(embed: Embedder, data: Retrieval) -> Scores:
    if not data.queries or len(data.documents) < 2:
        raise DataError("Retrieval is scored on one or more queries and two or more documents. Give more.")
    found = embed.nearest(embed(data.queries, "query", unit=True), data.documents, _DEPTH + 1, "document")
    each = [
        _metrics([index for index in ranked if index != own or grades.get(index, 0) > 0], grades)
        for ranked, grades, own in zip(found.tolist(), data.grades, data.own, strict=True)
    ]
    return Scores("ndcg_at_10", {name: fmean(one[name] for one in each) for name in each[0]}, len(each))


def as_retrieval(examples: Sequence[Example]) -> Retrieval:
    """Each anchor looks for its positives among every row's positive and negative."""
    documents = {text: at for at, text in enumerate(dict.fromkeys(x for each in examples for x in each.texts[1:]))}
    grades: dict[str, dict[int, float]] = {}
    for _, (anchor, positive, *_), _ in examples:
        grades.setdefault(anchor, {})[documents[positive]] = 1
    return Retrieval(list(grades), list(documents), list(grades.values()), list(map(documents.get, grades)))


def _metrics(ranked: Sequence[int], grades: Mapping[int, float]) -> dict[str, float]:
    def dcg(gains: Sequence[float]) -> float:
        return sum(gain / log2(rank + 1) for rank, gain in enumerate(gains[:10], 1))

    gains = [max(grades.get(index, 0), 0) for index in ranked]
    ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    return {
        "ndcg_at_10": dcg(gains) / dcg(ideal) if ideal else 0.0,
        "mrr_at_10": next((1 / rank for rank, gain in enumerate(gains[:10], 1) if gain), 0.0),
        **{f"recall_at_{k}": sum(map(bool, gains[:k])) / max(len(ideal), 1) for k in (10, _DEPTH)},
    }
