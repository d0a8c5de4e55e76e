"""Fine-tuning a classifier on classes, or a cross-encoder on scores."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from taskzoo import DataError, TrainRequest, counting
from taskzoo.finetune import Example, examples_of, finetune, open_base, save, set_labels
from taskzoo.pretrained import labels_of
from taskzoo.usage import truncation_notice
from taskzoo_classification.data import read_examples
from taskzoo_classification.evaluate import model_names
from taskzoo_classification.export import AUTO_CLASS
from taskzoo_classification.predict import rows_by_kind

log = logging.getLogger("taskzoo")


def train_classifier(request: TrainRequest) -> float:
    data = read_examples(request.data)
    if len(set(data.labels)) < 2:
        raise DataError(f"All of {', '.join(request.data.sources)} has the same label. Give labels that differ.")
    base = open_base(request, AUTO_CLASS)
    model, objective = base.model, request.options.objective
    known = labels_of(model) if request.base.architecture.endswith("ForSequenceClassification") else []
    targets: Sequence[float]
    if objective == "score" or (objective == "auto" and (data.scored or (len(known) == 1 and data.numeric))):
        targets = data.scores()
        set_labels(model, known if len(known) == 1 else ["score"], keep=len(known) == 1)
        model.config.problem_type = "regression"
        loss = _relevance_loss if set(targets) == {0, 1} else None
    else:
        labels = data.labels
        matched = model_names(labels, known)
        if matched.keys() >= set(labels):
            labels = [matched[label] for label in labels]
        ids = set_labels(model, labels, keep=bool(known))
        targets, loss = [ids[label] for label in labels], None
        model.config.problem_type = "single_label_classification"
    examples: list[Example] = []
    with counting() as usage:
        for members, rows in rows_by_kind(base.encoder(), data.inputs):
            examples += examples_of(base, rows, labels=[targets[index] for index in members])
    if usage.truncated:
        log.warning(truncation_notice(usage.truncated, base.max_length))
    mean = finetune(request, model, examples, loss)
    save(request, model, base.tokenizer)
    return mean


def _relevance_loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """Scores of only 0 and 1 say whether a pair is relevant, and the output is then a logit, as rerankers' are."""
    labels = batch.pop("labels")
    return torch.nn.functional.binary_cross_entropy_with_logits(model(**batch).logits[:, 0], labels)
