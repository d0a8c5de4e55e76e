"""Texts or pairs, each with a class or a score."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from taskzoo import TEXT, Column, Data, DataError, Record, Samples, Shape
from taskzoo.data import number_in, show, speller, to_number
from taskzoo_classification.predict import Input

_ONE = (Column("text", (*TEXT.columns[0].aliases, "question", "query", "utterance", "comment", "message", "tweet")),)
_TWO = (
    Column("text", ("sentence1", "text1", "text_a", "sentence_a", "premise", "question1", "query", "question")),
    Column(
        "text_pair",
        ("sentence2", "text2", "text_b", "sentence_b", "hypothesis", "question2", "document", "passage", "sentence"),
    ),
)
_LABEL = Column("label", ("category", "class", "intent", "gold_label", "sentiment", "topic", "target"), "label")
_SCORE = Column("score", ("similarity", "similarity_score", "relevance", "rating", "label", "target"), "number")

PAIRS = Shape("pairs", _TWO)
_LABELLED = tuple(
    Shape(f"{noun} with a {target.name}", (*texts, target))
    for (noun, texts), target in product((("pairs", _TWO), ("texts", _ONE)), (_LABEL, _SCORE))
)


@dataclass(frozen=True)
class Examples:
    inputs: list[Input]
    records: list[Record]

    @classmethod
    def of(cls, records: list[Record]) -> "Examples":
        return cls([_input(record) for record in records], records)

    @cached_property
    def labels(self) -> list[str]:
        """Each is spelt as it first was."""
        found = (x.values["label"] if "label" in x.values else f"{x.values['score']:g}" for x in self.records)
        return list(map(speller(), found))

    @property
    def numeric(self) -> bool:
        return 2 * sum(number_in(label) is None for label in self.labels) <= len(self.labels)

    @property
    def scored(self) -> bool:
        """Whether the data holds scores: in a column named so, or as numbers that are not all whole."""
        if any("score" in record.values for record in self.records):
            return True
        return self.numeric and any((number_in(label) or 0) % 1 for label in set(self.labels))

    def scores(self) -> list[float]:
        found = []
        for record in self.records:
            value = record.values.get("score", record.values.get("label"))
            try:
                found.append(to_number(value))
            except ValueError as error:
                raise DataError(f"{record.place}: a score is needed here, but {show(value)} {error}.") from None
        if len(set(found)) < 2:
            raise DataError(f"{self.records[0].place} and all that follow have the same score. Give some that differ.")
        return found


def read_examples(data: Data) -> Examples:
    return Examples.of(list(data.records(*_LABELLED)))


def read_samples(data: Data) -> Samples:
    records = list(data.records(*_LABELLED, PAIRS, Shape("texts", _ONE)))
    unlabelled = [record for record in records if not record.values.keys() & {"label", "score"}]
    if 0 < len(unlabelled) < len(records):
        raise DataError(f"{unlabelled[0].place} has no label, but other data has. Give one kind.")
    return Samples([_input(record) for record in records], labelled=not unlabelled)


def _input(record: Record) -> Input:
    text: str = record.values["text"]
    return (text, record.values["text_pair"]) if "text_pair" in record.values else text
