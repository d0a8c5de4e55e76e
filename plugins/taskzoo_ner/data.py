"""The data that taggers are trained and scored on. Every format becomes labelled spans of characters."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from taskzoo import TEXT, Column, Data, DataError, InputError, Record, Samples, Shape, check_text, keeps, whole
from taskzoo.data import show, speller, to_label, warn_once, whole_number_in
from taskzoo.data.sources import CONLL_SUFFIXES
from taskzoo.words import word_spans
from taskzoo_ner.conll import Sentence, looks_like_conll, read_conll
from taskzoo_ner.predict import Input, spans_of, text_of
from taskzoo_ner.tags import chunks, has_prefix, is_outside, mostly_prefixed, part_of

_TOKENS = Column("tokens", ("words",), "any")
WORDS = Shape("words", (_TOKENS,))
TAGGED_WORDS = Shape(
    "tagged words", (_TOKENS, Column("tags", ("ner_tags", "labels", "ner", "upos", "pos_tags"), "any"))
)
SPANS = Shape("spans", (*TEXT.columns, Column("entities", ("spans", "ents", "labels", "label"), "any")))

_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".xlsx")

Labelled = tuple[int, int, str]
"""Start, end and label."""


@dataclass(frozen=True)
class Example:
    input: Input
    spans: list[Labelled]


@dataclass(frozen=True)
class Corpus:
    examples: list[Example]
    plain: bool
    """Whether every word has a tag of its own, such as its part of speech, and there are no entities."""


def read_corpus(data: Data) -> Corpus:
    return _kept(data, _corpus(list(_items(data, labelled=True))))


def read_samples(data: Data) -> Samples:
    items = list(_items(data, labelled=False))
    texts = [item for item in items if isinstance(item, Record)]
    if not texts:
        return Samples([each.input for each in _kept(data, _corpus(items)).examples], labelled=True)
    if len(texts) < len(items):
        raise DataError(f"{texts[0].place} has no labels, but other data has. Give one kind.")
    return Samples([each.values["text"] for each in texts], labelled=False)


def _kept(data: Data, corpus: Corpus) -> Corpus:
    """The side of a held-out split. The tagging scheme is judged on the whole, so that both sides agree on it."""
    return Corpus([each for each in corpus.examples if keeps(data, text_of(each.input))], corpus.plain)


def _items(data: Data, labelled: bool) -> Iterator[Sentence | Example | Record]:
    for part in whole(data).split():
        if part.suffix in _RECORD_SUFFIXES or part.sources[0].startswith("hf:"):
            yield from _record_items(part, labelled)
            continue
        lines = list(part.lines())
        if labelled or part.suffix in CONLL_SUFFIXES or "tags" in part.columns or looks_like_conll(lines):
            yield from read_conll(lines, part.columns, part.suffix == ".conllu")
        elif part.suffix == ".tsv":
            yield from part.records(TEXT)
        else:
            yield from (Record(TEXT.name, {"text": line}, place) for place, line in lines if line.strip())


def _record_items(part: Data, labelled: bool) -> Iterator[Sentence | Example | Record]:
    cut = []
    for record in part.records(TAGGED_WORDS, SPANS, *(() if labelled else (TEXT,))):
        if record.shape == SPANS.name:
            yield (example := _example(record))
            cut += [f"{record.place}: {show(text)}" for text in _cut_words(record.values["text"], example.spans)]
        else:
            yield record if record.shape == TEXT.name else _sentence(record)
    if cut:
        warn_once(
            f"{cut[0]} starts or ends inside a word, and taggers find whole words. Such entities "
            f"({len(cut):,}) suggest wrong offsets: count code points from 0, with the end one past the last."
        )


def _corpus(items: list[Any]) -> Corpus:
    sentences = [item for item in items if isinstance(item, Sentence)]
    counts = Counter(tag for sentence in sentences for tag in sentence.tags)
    prefixed = mostly_prefixed(counts)
    # Bare types among many O are the IO scheme.
    plain = not prefixed and not is_outside(counts.most_common(1)[0][0])
    if plain and len(sentences) < len(items):
        raise DataError(f"{sentences[0].places[0]} has plain tags, but other data has entities. Give one kind.")
    if counts and all(whole_number_in(tag) is not None for tag in counts):
        raise _numbered(*next((each.places[0], each.tags[0]) for each in sentences if each.tags))
    unlike = {tag for tag in counts if prefixed and not (is_outside(tag) or has_prefix(tag))}
    for sentence in sentences:
        for tag, place in zip(sentence.tags, sentence.places, strict=True):
            if tag in unlike:
                raise DataError(f"{place}: the tag {show(tag)} is unlike the others. Write O, or one such as B-PER.")
    spell = str if plain else speller()
    parts = {tag: (place, spell(kind)) for tag in counts for place, kind in [part_of(tag, plain)]}
    examples = []
    for item in items:
        if isinstance(item, Sentence):
            spans, found = spans_of(item.words), chunks(map(parts.__getitem__, item.tags))
            examples.append(Example(item.words, [(spans[first][0], spans[last][1], x) for x, first, last in found]))
        else:
            examples.append(Example(item.input, [(start, end, spell(x)) for start, end, x in item.spans]))
    return Corpus(examples, plain)


def _numbered(place: str, tag: object) -> DataError:
    return DataError(
        f"{place}: the tag {tag} is a number, and each model numbers its tags differently. Write names, such as B-PER."
    )


def _sentence(record: Record) -> Sentence:
    words, tags = record.values["tokens"], record.values["tags"]
    if not (isinstance(words, list) and isinstance(tags, list)):
        raise DataError(f"{record.place}: tokens and tags must be lists. Use JSON Lines, or a CoNLL file.")
    if len(words) != len(tags):
        raise DataError(f"{record.place} has {len(words)} tokens but {len(tags)} tags. Give each token one tag.")
    if number := [tag for tag in tags if isinstance(tag, int)]:
        raise _numbered(record.place, number[0])
    try:
        texts = [check_text(each, "each token and tag") for each in (*words, *tags)]
        if not all(texts) or any(map(str.isspace, tags)):
            raise InputError("a token or a tag is empty. Fill it in, or remove both.")
    except InputError as error:
        raise DataError(f"{record.place}: {error}") from None
    return Sentence(words, [tag.strip() for tag in tags], [record.place] * len(words))


def _example(record: Record) -> Example:
    text, entities = record.values["text"], record.values["entities"]
    if not isinstance(entities, list):
        raise DataError(f"{record.place}: the entities {show(entities)} are not a list. For none, write [].")
    spans = sorted({_span(text, entity, record.place) for entity in entities})
    for before, after in pairwise(spans):
        if after[0] < before[1]:
            raise DataError(f"{record.place}: {before} and {after} overlap, but a word has one tag. Keep one of them.")
    return Example(text, spans)


def _span(text: str, entity: Any, place: str) -> Labelled:
    match entity:
        case (
            [first, stop, str(label)]
            | {"start": first, "end": stop, "label": str(label)}
            | {"start": first, "end": stop, "type": str(label)}
        ) if (start := whole_number_in(first)) is not None and (end := whole_number_in(stop)) is not None:
            covered = text[start:end]
        case _:
            raise DataError(f'{place}: {show(entity)} is no entity. Write {{"start": 0, "end": 3, "label": "PER"}}.')
    stated = entity.get("text", covered) if isinstance(entity, dict) else covered
    if not 0 <= start < end <= len(text) or not covered.strip() or stated != covered:
        raise DataError(
            f"{place}: {show(entity)} covers {show(covered)} in a text of {len(text)} characters. "
            "Count offsets in code points from 0, with the end one past the last."
        )
    try:
        return end - len(covered.lstrip()), start + len(covered.rstrip()), to_label(label)
    except ValueError as error:
        raise DataError(f"{place}: {show(label)} {error}.") from None


def _cut_words(text: str, spans: list[Labelled]) -> list[str]:
    def inside(at: int) -> bool:
        return at > 0 and word_spans(text[at - 1 : at + 1]) == [(0, 2)]

    return [text[start:end] for start, end, _ in spans if inside(start) or inside(end)]
