"""The data that embedding models are trained and scored on."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple

from taskzoo import TEXT, Column, Data, DataError, Record, Samples, Shape, whole
from taskzoo.data import SAMPLE_ROWS, label_key, show, warn_once, whole_number_in
from taskzoo_embedding.beir import Use, find_qrels, read_corpora, read_retrieval


class Kind(StrEnum):
    SCORED = "scored pairs"
    NLI = "labelled pairs"
    POSITIVE = "positive pairs"
    """With or without a negative."""
    CLASSES = "labelled texts"
    TEXTS = "texts"


class Example(NamedTuple):
    kind: Kind
    texts: tuple[str, ...]
    target: Any = None
    """A score, an NLI label's `CLOSENESS`, or a class."""


ENTAILED, NEUTRAL, OPPOSED = 1.0, 0.5, 0.0
_SAME = ("equivalent", "duplicate", "paraphrase", "similar", "relevant", "match")
CLOSENESS = {
    **dict.fromkeys(("entailment", "entails", *_SAME, "yes", "true"), ENTAILED),
    "neutral": NEUTRAL,
    **dict.fromkeys(("contradiction", "contradictory", "dissimilar", "irrelevant", "no", "false"), OPPOSED),
    **{prefix + name: OPPOSED for prefix in ("not", "non") for name in ("entailment", *_SAME)},
}
_NO_AGREEMENT = "-"
"""How SNLI and MultiNLI mark a pair on which their annotators did not agree."""

_ONE = ("text1", "sentence_a", "text_a", "question1", "s1")
_OTHER = ("text2", "sentence_b", "text_b", "question2", "s2")
_QUERY = ("query", "question")
_ANSWER = ("answer", "passage", "document", "context", "pos")
PAIR = (
    Column("sentence1", (*_ONE, "premise", "anchor", *_QUERY, "text")),
    Column("sentence2", (*_OTHER, "hypothesis", "positive", *_ANSWER, "sentence", "text_pair")),
)
_SCORES = ("similarity", "similarity_score", "relatedness", "relatedness_score", "relevance", "rating", "is_duplicate")
_LABELS = ("gold_label", "entailment_label", "entailment_judgment", "labels")

SCORED_PAIRS = Shape(Kind.SCORED, (*PAIR, Column("score", _SCORES, "number")))
_NUMBERED_PAIRS = Shape("numbered pairs", (*PAIR, Column("label", _LABELS, "number")))
_SHAPES = (
    SCORED_PAIRS,
    _NUMBERED_PAIRS,
    Shape(Kind.NLI, (*PAIR, Column("label", _LABELS, "label", may_be_unlabelled=True))),
    Shape(
        "triplets",
        (
            Column("anchor", (*_QUERY, "sent0")),
            Column("positive", (*_ANSWER, "sent1")),
            Column("negative", ("neg", "negative1", "hard_negative", "hard_neg")),
        ),
    ),
    Shape(Kind.POSITIVE, (Column("anchor", _QUERY), Column("positive", _ANSWER))),
    # Beside a column that is not understood, these names may be those of any pairs, contradictions among them.
    Shape(Kind.POSITIVE, (Column("anchor", ("sentence1", *_ONE)), Column("positive", ("sentence2", *_OTHER))), True),
    Shape(Kind.CLASSES, (*TEXT.columns, Column("label", ("category", "class", "intent", "topic"), "label"))),
    TEXT,
)
_KINDS = {"triplets": Kind.POSITIVE, _NUMBERED_PAIRS.name: Kind.SCORED, TEXT.name: Kind.TEXTS}
_MOST_CLASSES = 4
"""NLI's three, and the -1 of a row without a label."""


def read_examples(data: Data, use: Use) -> Iterator[Example]:
    """A stream. Of retrieval data, each query with each of its relevant documents."""
    for source in data.sources:
        one = replace(data, sources=(source,))
        if qrels := find_qrels(data, source, use):
            found = read_retrieval(one, qrels)
            for query, grades in zip(found.queries, found.grades, strict=True):
                relevant = (found.documents[index] for index, grade in grades.items() if index >= 0 and grade > 0)
                yield from (Example(Kind.POSITIVE, (query, document)) for document in relevant)
        else:
            for part in one.split():
                yield from _file_examples(part)


def one_kind(examples: Iterable[Example], data: Data, remedy: str = "Give one kind.") -> Kind:
    kinds = list(dict.fromkeys(example.kind for example in examples))
    if len(kinds) != 1:
        problem = f"mixes {' and '.join(kinds)}. {remedy}" if kinds else "has no rows to use here. Give more."
        raise DataError(f"The data ({', '.join(data.sources)}) {problem}")
    return kinds[0]


def read_samples(data: Data) -> Samples:
    examples = list(read_examples(data, "any"))
    unlabelled = sum(example.kind == Kind.TEXTS for example in examples)
    if 0 < unlabelled < len(examples):
        raise DataError(f"The data ({', '.join(data.sources)}) mixes bare texts with labelled ones. Give one kind.")
    texts = [text for example in examples for text in example.texts]
    return Samples(texts + read_corpora(data, "any"), labelled=not unlabelled)


def closeness(label: str) -> float | None:
    return CLOSENESS.get(re.sub(r"[\s_-]", "", label_key(label)))


def _file_examples(part: Data) -> Iterator[Example]:
    unlabelled = 0
    for number, record in enumerate(part.records(*_SHAPES)):
        if number == 0:
            _refuse_class_numbers(part, record)
            _refuse_unread_labels(part, record)
        kind = _KINDS.get(record.shape) or Kind(record.shape)
        target = record.values.get("score", record.values.get("label"))
        texts = tuple(value for name, value in record.values.items() if name not in ("score", "label"))
        if kind != Kind.NLI:
            yield Example(kind, texts, label_key(target) if kind == Kind.CLASSES else target)
        elif target in (None, _NO_AGREEMENT):
            unlabelled += 1
        elif (value := closeness(target)) is not None:
            yield Example(kind, texts, value)
        else:
            raise DataError(
                f"{record.place}: the label {show(target)} does not say how alike the texts are. "
                "Use entailment, neutral and contradiction, or similar and dissimilar, or scores."
            )
    if unlabelled:
        warn_once(f"Leaving out the pairs of {part.sources[0]} that are marked as having no label ({unlabelled:,})")


def _refuse_unread_labels(part: Data, first: Record) -> None:
    """Every pair would be taken for a positive one if its label passed for a text, or lay in an unknown column."""
    if "anchor" not in first.values or part.columns:
        return
    sample = list(islice(whole(part).records(*_SHAPES), SAMPLE_ROWS))
    for name in first.stored:
        cells = {str(record.stored.get(name)) for record in sample}
        worded = all(closeness(cell) is not None for cell in cells)
        numbered = 1 < len(cells) < len(sample) and set(map(whole_number_in, cells)) <= {0, 1, 2}
        recurs = first.by_position and 2 * len(cells) <= len(sample) and all(len(x.split()) == 1 for x in cells)
        if worded or numbered or recurs:
            raise DataError(
                f"{part.sources[0]}: the column {show(name)} may hold labels of the pairs: {show(sorted(cells))}. "
                "If so, head it `label`. If every pair is positive, say so with `--columns anchor=...,positive=...`."
            )


def _refuse_class_numbers(part: Data, first: Record) -> None:
    """GLUE has 0 for entailment, so its numbers taken as scores would train a model backwards."""
    name = "label" if first.shape == _NUMBERED_PAIRS.name else "score"
    if name == "score" and not (first.shape == SCORED_PAIRS.name and first.by_position):
        return
    seen = set()
    for record in whole(part).records(*_SHAPES):
        seen.add(record.values[name])
        if record.values[name] % 1 or (first.by_position and len(seen) > _MOST_CLASSES):
            return
    if first.by_position and not seen <= {-1, 0, 1, 2, 3}:
        return
    header = next((key for key in first.stored if re.search("label|judgment", key, re.IGNORECASE)), "label")
    as_scores = "sentence1=1,sentence2=2,score=3" if first.by_position else f"score={header.strip()}"
    raise DataError(
        f"{part.sources[0]} labels its pairs with the whole numbers {show(sorted(map(int, seen)))}, which may be "
        f"classes or scores. If higher means more alike, add `--columns {as_scores}`. If they are classes, name them "
        "in order from 0, as in `--columns label.names=entailment/neutral/contradiction` for GLUE's MNLI."
    )
