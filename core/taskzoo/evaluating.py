"""The evaluate workflow."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from taskzoo import options as task_options
from taskzoo.data import Data
from taskzoo.errors import DataError, InputError
from taskzoo.model import Model, ModelName, find
from taskzoo.task import EvaluateRequest, Scores

DataName = Data | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def evaluate(
    model: Model | ModelName,
    data: DataName = (),
    *,
    task: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    max_length: int | None = None,
    **options: Any,
) -> Scores:
    """Score a model on labelled data with its task's metrics. One of the task's `options` may stand for the data."""
    data = Data.of(data)
    if data.sources or not options:
        data.split()  # a missing file is found before the model is loaded
    found = model if isinstance(model, Model) else find(model, task)
    if isinstance(model, Model) and max_length not in (None, model.max_length):
        raise InputError(f"This model was loaded to read {model.max_length} tokens. Give max_length to `load`.")
    parsed: Any = task_options.parse(found.plugin.task.evaluate_options, options)
    loaded = found if isinstance(found, Model) else found.load(device, threads, max_length)
    scores: Scores = loaded.plugin.call("evaluate", EvaluateRequest(loaded, data, parsed))
    if not np.isfinite(scores.value):
        raise DataError(f"{scores.main} is not defined on {', '.join(data.sources)}. Use more, and more varied, data.")
    return scores
