"""Loss, perplexity and top-k accuracy under a seeded mask."""

from typing import Any

import numpy as np

from taskzoo import DataError, EvaluateRequest, Scores
from taskzoo_mlm.data import read_texts


def score(request: EvaluateRequest) -> Scores:
    texts = list(read_texts(request.data))
    model: Any = request.model  # `predict` gives only the likeliest tokens, so this takes the task's `recover`
    results = model.recover(texts)
    ranks = np.concatenate([each.ranks for each in results])
    if not len(ranks):
        raise DataError(f"{', '.join(request.data.sources)} has no token that the model knows. Give other text.")
    loss = -float(np.concatenate([each.log_probabilities for each in results]).mean(dtype=np.float64))
    accuracies = {f"top_{k}_accuracy": float((ranks < k).mean()) for k in (1, 5, 10)}
    return Scores("loss", {"loss": loss, "perplexity": float(np.exp(loss)), **accuracies}, len(texts), False)
