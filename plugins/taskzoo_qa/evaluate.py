"""SQuAD's exact match and F1, with stricter and looser measures beside them."""

import logging
from collections.abc import Sequence

import numpy as np

from taskzoo import EvaluateRequest, MissingExtraError, Scores
from taskzoo.metrics import bleu, rouge
from taskzoo_qa.data import Example, read_examples
from taskzoo_qa.matching import normalise, word_f1

log = logging.getLogger("taskzoo")

NO_ANSWER = (0, "")


def score(request: EvaluateRequest) -> Scores:
    examples = read_examples(request.data)
    results = request.model.predict(
        [each.input for each in examples], allow_no_answer=not all(each.answers for each in examples)
    )
    return score_answers(examples, [(best[0].start, best[0].text) if best else NO_ANSWER for best in results])


def score_answers(examples: Sequence[Example], predicted: Sequence[tuple[int, str]]) -> Scores:
    """Each question counts its best gold answer. A prediction is a start and a text."""
    rows = []
    for example, (start, text) in zip(examples, predicted, strict=True):
        spans = example.answers or [NO_ANSWER]
        golds = [gold for _, gold in spans if normalise(gold)] or [""]
        exact = normalise(text) in map(normalise, golds)
        rows.append((max(word_f1(gold, text) for gold in golds), exact, (start, text) in spans))
    table, answerable = np.array(rows, np.float64), np.array([bool(each.answers) for each in examples])
    metrics = dict(zip(("f1", "exact_match", "exact_span"), table.mean(0).tolist(), strict=True))
    if answerable.any() and not answerable.all():
        metrics["f1_answerable"], metrics["exact_match_answerable"], _ = table[answerable].mean(0).tolist()
        metrics["exact_match_unanswerable"] = float(table[~answerable, 1].mean())
    if answerable.any():
        texts = [text for (_, text), wanted in zip(predicted, answerable, strict=True) if wanted]
        references = [[gold for _, gold in each.answers] for each in examples if each.answers]
        try:
            metrics |= {"bleu_1": bleu(texts, references, max_order=1), **rouge(texts, references)}
        except MissingExtraError as error:
            log.warning("BLEU and ROUGE are left out. %s", error)
    return Scores("f1", metrics, len(examples))
