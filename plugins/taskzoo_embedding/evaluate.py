"""How well similarities between vectors follow the scores of pairs."""

import numpy as np
from numpy.typing import NDArray

from taskzoo import EvaluateRequest, ModelError, Scores
from taskzoo.metrics import pearson, spearman
from taskzoo_embedding.data import read_pairs
from taskzoo_embedding.predict import unit


def score_pairs(request: EvaluateRequest) -> Scores:
    pairs = read_pairs(request.data)
    rows = {text: row for row, text in enumerate(dict.fromkeys(pairs.firsts + pairs.seconds))}
    vectors = np.asarray(request.model.predict(list(rows)))
    a, b = (vectors[[rows[text] for text in side]].astype(np.float64) for side in (pairs.firsts, pairs.seconds))
    similarities: dict[str, NDArray[np.float64]] = {
        # Rounded, so that pairs of equal texts tie instead of being ranked by their last bits.
        "cosine": (unit(a) * unit(b)).sum(1).round(12),
        "dot": (a * b).sum(1),
        "euclidean": -np.linalg.norm(a - b, axis=1),
        "manhattan": -np.abs(a - b).sum(1),
    }
    if any(np.ptp(values) == 0 for values in similarities.values()):
        raise ModelError("The model finds every pair equally similar, so no correlation exists. Use more pairs.")
    metrics = {
        f"{correlation.__name__}_{name}": correlation(pairs.scores, values)
        for name, values in similarities.items()
        for correlation in (spearman, pearson)
    }
    return Scores("spearman_cosine", metrics, len(pairs.scores))
