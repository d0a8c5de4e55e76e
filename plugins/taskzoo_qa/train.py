"""Fine-tuning a reader on every window of each context."""

import logging
from collections.abc import Sequence

from taskzoo import DataError, TrainRequest, counting
from taskzoo.finetune import examples_of, finetune, open_base, save
from taskzoo.windowing import Window
from taskzoo_qa.data import Example, read_examples
from taskzoo_qa.export import AUTO_CLASS, USUAL_LENGTH
from taskzoo_qa.predict import windows_of

log = logging.getLogger("taskzoo")


def train_reader(request: TrainRequest) -> float:
    examples = read_examples(request.data)
    base = open_base(request, AUTO_CLASS, usual_length=USUAL_LENGTH, num_labels=2)
    with counting() as usage:
        windows, contexts = windows_of(base.encoder(), [each.input for each in examples])
    if usage.truncated:
        log.warning("%d questions were cut at half of the limit of %d tokens.", usage.truncated, base.max_length)
    answers = [_answer_tokens(each, tokens.offsets) for each, tokens in zip(examples, contexts, strict=True)]
    targets = [_target(window, answers[window.text]) for window in windows.windows]
    found = {window.text for window, (start, _) in zip(windows.windows, targets, strict=True) if start}
    if lost := [each.place for index, each in enumerate(examples) if each.answers and index not in found]:
        log.warning("%d answers fit in no window, and are not learnt (%s). Raise --max-length.", len(lost), lost[0])
    starts, ends = zip(*targets, strict=True)
    loss = finetune(request, base.model, examples_of(base, windows.rows, start_positions=starts, end_positions=ends))
    save(request, base.model, base.tokenizer)
    return loss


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
