"""Fine-tuning a reader on every window of each context."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from taskzoo import DataError, TextEncoder, TrainRequest, counting
from taskzoo.finetune import examples_of, finetune, open_base, save, validation_sample
from taskzoo.fitting.store import chunks
from taskzoo.pretrained import Pretrained
from taskzoo.windowing import Window
from taskzoo_qa.data import Example, read_examples
from taskzoo_qa.export import AUTO_CLASS
from taskzoo_qa.predict import windows_of
from taskzoo_qa.settings import USUAL_LENGTH

log = logging.getLogger("taskzoo")


def train_model(request: TrainRequest) -> float:
    examples = read_examples(request.data)
    base = open_base(request, AUTO_CLASS, usual_length=USUAL_LENGTH, num_labels=2)
    validation: list[Mapping[str, Any]] = []
    if request.eval_data:
        with counting():
            validation, _ = _rows(base, base.encoder(), validation_sample(read_examples(request.eval_data)))
    loss = finetune(request, base.model, training_rows(base, examples), _span_loss, validation=validation)
    save(request, base.model, base.tokenizer)
    return loss


def training_rows(base: Pretrained, examples: Sequence[Example]) -> Iterator[Mapping[str, Any]]:
    encoder, cut, lost = base.encoder(), 0, []
    for chunk in chunks(examples):
        with counting() as usage:
            rows, missed = _rows(base, encoder, chunk)
        cut += usage.truncated
        lost += missed
        yield from rows
    if cut:
        log.warning("%d questions were cut at half of the limit of %d tokens.", cut, base.max_length)
    if lost:
        log.warning("%d answers fit in no window, and are not learnt (%s). Raise --max-length.", len(lost), lost[0])


def _rows(
    base: Pretrained, encoder: TextEncoder, examples: Sequence[Example]
) -> tuple[list[Mapping[str, Any]], list[str]]:
    """A row for each window, and the places of the answers that fit in none."""
    windows, contexts = windows_of(encoder, [each.input for each in examples])
    answers = [_answer_tokens(each, tokens.offsets) for each, tokens in zip(examples, contexts, strict=True)]
    targets = [_target(window, answers[window.text]) for window in windows.windows]
    found = {window.text for window, (start, _) in zip(windows.windows, targets, strict=True) if start}
    starts, ends = zip(*targets, strict=True)
    lost = [each.place for index, each in enumerate(examples) if each.answers and index not in found]
    return examples_of(base, windows.rows, start_positions=starts, end_positions=ends), lost


def _span_loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """The model's own loss lets padding compete for the answer, which it never does when predicting."""
    targets = torch.cat((batch.pop("start_positions"), batch.pop("end_positions")))
    output, padding = model(**batch), batch["attention_mask"] == 0
    logits = torch.cat(
        [each.float().masked_fill(padding, -torch.inf) for each in (output.start_logits, output.end_logits)]
    )
    return torch.nn.functional.cross_entropy(logits, targets)


def _answer_tokens(example: Example, offsets: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    """The first and last token of the first answer."""
    if not example.answers:
        return None
    start, text = example.answers[0]
    tokens = [index for index, (a, b) in enumerate(offsets) if b > start and a < start + len(text)]
    if not tokens:
        raise DataError(f"{example.place}: the model's tokenizer drops every character of the answer. Remove it.")
    return tokens[0], tokens[-1]


def _target(window: Window, answer: tuple[int, int] | None) -> tuple[int, int]:
    """Places in the row. A window without the whole answer points at its first token."""
    if answer is None or answer[0] not in window.tokens or answer[1] not in window.tokens:
        return 0, 0
    shift = window.place - window.tokens.start
    return answer[0] + shift, answer[1] + shift
