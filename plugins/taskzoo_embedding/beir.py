"""Retrieval data in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from taskzoo import Column, Data, DataError, Shape, keeps, whole
from taskzoo.data import reading, show, warn_once

Use = Literal["training", "scoring", "any"]

_TRAINING = ("train",)
_SCORING = ("test", "dev", "validation")

_ENTRIES = Shape(
    "documents or queries",
    (
        Column("_id", ("doc_id", "corpus_id", "query_id", "qid", "pid"), "label"),
        Column("title", required=False),
        Column("text", ("contents", "content", "query")),
    ),
)
_JUDGEMENTS = Shape(
    "judgements",
    (
        Column("query_id", ("qid",), "label"),
        Column("corpus_id", ("doc_id", "pid"), "label"),
        Column("score", ("relevance", "rel", "grade"), "number"),
    ),
)


@dataclass(frozen=True)
class Retrieval:
    queries: list[str]
    documents: list[str]
    grades: list[dict[int, float]]
    """For each query, by the index of each judged document. A negative index is one that the corpus lacks."""
    own: list[int | None]
    """For each query, the document that is the query itself, and so no result."""


def find_qrels(data: Data, source: str, use: Use) -> Path | None:
    """The judgements that a source stands for: itself if it lies in qrels/, or the split of a BEIR folder for `use`."""
    held_out = data != whole(data)  # of the training split
    splits = {"training": _TRAINING, "scoring": _TRAINING if held_out else _SCORING, "any": _TRAINING + _SCORING}[use]
    path = Path(source)
    if path.absolute().parent.name.lower() == "qrels" and path.is_file():
        return path.absolute()
    if not (folder := next((x for x in _listed(path) if x.name.lower() == "qrels" and x.is_dir()), None)):
        return None
    if found := _child(folder, splits):
        return found
    names = [file.name for file in _listed(folder)]
    raise DataError(f"{folder} has no {splits[0]}.tsv, only {show(names)}. Name one of its files instead of {source}.")


def read_retrieval(data: Data, qrels: Path) -> Retrieval:
    """The queries that `qrels` judges and `data` keeps, and the whole corpus."""
    if data.columns:
        raise DataError(f"{qrels} is in BEIR's layout, whose columns are fixed. Leave out --columns.")
    texts = dict(_entries(qrels, "queries"))
    corpus = dict(_entries(qrels, "corpus"))
    indexes = {key: index for index, key in enumerate(corpus)}
    grades: dict[str, dict[int, float]] = {}
    absent: list[str] = []
    regraded = []
    for record in Data.of(qrels).records(_JUDGEMENTS):
        query, document, grade = record.values.values()
        if query not in texts:
            raise DataError(f"{record.place}: no query has the id {show(query)}. Add it, or remove the row.")
        if document not in corpus:
            absent.append(f"{record.place}: no document has the id {show(document)}")
        judged, index = grades.setdefault(query, {}), indexes.get(document, -len(absent))
        if judged.get(index, grade) != grade:
            regraded.append(f"{record.place} gives a query and a document another score than an earlier line")
        judged[index] = grade
    if not any(index >= 0 and grade > 0 for each in grades.values() for index, grade in each.items()):
        raise DataError(f"{qrels} finds no document of the corpus relevant. Check its ids, and use scores above 0.")
    if absent:  # Some published sets have a few.
        warn_once(f"{absent[0]}. Such documents ({len(absent):,}) count as not found.")
    if regraded:
        warn_once(f"{regraded[0]}. Of such repeats ({len(regraded):,}), the last counts, as in BEIR.")
    kept = [key for key in grades if keeps(data, texts[key])]
    return Retrieval(
        [texts[key] for key in kept],
        list(corpus.values()),
        [grades[key] for key in kept],
        [indexes[key] if key in corpus and corpus[key].endswith(texts[key]) else None for key in kept],
    )


def read_corpora(data: Data, use: Use) -> list[str]:
    """Every document of the sources that are in BEIR's layout, judged or not."""
    judgements = filter(None, (find_qrels(data, source, use) for source in data.sources))
    return [text for qrels in judgements for _, text in _entries(qrels, "corpus")]


def _listed(folder: Path) -> list[Path]:
    with reading(str(folder)):
        return sorted(folder.iterdir()) if folder.is_dir() else []


def _child(folder: Path, stems: Sequence[str]) -> Path | None:
    """The file of the first stem that has one, in any format. BEIR's own name goes before a copy beside it."""
    for stem in stems:
        found = [x for x in _listed(folder) if x.name.lower().partition(".")[0] == stem]
        found = [x for x in found if x.name.lower() in (f"{stem}.jsonl", f"{stem}.tsv")] or found
        if len(found) > 1:
            raise DataError(f"{folder} has both {found[0].name} and {found[1].name}. Move one away.")
        if found:
            return found[0]
    return None


def _entries(qrels: Path, stem: str) -> Iterator[tuple[str, str]]:
    """(id, text). A title goes before its text, as in BEIR."""
    if not (path := _child(qrels.parent.parent, (stem,))):
        raise DataError(f"{qrels.parent.parent} has no {stem}.jsonl. Put it beside the folder qrels.")
    seen = set()
    for record in Data.of(path).records(_ENTRIES):
        key = record.values["_id"]
        if key in seen:
            raise DataError(f"{record.place} repeats the id {show(key)}. Give each its own.")
        seen.add(key)
        yield key, f"{record.values.get('title', '')} {record.values['text']}".strip()
