"""Fine-tuning a token classifier on the first piece of each word."""

import logging

import numpy as np

from taskzoo import DataError, TrainRequest
from taskzoo.finetune import IGNORED, examples_of, finetune, open_base, save, set_labels
from taskzoo.windowing import Windows
from taskzoo.words import Words, word_spans
from taskzoo_ner.data import Labelled, read_corpus
from taskzoo_ner.export import AUTO_CLASS, USUAL_LENGTH
from taskzoo_ner.predict import text_of
from taskzoo_ner.tags import OUTSIDE

log = logging.getLogger("taskzoo")


def train_tagger(request: TrainRequest) -> float:
    corpus = read_corpus(request.data)
    base = open_base(request, AUTO_CLASS, usual_length=USUAL_LENGTH)
    encoder = base.encoder()
    texts = [text_of(each.input) for each in corpus.examples]
    encodings = encoder.encode(texts)
    windows = Windows.of(encoder, [each.ids for each in encodings])
    tags: dict[int, str] = {}
    unreachable = 0
    for text, example, encoding, first in zip(texts, corpus.examples, encodings, windows.bounds, strict=False):
        # Words as raw text has them, not as the data does: every part of "@ola" or "U.S." must learn its tag.
        words = Words.of(word_spans(text), encoding.offsets, encoding.word_ids)
        word_tags, missed = _tag_words(words, example.spans, corpus.plain)
        places = windows.owners[first + words.first_tokens].tolist()
        tags |= {place: tag for place, tag in zip(places, word_tags, strict=True) if tag}
        unreachable += missed
    if len(set(tags.values())) < 2:
        raise DataError(f"Every word in {', '.join(request.data.sources)} has the same tag. Give tags that differ.")
    if unreachable:
        log.warning("%d labelled spans do not lie on word boundaries. They are learnt as whole words.", unreachable)
    ids = set_labels(base.model, tags.values(), keep=request.base.architecture.endswith("ForTokenClassification"))
    base.model.config.plain_tags = corpus.plain
    labels = np.full(windows.rows.lengths.sum(), IGNORED)
    labels[list(tags)] = [ids[tag] for tag in tags.values()]
    examples = examples_of(base, windows.rows.with_tokens(labels=labels))
    loss = finetune(request, base.model, [each for each in examples if (each["labels"] != IGNORED).any()])
    save(request, base.model, base.tokenizer)
    return loss


def _tag_words(words: Words, spans: list[Labelled], plain: bool) -> tuple[list[str], int]:
    """A plain or IOB2 tag for each word, and the count of spans that no run of words equals."""
    tags, missed = ["" if plain else OUTSIDE] * len(words), 0
    for start, end, label in spans:
        covered = words.within(start, end)
        missed += not covered or (words.starts[covered[0]], words.ends[covered[-1]]) != (start, end)
        for word in covered:
            tags[word] = label if plain else f"{'B' if word == covered[0] else 'I'}-{label}"
    return tags, missed
