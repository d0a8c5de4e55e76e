"""Fine-tuning a classifier on classes, or a cross-encoder on scores."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from taskzoo import DataError, TextEncoder, TrainRequest, counting
from taskzoo.data.values import mostly, to_number
from taskzoo.finetune import Example, examples_of, finetune, open_base, save, set_labels, validation_sample
from taskzoo.fitting.store import chunks
from taskzoo.pretrained import Pretrained, labels_of
from taskzoo.usage import truncation_notice
from taskzoo_classification.data import Examples, read_examples
from taskzoo_classification.evaluate import model_names
from taskzoo_classification.export import AUTO_CLASS
from taskzoo_classification.predict import Input, rows_by_kind

log = logging.getLogger("taskzoo")


def train_classifier(request: TrainRequest) -> float:
    data = read_examples(request.data)
    if len(set(data.labels)) < 2:
        raise DataError(f"All of {', '.join(request.data.sources)} has the same label. Give labels that differ.")
    base = open_base(request, AUTO_CLASS)
    model, objective = base.model, request.options.objective
    known = labels_of(model) if request.base.architecture.endswith("ForSequenceClassification") else []
    held = Examples.of(validation_sample(read_examples(request.eval_data).records) if request.eval_data else [])
    targets: Sequence[float]
    values: dict[str, float]
    if objective == "score" or (objective == "auto" and (data.scored or (len(known) == 1 and data.numeric))):
        targets = data.scores()
        set_labels(model, known if len(known) == 1 else ["score"], keep=len(known) == 1)
        model.config.problem_type = "regression"
        loss = _relevance_loss if set(targets) == {0, 1} else None
        # Scores on another scale have no loss that could be set beside the training's.
        low, high = min(targets), max(targets)
        values = {x: to_number(x) for x in held.labels if mostly(to_number, [x]) and low <= to_number(x) <= high}
    else:
        labels = data.labels
        matched = model_names(labels, known)
        if matched.keys() >= set(labels):
            labels = [matched[label] for label in labels]
        ids = set_labels(model, labels, keep=bool(known))
        targets, loss = [ids[label] for label in labels], None
        model.config.problem_type = "single_label_classification"
        outputs = {name: index for index, name in enumerate(labels_of(model))}
        values = {label: outputs[name] for label, name in model_names(held.labels, list(outputs)).items()}
    encoder = base.encoder()
    pairs = [(item, values[label]) for item, label in zip(held.inputs, held.labels, strict=True) if label in values]
    validation = _rows(base, encoder, pairs)[0]

    def examples() -> Iterator[Example]:
        cut = 0
        for chunk in chunks(zip(data.inputs, targets, strict=True)):
            rows, truncated = _rows(base, encoder, chunk)
            cut += truncated
            yield from rows
        if cut:
            log.warning(truncation_notice(cut, base.max_length))

    mean = finetune(request, model, examples(), loss, validation=validation)
    save(request, model, base.tokenizer)
    return mean


def _rows(base: Pretrained, encoder: TextEncoder, pairs: Sequence[tuple[Input, float]]) -> tuple[list[Example], int]:
    """From inputs with their targets, and how many were cut."""
    examples: list[Example] = []
    with counting() as usage:
        for members, rows in rows_by_kind(encoder, [item for item, _ in pairs]):
            examples += examples_of(base, rows, labels=[pairs[index][1] for index in members])
    return examples, usage.truncated


def _relevance_loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """Scores of only 0 and 1 say whether a pair is relevant, and the output is then a logit, as rerankers' are."""
    labels = batch.pop("labels")
    return torch.nn.functional.binary_cross_entropy_with_logits(model(**batch).logits[:, 0], labels)
