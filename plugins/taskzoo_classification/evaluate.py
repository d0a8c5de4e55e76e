"""Accuracy for classes, and correlation for one score."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from taskzoo import EvaluateRequest, ModelError, Scores
from taskzoo.data import label_key, show
from taskzoo.metrics import f1_by_label, pearson, spearman
from taskzoo_classification.data import Examples, read_examples

log = logging.getLogger("taskzoo")


def score(request: EvaluateRequest) -> Scores:
    examples = read_examples(request.data)
    model: Any = request.model  # `labels` is one of the task's calls
    names = model.labels()
    if len(names) == 1:
        if not examples.numeric:
            raise ModelError(f"{examples.records[0].place} has a class, but the model gives one score. Give scores.")
        expected = examples.scores()
        actual = [best.score for (best,) in model.predict(examples.inputs)]
        if len(set(actual)) < 2:
            raise ModelError("The model gives every input the same score, so no correlation exists. Use more inputs.")
        metrics = {"spearman": spearman(expected, actual), "pearson": pearson(expected, actual)}
        return Scores("spearman", metrics, len(actual))
    gold = _gold_labels(examples, names)
    predicted = [best.label for (best,) in model.predict(examples.inputs, top_k=1)]
    accuracy = float(np.mean([a == b for a, b in zip(gold, predicted, strict=True)]))
    by_label = f1_by_label(gold, predicted)
    metrics = {"accuracy": accuracy, "macro_f1": float(np.mean(list(by_label.values())))}
    return Scores("accuracy", metrics | {f"f1_{label}": value for label, value in by_label.items()}, len(gold))


def model_names(labels: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """The model's name for each label that it knows. If it knows none by name, numbers count its outputs from 0."""
    keys = {label: label_key(label) for label in set(labels)}
    known = {label_key(name): name for name in names}
    if matched := {label: known[key] for label, key in keys.items() if key in known}:
        return matched
    numbered = {str(index): name for index, name in enumerate(names)}
    return {label: numbered[key] for label, key in keys.items()} if numbered.keys() >= set(keys.values()) else {}


def _gold_labels(examples: Examples, names: Sequence[str]) -> list[str]:
    labels = examples.labels
    matched = model_names(labels, names)
    if unknown := [(x, record.place) for x, record in zip(labels, examples.records, strict=True) if x not in matched]:
        label, place = next(
            (each for each in unknown if label_key(each[0]) not in map(str, range(len(names)))), unknown[0]
        )
        problem = f"{place}: the model has no label {show(label)}. It has {show(list(names))}"
        if not matched:
            raise ModelError(f"{problem}. Use those names, or their numbers from 0.")
        log.warning("%s. Rows with such labels (%d) count as wrong.", problem, len(unknown))
    return [matched.get(label, label) for label in labels]
