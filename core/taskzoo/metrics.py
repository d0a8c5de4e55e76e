"""Arithmetic and metrics that several tasks use. All but ROUGE and BLEU need numpy only."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from taskzoo.errors import needs_extra

_WORD = re.compile(r"[^\W_]+")


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    """Over the last axis."""
    weights: NDArray[Any] = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    """Over the last axis."""
    shifted: NDArray[Any] = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def kl_divergence(expected_logits: ArrayLike, actual_logits: ArrayLike) -> NDArray[np.float64]:
    """In nats, over the last axis."""
    p, q = (log_softmax(np.asarray(each, np.float64)) for each in (expected_logits, actual_logits))
    return np.asarray((np.exp(p) * (p - q)).sum(-1))


def precision_recall_f1(correct: int, predicted: int, gold: int) -> tuple[float, float, float]:
    """From counts. A ratio of nothing is 0, as in conlleval."""
    return correct / max(predicted, 1), correct / max(gold, 1), 2 * correct / max(predicted + gold, 1)


def f1_by_label(gold: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    """Of every label on either side, in sorted order."""
    correct = Counter(a for a, b in zip(gold, predicted, strict=True) if a == b)
    golds, predictions = Counter(gold), Counter(predicted)
    return {x: precision_recall_f1(correct[x], predictions[x], golds[x])[2] for x in sorted(golds | predictions)}


def pearson(a: ArrayLike, b: ArrayLike) -> float:
    return float(np.corrcoef(np.asarray(a, np.float64), np.asarray(b, np.float64))[0, 1])


def spearman(a: ArrayLike, b: ArrayLike) -> float:
    return pearson(_ranks(a), _ranks(b))


def _ranks(values: ArrayLike) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, inverse, counts = np.unique(np.asarray(values), return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[inverse], np.float64)


def rouge(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Mean stemmed F-measures `rouge_1`, `rouge_2` and `rouge_l`, each prediction against its best reference."""
    with needs_extra("metrics", "ROUGE"):
        from rouge_score import rouge_scorer, tokenizers

    english = tokenizers.DefaultTokenizer(use_stemmer=True)

    class AnyScript:
        """The library's own tokenizer drops every letter outside ASCII, so equal Greek texts would score 0."""

        def tokenize(self, text: str) -> list[str]:
            words = _WORD.findall(text.lower())
            return [token for word in words for token in (english.tokenize(word) if word.isascii() else [word])]

    names = {"rouge1": "rouge_1", "rouge2": "rouge_2", "rougeL": "rouge_l"}
    scorer = rouge_scorer.RougeScorer(list(names), tokenizer=AnyScript())
    scores = [scorer.score_multi(golds, text) for text, golds in zip(predictions, references, strict=True)]
    return {name: float(np.mean([each[key].fmeasure for each in scores])) for key, name in names.items()}


def bleu(predictions: Sequence[str], references: Sequence[Sequence[str]], max_order: int = 4) -> float:
    """sacreBLEU's corpus score, from 0 to 1. Each prediction has one or more references."""
    with needs_extra("metrics", "BLEU"):
        from sacrebleu.metrics import BLEU

    streams = list(zip_longest(*references))
    score = BLEU(max_ngram_order=max_order, force=True).corpus_score(list(predictions), streams).score
    return min(float(score) / 100, 1.0)
