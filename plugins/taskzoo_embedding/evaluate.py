"""Scores a model in the way that the data's shape asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskzoo import Data, DataError, EvaluateRequest, InputError, Model, ModelError, Scores, option
from taskzoo.metrics import pearson, spearman
from taskzoo_embedding.beir import find_qrels, read_retrieval
from taskzoo_embedding.data import Example, Kind, one_kind, read_examples
from taskzoo_embedding.predict import unit
from taskzoo_embedding.probe import score_probe
from taskzoo_embedding.retrieval import as_retrieval, score_retrieval
from taskzoo_embedding.vectors import Embedder


@dataclass(frozen=True)
class EmbeddingEvaluateOptions:
    dimensions: int | None = option(None, "Score only this many leading values of each vector.", minimum=1)
    probe_data: tuple[str, ...] = option((), "Labelled texts to fit the linear probe on. May repeat.")
    mteb: tuple[str, ...] = option((), "A task of mteb to score on, in place of --data. May repeat.")


def score(request: EvaluateRequest) -> Scores:
    data, options = request.data, request.options or EmbeddingEvaluateOptions()
    if options.mteb:
        if data.sources or options.probe_data:
            raise InputError("mteb brings its own data. Leave out --data and --probe-data, or --mteb.")
        from taskzoo_embedding.mteb_model import score_mteb

        return score_mteb(request.model, options.mteb, options.dimensions)
    data.split()
    embed = Embedder(request.model, options.dimensions)
    if options.probe_data:
        return score_probe(embed, _classes(data), _classes(Data.of(options.probe_data, data.columns)))
    if judgements := [qrels for source in data.sources if (qrels := find_qrels(data, source, "scoring"))]:
        if len(data.sources) > 1:
            raise DataError(f"{judgements[0]} is scored against its own corpus. Give no other data with it.")
        return score_retrieval(embed, read_retrieval(data, judgements[0]))
    examples = list(read_examples(data, "scoring"))
    kind = one_kind(examples, data, "Give one kind to score on; in `train`, as --eval-data.")
    if kind == Kind.TEXTS:
        raise DataError(
            f"{', '.join(data.sources)} holds only texts, which give no score. Give pairs with scores or labels, "
            "positive pairs, labelled texts or a BEIR folder; `--columns` says which column is which."
        )
    if kind == Kind.CLASSES:
        return score_probe(embed, examples, None)
    if kind == Kind.POSITIVE:
        return score_retrieval(embed, as_retrieval(examples))
    if len({each.target for each in examples}) < 2:
        raise DataError(f"Every pair in {', '.join(data.sources)} has the same score. Give pairs whose scores differ.")
    return _score_pairs(embed, examples)


def for_mteb(model: Model, name: str = "taskzoo/model", dimensions: int | None = None) -> Any:
    """The model as `mteb.evaluate` takes it."""
    from taskzoo_embedding.mteb_model import MtebModel

    return MtebModel(model, name, dimensions)


def _classes(data: Data) -> list[Example]:
    examples = list(read_examples(data, "scoring"))
    if (kind := one_kind(examples, data)) != Kind.CLASSES:
        raise DataError(f"A linear probe needs {Kind.CLASSES}, but {', '.join(data.sources)} holds {kind}.")
    return examples


def _score_pairs(embed: Embedder, pairs: Sequence[Example]) -> Scores:
    """How well similarities between vectors follow the scores."""
    vectors = embed([text for pair in pairs for text in pair.texts]).astype(np.float64)
    a, b = vectors[::2], vectors[1::2]
    similarities: dict[str, NDArray[np.float64]] = {
        # Rounded, so that pairs of equal texts tie instead of being ranked by their last bits.
        "cosine": (unit(a) * unit(b)).sum(1).round(12),
        "dot": (a * b).sum(1),
        "euclidean": -np.linalg.norm(a - b, axis=1),
        "manhattan": -np.abs(a - b).sum(1),
    }
    if any(np.ptp(values) == 0 for values in similarities.values()):
        raise ModelError("The model finds every pair equally similar, so no correlation exists. Use more pairs.")
    scores = [pair.target for pair in pairs]
    metrics = {
        f"{correlation.__name__}_{name}": correlation(scores, values)
        for name, values in similarities.items()
        for correlation in (spearman, pearson)
    }
    return Scores("spearman_cosine", metrics, len(scores))
