"""A linear probe: how well logistic regression on frozen vectors tells classes apart."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from taskzoo import DataError, Floats, Scores, needs_extra
from taskzoo.data import show
from taskzoo.metrics import f1_by_label
from taskzoo_embedding.data import Example
from taskzoo_embedding.vectors import Embedder

FOLDS = 5


def score_probe(embed: Embedder, tested: Sequence[Example], fitted: Sequence[Example] | None) -> Scores:
    """Without examples to fit on, each fifth of `tested` is predicted from the rest."""
    with needs_extra("metrics", "A linear probe"):
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

    def arrays(examples: Sequence[Example]) -> tuple[Floats, Any]:
        return embed([each.texts[0] for each in examples]), np.array([each.target for each in examples])

    def predict(vectors: Floats, labels: Any, unseen: Floats) -> Any:
        if len(set(labels)) < 2:
            raise DataError("A linear probe needs two or more classes, with two or more texts each. Give more.")
        # Standardised, so that the penalty is the same for a model that normalises and for one that does not.
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
        return probe.fit(vectors, labels).predict(unseen)

    if fitted is not None and (unknown := {each.target for each in tested} - {each.target for each in fitted}):
        raise DataError(f"--probe-data has no text of the classes {show(sorted(unknown))}. Use one set of labels.")
    vectors, gold = arrays(tested)
    if fitted is not None:
        predicted = predict(*arrays(fitted), vectors)
    else:
        # Dealt out class by class, so that each fold has its share of each.
        folds = np.empty(len(gold), np.int64)
        folds[np.lexsort((np.random.default_rng(0).random(len(gold)), gold))] = np.arange(len(gold)) % FOLDS
        predicted = np.empty_like(gold)
        for held in (folds == fold for fold in np.unique(folds)):
            predicted[held] = predict(vectors[~held], gold[~held], vectors[held])
    macro_f1 = fmean(f1_by_label(gold.tolist(), predicted.tolist()).values())
    return Scores("accuracy", {"accuracy": float((gold == predicted).mean()), "macro_f1": macro_f1}, len(gold))
