"""The data that embedding models are trained and scored on."""

from dataclasses import dataclass

from taskzoo import TEXT, Column, Data, DataError, Samples, Shape

SCORED_PAIRS = Shape(
    "scored pairs",
    (
        Column("sentence1", ("text1", "sentence_a", "text_a", "question1", "s1")),
        Column("sentence2", ("text2", "sentence_b", "text_b", "question2", "s2")),
        Column("score", ("similarity", "similarity_score", "relatedness", "relatedness_score"), "number"),
    ),
)


@dataclass(frozen=True)
class Pairs:
    firsts: list[str]
    seconds: list[str]
    scores: list[float]


def read_pairs(data: Data) -> Pairs:
    rows = [record.values for record in data.records(SCORED_PAIRS)]
    pairs = Pairs(*([row[column.name] for row in rows] for column in SCORED_PAIRS.columns))
    if len(set(pairs.scores)) < 2:
        raise DataError(f"Every pair in {', '.join(data.sources)} has the same score. Give pairs whose scores differ.")
    return pairs


def read_samples(data: Data) -> Samples:
    records = list(data.records(SCORED_PAIRS, TEXT))
    shapes = {record.shape: record.place for record in records}
    if len(shapes) > 1:
        places = " and ".join(f"{shape} ({place})" for shape, place in shapes.items())
        raise DataError(f"The data mixes {places}. Give one kind.")
    texts = [value for record in records for name, value in record.values.items() if name != "score"]
    return Samples(texts, labelled=SCORED_PAIRS.name in shapes)
