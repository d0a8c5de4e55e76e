"""The evaluate workflow."""

import os
from collections.abc import Sequence

import numpy as np

from taskzoo.data import Data
from taskzoo.errors import DataError
from taskzoo.model import Model, ModelName, load
from taskzoo.task import EvaluateRequest, Scores

DataName = Data | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def evaluate(
    model: Model | ModelName,
    data: DataName,
    *,
    task: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    max_length: int | None = None,
) -> Scores:
    """Score a model on labelled data with its task's metrics."""
    data = Data.of(data)
    data.split()  # a missing file is found before the model is loaded
    if not isinstance(model, Model):
        model = load(model, task=task, device=device, threads=threads, max_length=max_length)
    scores: Scores = model.plugin.call("evaluate", EvaluateRequest(model, data))
    if not np.isfinite(scores.value):
        raise DataError(f"{scores.main} is not defined on {', '.join(data.sources)}. Use more, and more varied, data.")
    return scores
