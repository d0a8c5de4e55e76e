"""Entity-level scores as conlleval counts them, or accuracy for plain tags."""

import logging
from collections import Counter
from collections.abc import Sequence

from taskzoo import DataError, EvaluateRequest, Scores
from taskzoo.data import speller
from taskzoo.metrics import precision_recall_f1
from taskzoo_ner.data import Corpus, read_corpus
from taskzoo_ner.predict import Entity

log = logging.getLogger("taskzoo")


def score(request: EvaluateRequest) -> Scores:
    corpus = read_corpus(request.data)
    if not any(each.spans for each in corpus.examples):
        raise DataError(f"{', '.join(request.data.sources)} has no entities, so F1 is not defined. Add some.")
    return score_entities(corpus, request.model.predict([each.input for each in corpus.examples]))


def score_entities(corpus: Corpus, results: Sequence[Sequence[Entity]]) -> Scores:
    """An entity is right if its span and its type are. Types match by name, in any letter case."""
    name = speller()
    gold = {(name(x), n, start, end) for n, each in enumerate(corpus.examples) for start, end, x in each.spans}
    predicted = {(name(x.label), n, x.start, x.end) for n, entities in enumerate(results) for x in entities}
    counts = [Counter(each[0] for each in side) for side in (gold & predicted, predicted, gold)]
    if predicted and not counts[1].keys() & counts[2].keys():
        log.warning(
            "The model's labels (%s) are not the data's (%s), and labels are matched by name. Rename the data's.",
            *(", ".join(sorted(each)) for each in counts[1:]),
        )
    measures = ("precision", "recall", "f1")
    overall = dict(zip(measures, precision_recall_f1(*(each.total() for each in counts)), strict=True))
    metrics = {"accuracy": overall["recall"]} if corpus.plain else overall
    for label in sorted(counts[1] | counts[2]):
        values = precision_recall_f1(*(each[label] for each in counts))
        metrics |= {f"{measure}_{label}": value for measure, value in zip(measures, values, strict=True)}
    return Scores("accuracy" if corpus.plain else "f1", metrics, len(corpus.examples))
