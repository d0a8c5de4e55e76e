"""Questions with their answers: SQuAD's nested JSON, or a flat record for each question."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from taskzoo import Column, Data, DataError, InputError, Samples, Shape, check_text, keeps, whole
from taskzoo.data import show, whole_number_in

QUESTIONS = Shape("questions", (Column("question", ("query",)), Column("context", ("passage", "paragraph", "text"))))
ANSWERED = Shape(
    "answered questions",
    (
        *QUESTIONS.columns,
        Column("answers", ("answer", "answer_text"), "any"),
        Column("answer_start", ("start",), "any", required=False),
    ),
)

_NESTED = re.compile(r'\s*\{.*?"(data|paragraphs)"\s*:\s*\[', re.DOTALL)
"""How SQuAD's layout starts. A .json file may also be a list of flat records, or JSON Lines."""


@dataclass(frozen=True)
class Example:
    input: dict[str, str]
    answers: list[tuple[int, str]] | None
    """Where each starts, and its text. Empty if the context has no answer, and None if the data does not say."""
    place: str


def read_examples(data: Data) -> list[Example]:
    examples = _read(data)
    for each in examples:
        if each.answers is None:
            raise DataError(f"{each.place} has no answers. Add them; for an unanswerable question, an empty list.")
    return examples


def read_samples(data: Data) -> Samples:
    examples = _read(data)
    unlabelled = [each for each in examples if each.answers is None]
    if 0 < len(unlabelled) < len(examples):
        raise DataError(f"{unlabelled[0].place} has no answers, but other questions have. Give one kind.")
    return Samples([each.input for each in examples], labelled=not unlabelled)


def _read(data: Data) -> list[Example]:
    examples = []
    for part in whole(data).split():
        if part.suffix == ".json" and _NESTED.match(part.head()):
            if not (found := list(_squad(part.document(), part.sources[0]))):
                raise DataError(f"{part.sources[0]} holds no questions. Add some, or leave it out.")
            examples += found
        else:
            examples += [_example(each.values, each.place) for each in part.records(ANSWERED, QUESTIONS)]
    return [each for each in examples if keeps(data, each.input["context"])]


def _squad(document: Any, name: str) -> Iterator[Example]:
    def listed(parent: Any, key: str, place: str) -> Iterator[tuple[int, Any]]:
        if not isinstance(parent, dict) or not isinstance(parent.get(key), list):
            raise DataError(f'{place} has no list "{key}". Use SQuAD\'s layout, or a .jsonl with a question a line.')
        return enumerate(parent[key], 1)

    for a, article in listed(document, "data", name):
        if isinstance(article, dict) and "question" in article:  # as transformers' examples store them
            yield _example(article, f"{name}, question {a}")
            continue
        for p, paragraph in listed(article, "paragraphs", f"{name}, article {a}"):
            place = f"{name}, article {a}, paragraph {p}"
            for q, asked in listed(paragraph, "qas", place):
                values = {**asked, "context": paragraph.get("context")} if isinstance(asked, dict) else {}
                yield _example(values, f"{place}, question {q}")


def _example(values: Mapping[str, Any], place: str) -> Example:
    try:
        item = {key: check_text(values.get(key), f"the {key}") for key in ("question", "context")}
    except InputError as error:
        raise DataError(f"{place}: {error}") from None
    for key, text in item.items():
        if not text.strip():
            raise DataError(f"{place}: the {key} is empty. Fill it in, or remove the question.")
    if values.get("is_impossible") is True:
        return Example(item, [], place)
    if "answers" not in values:
        return Example(item, None, place)
    answers = _answers(values["answers"], values.get("answer_start"), place)
    return Example(item, [_located(item["context"], start, text, place) for start, text in answers], place)


def _answers(value: Any, start: Any, place: str) -> list[tuple[Any, str]]:
    listed, starts = (value["text"], value.get("answer_start")) if _has(value, list) else (value, start)
    if not isinstance(listed, list):
        listed, starts = [listed], [starts]
    starts = [None] * len(listed) if starts is None else starts
    readable = all(each is None or isinstance(each, str) or _has(each, str) for each in listed)
    if not (readable and isinstance(starts, list) and len(starts) == len(listed)):
        raise DataError(
            f'{place}: cannot read the answers {show(value)}. Write [{{"text": "Oslo", "answer_start": 9}}].'
        )
    return [
        (at, each) if isinstance(each, str) else (each.get("answer_start", each.get("start")), each["text"])
        for each, at in zip(listed, starts, strict=True)
        if each
    ]


def _has(answer: Any, kind: type) -> bool:
    """Whether it is an object whose text is of that kind."""
    return isinstance(answer, Mapping) and isinstance(answer.get("text"), kind)


def _located(context: str, start: Any, text: str, place: str) -> tuple[int, str]:
    """An answer without a start is taken to be its first occurrence."""
    if start in (None, "") and (start := context.find(text)) < 0:
        raise DataError(f"{place}: the answer {show(text)} is not in the context. Copy it from there exactly.")
    at = whole_number_in(start)
    if at is None or at < 0 or not text.strip() or not context.startswith(text, at):
        raise DataError(
            f"{place}: the context does not have the answer {show(text)} at {show(start if at is None else at)}. "
            "Count answer_start in code points from 0, or leave it out."
        )
    return at + len(text) - len(text.lstrip()), text.strip()
