"""Fine-tuning a token classifier on the first piece of each word."""

import logging
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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

_UNTYPED_SPACE = re.compile(r"(?<=\w) (?=[.,;:!?%…)\]}]+(?: |$)|['’]s\b)|(?<=[(\[{¿¡]) (?=\w)")


@dataclass(frozen=True)
class _Tagged:
    rows: Rows
    tags: dict[int, str]
    """By index into the rows' tokens."""
    unreachable: int


def train_tagger(request: TrainRequest) -> float:
    corpus = read_corpus(request.data)
    base = open_base(request, AUTO_CLASS, usual_length=USUAL_LENGTH)
    encoder = base.encoder()
    parts = [_tagged(encoder, chunk, corpus.plain) for chunk in chunks(corpus.examples)]
    tags = {tag for part in parts for tag in part.tags.values()}
    if len(tags) < 2:
        raise DataError(f"Every word in {', '.join(request.data.sources)} has the same tag. Give tags that differ.")
    if unreachable := sum(part.unreachable for part in parts):
        log.warning("%d labelled spans do not lie on word boundaries. They are learnt as whole words.", unreachable)
    ids = set_labels(base.model, tags, keep=request.base.architecture.endswith("ForTokenClassification"))
    base.model.config.plain_tags = corpus.plain
    validation = []
    if request.eval_data:
        sample = validation_sample(read_corpus(request.eval_data).examples)
        validation = _examples(base, _tagged(encoder, sample, corpus.plain), ids)
    examples = (example for part in parts for example in _examples(base, part, ids))
    loss = finetune(request, base.model, examples, validation=validation)
    save(request, base.model, base.tokenizer)
    return loss


def _tagged(encoder: TextEncoder, examples: Sequence[Example], plain: bool) -> _Tagged:
    # A byte-level tokenizer tells "." from " .", and a tagger is given both raw texts and lists of words.
    examples = [_as_typed(each) if number % 2 else each for number, each in enumerate(examples)]
    texts = [text_of(each.input) for each in examples]
    encodings = encoder.encode(texts)
    windows = Windows.of(encoder, [each.ids for each in encodings])
    tags: dict[int, str] = {}
    unreachable = 0
    for text, example, encoding, first in zip(texts, examples, encodings, windows.bounds, strict=False):
        # Words as raw text has them, not as the data does: every part of "@ola" or "U.S." must learn its tag.
        words = Words.of(word_spans(text), encoding.offsets, encoding.word_ids)
        word_tags, missed = _tag_words(words, example.spans, plain)
        places = windows.owners[first + words.first_tokens].tolist()
        tags |= {place: tag for place, tag in zip(places, word_tags, strict=True) if tag}
        unreachable += missed
    return _Tagged(windows.rows, tags, unreachable)


def _as_typed(example: Example) -> Example:
    """A list of words as a text with its punctuation set close."""
    if isinstance(example.input, str):
        return example
    text = text_of(example.input)
    gone = [match.start() for match in _UNTYPED_SPACE.finditer(text)]
    spans = [(a - bisect_left(gone, a), b - bisect_left(gone, b), label) for a, b, label in example.spans]
    return Example(_UNTYPED_SPACE.sub("", text), spans)


def _examples(base: Pretrained, part: _Tagged, ids: Mapping[str, int]) -> list[Mapping[str, Any]]:
    """A tag that only the evaluation data has adds nothing to the validation loss."""
    labels = np.full(part.rows.lengths.sum(), IGNORED)
    labels[list(part.tags)] = [ids.get(tag, IGNORED) for tag in part.tags.values()]
    return [x for x in examples_of(base, part.rows.with_tokens(labels=labels)) if (x["labels"] != IGNORED).any()]


def _tag_words(words: Words, spans: list[Labelled], plain: bool) -> tuple[list[str], int]:
    """A plain or IOB2 tag for each word, and the count of spans that no run of words equals."""
    tags, missed = ["" if plain else OUTSIDE] * len(words), 0
    for start, end, label in spans:
        covered = words.within(start, end)
        missed += not covered or (words.starts[covered[0]], words.ends[covered[-1]]) != (start, end)
        for word in covered:
            tags[word] = label if plain else f"{'B' if word == covered[0] else 'I'}-{label}"
    return tags, missed
