"""Fine-tuning a classifier on classes, or a cross-encoder on scores."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from taskzoo import DataError, TextEncoder, TrainRequest, counting
from taskzoo.data import number_in
from taskzoo.finetune import Example, examples_of, finetune, open_base, save, set_labels, validation_sample
from taskzoo.fitting.store import chunks
from taskzoo.pretrained import Pretrained, labels_of
from taskzoo.usage import truncation_notice
from taskzoo_classification.data import Examples, read_examples
from taskzoo_classification.evaluate import model_names
from taskzoo_classification.export import AUTO_CLASS
from taskzoo_classification.predict import Input, rows_by_kind

log = logging.getLogger("taskzoo")

Targets = tuple[Sequence[float], Mapping[str, float]]
"""What each training example must give, and the same for the labels of the validation examples."""


def train_model(request: TrainRequest) -> float:
    data = read_examples(request.data)
    if len(set(data.labels)) < 2:
        raise DataError(f"All of {', '.join(request.data.sources)} has the same label. Give labels that differ.")
    base = open_base(request, AUTO_CLASS)
    known = labels_of(base.model) if request.base.architecture.endswith("ForSequenceClassification") else []
    held = Examples.of(validation_sample(read_examples(request.eval_data).records) if request.eval_data else [])
    objective = request.options.objective
    scored = objective == "score" or (objective == "auto" and (data.scored or (len(known) == 1 and data.numeric)))
    targets, values = (_fit_score if scored else _fit_classes)(base.model, known, data, held.labels)
    pairs = [(item, values[label]) for item, label in zip(held.inputs, held.labels, strict=True) if label in values]
    validation, _ = _rows(base, base.encoder(), pairs)
    examples = _examples(base, zip(data.inputs, targets, strict=True))
    own_loss = _relevance_loss if scored and set(targets) == {0, 1} else None
    loss = finetune(request, base.model, examples, own_loss, validation=validation)
    save(request, base.model, base.tokenizer)
    return loss


def _fit_score(model: Any, known: list[str], data: Examples, held: Sequence[str]) -> Targets:
    scores = data.scores()
    set_labels(model, known if len(known) == 1 else ["score"], keep=len(known) == 1)
    model.config.problem_type = "regression"
    # Scores on another scale have no loss that could be set beside the training's.
    low, high = min(scores), max(scores)
    return scores, {label: x for label in held if (x := number_in(label)) is not None and low <= x <= high}


def _fit_classes(model: Any, known: list[str], data: Examples, held: Sequence[str]) -> Targets:
    matched = model_names(data.labels, known)
    labels = [matched[label] for label in data.labels] if matched.keys() >= set(data.labels) else data.labels
    ids = set_labels(model, labels, keep=bool(known))
    model.config.problem_type = "single_label_classification"
    names = labels_of(model)
    return [ids[x] for x in labels], {label: names.index(x) for label, x in model_names(held, names).items()}


def _examples(base: Pretrained, pairs: Iterable[tuple[Input, float]]) -> Iterator[Example]:
    encoder, cut = base.encoder(), 0
    for chunk in chunks(pairs):
        rows, truncated = _rows(base, encoder, chunk)
        cut += truncated
        yield from rows
    if cut:
        log.warning(truncation_notice(cut, base.max_length))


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
