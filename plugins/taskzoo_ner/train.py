"""Fine-tuning a token classifier on the first piece of each word."""

import logging
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from taskzoo import DataError, Rows, TextEncoder, TrainRequest
from taskzoo.finetune import IGNORED, examples_of, finetune, open_base, save, set_labels, validation_sample
from taskzoo.fitting.store import chunks
from taskzoo.pretrained import Pretrained
from taskzoo.windowing import Windows
from taskzoo.words import Words, word_spans
from taskzoo_ner.data import Example, Labelled, read_corpus
from taskzoo_ner.export import AUTO_CLASS
from taskzoo_ner.predict import text_of
from taskzoo_ner.settings import USUAL_LENGTH
from taskzoo_ner.tags import OUTSIDE

log = logging.getLogger("taskzoo")

_UNTAGGED = -1
_UNTYPED_SPACE = re.compile(r"(?<=\w) (?=[.,;:!?%…)\]}]+(?: |$)|['’]s\b)|(?<=[(\[{¿¡]) (?=\w)")


def train_model(request: TrainRequest) -> float:
    corpus = read_corpus(request.data)
    base = open_base(request, AUTO_CLASS, usual_length=USUAL_LENGTH)
    encoder = base.encoder()
    tags: dict[str, int] = {}
    parts = [_tagged(encoder, chunk, corpus.plain, tags) for chunk in chunks(corpus.examples)]
    if len(tags) < 2:
        raise DataError(f"Every word in {', '.join(request.data.sources)} has the same tag. Give tags that differ.")
    if unreachable := sum(missed for _, missed in parts):
        log.warning("%d labelled spans do not lie on word boundaries. They are learnt as whole words.", unreachable)
    ids = set_labels(base.model, tags, keep=request.base.architecture.endswith("ForTokenClassification"))
    base.model.config.plain_tags = corpus.plain
    validation = []
    if request.eval_data:
        sample = validation_sample(read_corpus(request.eval_data).examples)
        rows, _ = _tagged(encoder, sample, corpus.plain, tags)
        validation = _examples(base, rows, tags, ids)
    examples = (example for rows, _ in parts for example in _examples(base, rows, tags, ids))
    loss = finetune(request, base.model, examples, validation=validation)
    save(request, base.model, base.tokenizer)
    return loss


def _tagged(encoder: TextEncoder, examples: Sequence[Example], plain: bool, tags: dict[str, int]) -> tuple[Rows, int]:
    """Rows whose labels are numbered by `tags`, which gains those it lacks; and the spans that no words equal."""
    # A byte-level tokenizer tells "." from " .", and a tagger is given both raw texts and lists of words.
    examples = [_as_typed(each) if number % 2 else each for number, each in enumerate(examples)]
    texts = [text_of(each.input) for each in examples]
    encodings = encoder.encode(texts)
    windows = Windows.of(encoder, [each.ids for each in encodings])
    labels, unreachable = np.full(windows.rows.lengths.sum(), _UNTAGGED), 0
    for text, example, encoding, first in zip(texts, examples, encodings, windows.bounds, strict=False):
        # Words as raw text has them, not as the data does: every part of "@ola" or "U.S." must learn its tag.
        words = Words.of(word_spans(text), encoding.offsets, encoding.word_ids)
        word_tags, missed = _tag_words(words, example.spans, plain)
        numbers = [tags.setdefault(tag, len(tags)) if tag else _UNTAGGED for tag in word_tags]
        labels[windows.owners[first + words.first_tokens]] = numbers
        unreachable += missed
    return windows.rows.with_tokens(labels=labels), unreachable


def _as_typed(example: Example) -> Example:
    """A list of words as a text with its punctuation set close."""
    if isinstance(example.input, str):
        return example
    text = text_of(example.input)
    gone = [match.start() for match in _UNTYPED_SPACE.finditer(text)]
    spans = [(a - bisect_left(gone, a), b - bisect_left(gone, b), label) for a, b, label in example.spans]
    return Example(_UNTYPED_SPACE.sub("", text), spans)


def _examples(base: Pretrained, rows: Rows, tags: Iterable[str], ids: Mapping[str, int]) -> list[Mapping[str, Any]]:
    """A tag that only the evaluation data has adds nothing to the validation loss."""
    labels = np.array([*(ids.get(tag, IGNORED) for tag in tags), IGNORED])[rows.tokens["labels"]]
    return [x for x in examples_of(base, rows.with_tokens(labels=labels)) if (x["labels"] != IGNORED).any()]


def _tag_words(words: Words, spans: list[Labelled], plain: bool) -> tuple[list[str], int]:
    """A plain or IOB2 tag for each word, and the count of spans that no run of words equals."""
    tags, missed = ["" if plain else OUTSIDE] * len(words), 0
    for start, end, label in spans:
        covered = words.within(start, end)
        missed += not covered or (words.starts[covered[0]], words.ends[covered[-1]]) != (start, end)
        for word in covered:
            tags[word] = label if plain else f"{'B' if word == covered[0] else 'I'}-{label}"
    return tags, missed
