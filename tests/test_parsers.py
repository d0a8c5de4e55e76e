"""Seeded properties of the parsers: what is written is read back, and damage gives a DataError, never a crash."""

import csv
import io
import json
import random
import zipfile
from importlib import import_module
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskzoo import Column, Data, DataError, Shape
from taskzoo_embedding.beir import read_retrieval
from taskzoo_ner.data import read_corpus
from taskzoo_qa.data import read_examples

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
SCORED = Shape("scored", (Column("a"), Column("b"), Column("score", kind="number")))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Data.of(name)


def pairs_of(alphabet):
    text = st.text(alphabet, max_size=6)
    return st.lists(st.tuples(text, text), min_size=1, max_size=5)


def pairs_in(data):
    return [(record.values["a"], record.values["b"]) for record in data.records(SCORED)]


def table(rows, delimiter=","):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows(rows)
    return content.getvalue()


def workbook(rows):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(content)
    return content.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def scored(pairs):
    return [("a", "b", "score"), *((*pair, 1) for pair in pairs)]


@settings(seeded, max_examples=150)
@given(pairs_of('xé ",;\n'), st.sampled_from(",;\t"))
def test_what_a_spreadsheet_writes_is_read_back(pairs, delimiter):
    assert pairs_in(saved("x.csv", table(scored(pairs), delimiter))) == pairs


@settings(seeded, max_examples=150)
@given(pairs_of('x "'))
def test_unquoted_tsv_keeps_every_row(pairs):
    content = "a\tb\tscore\n" + "".join(f"{a}\t{b}\t{number}\n" for number, (a, b) in enumerate(pairs))
    assert [row.values["score"] for row in saved("x.tsv", content).records(SCORED)] == list(range(len(pairs)))


@settings(seeded, max_examples=15)
@given(pairs_of('x7é🙂 "<&,\t\n'))
def test_a_workbook_is_read_back(pairs):
    assert pairs_in(saved("x.xlsx", workbook(scored(pairs)))) == pairs


@seeded
@given(pairs_of('x🙂 "\\[],\n\r\u2028\x85'), st.integers(1, 9), st.sampled_from([None, 1]), st.booleans())
def test_json_is_read_back_wherever_its_chunks_end(pairs, chunk_chars, indent, escaped):
    rows = [{"a": a, "b": b, "score": 1} for a, b in pairs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("taskzoo.data.json_files._CHUNK_CHARS", chunk_chars)
        assert pairs_in(saved("x.json", json.dumps(rows, indent=indent, ensure_ascii=escaped))) == pairs
    assert pairs_in(saved("x.jsonl", json_lines(rows))) == pairs


words = st.text("#=1é'-.\xa0", min_size=1, max_size=3)
phrases = st.tuples(st.lists(words, min_size=1, max_size=3), st.sampled_from([None, "PER", "creative-work"]))


@seeded
@given(
    st.lists(st.lists(phrases, min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from(["BBII", "SBIE", "UBIL"]),  # the prefixes of a lone, a first, an inner and a last word
    st.sampled_from(["\t", " ", " NN ", "\tNN\t"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_conll_gives_back_its_words_and_entities(sentences, scheme, gap, end):
    sentences = [[(["Ola"], "PER"), *sentence] for sentence in sentences]
    lines = []
    for sentence in sentences:
        for phrase, label in sentence:
            prefixes = scheme[0] if len(phrase) == 1 else scheme[1] + scheme[2] * (len(phrase) - 2) + scheme[3]
            lines += [word + gap + (f"{x}-{label}" if label else "O") for word, x in zip(phrase, prefixes, strict=True)]
        lines.append("")
    examples = read_corpus(saved("x.conll", end.join(lines))).examples
    for example, sentence in zip(examples, sentences, strict=True):
        assert example.input == [word for phrase, _ in sentence for word in phrase]
        found = [(" ".join(example.input)[start:stop], label) for start, stop, label in example.spans]
        assert found == [(" ".join(phrase), label) for phrase, label in sentence if label]


@seeded
@given(st.tuples(*[st.text('x🙂e\u0301 "\n', max_size=4)] * 3), st.sampled_from([None, 1]))
def test_squad_keeps_each_answer_in_its_place(parts, indent):
    before, answer, after = parts[0], parts[1] + "Z", parts[2]
    asked = {"question": "Who?", "answers": [{"text": answer, "answer_start": len(before)}]}
    document = {"data": [{"paragraphs": [{"context": before + answer + after, "qas": [asked]}]}]}
    (example,) = read_examples(saved("x.json", json.dumps(document, indent=indent)))
    assert example.answers == [(len(before + answer) - len(answer.lstrip()), answer.lstrip())]


ids = st.sampled_from([0, 7, "07", "7.5", "d-1", "MED 10", "é"])


@seeded
@given(st.dictionaries(st.tuples(ids, ids), st.integers(1, 3), min_size=1), st.booleans())
def test_beir_joins_its_three_files_by_id(grades, header):
    for stem, keys in zip(("queries", "corpus"), zip(*grades, strict=True), strict=True):
        saved(f"{stem}.jsonl", json_lines({"_id": key, "text": f"{stem} {key}"} for key in dict.fromkeys(keys)))
    rows = [("query-id", "corpus-id", "score")] * header + [(*key, grade) for key, grade in grades.items()]
    saved("qrels/test.tsv", table(rows, "\t"))
    found = read_retrieval(Data.of("."), Path("qrels/test.tsv").absolute())
    judged = zip(found.queries, found.grades, strict=True)
    assert {(query, found.documents[at]): grade for query, each in judged for at, grade in each.items()} == {
        (f"queries {query}", f"corpus {document}"): grade for (query, document), grade in grades.items()
    }


TEXTS = ["Zoë left Oslo, they say.", 'It was "fine" at first.', "Nobody knew where it went."]
PAIRS = [("sentence1", "sentence2", "score"), *((text, TEXTS[0], n + 0.5) for n, text in enumerate(TEXTS))]
ASKED = {"question": "Who?", "is_impossible": False, "answers": [{"text": "Zoë", "answer_start": 0}]}
BEIR = {
    "corpus.jsonl": [{"_id": n, "title": "T", "text": text} for n, text in enumerate(TEXTS)],
    "queries.jsonl": [{"_id": "q", "text": "Who?"}],
    "qrels/test.tsv": "query-id\tcorpus-id\tscore\nq\t0\t1\nq\t2\t2\n",
}
SAMPLES = {
    "embedding/x.csv": table(PAIRS),
    "embedding/headless.csv": table(PAIRS[1:], ";"),
    "embedding/x.xlsx": workbook(PAIRS),
    "classification/x.tsv": table([("text", "label"), *zip(TEXTS, "aba", strict=True)], "\t"),
    "classification/x.json": [{"text": text, "label": 1} for text in TEXTS],
    "ner/x.conll": "token\ttag\nZoë\tB-PER\nleft\tO\n\n-DOCSTART-\tO\n\nSan\tB-LOC\nRemo\tI-LOC\n",
    "ner/x.conllu": "# text = It is\n" + "".join(f"{n}\tis\t_\tAUX" + "\t_" * 6 + "\n" for n in ("1-2", 1, 2)),
    "ner/words.jsonl": [{"tokens": ["Zoë", "left"], "tags": ["B-PER", "O"]}],
    "ner/spans.jsonl": [{"text": TEXTS[0], "entities": [{"start": 0, "end": 3, "label": "PER"}, [9, 13, "LOC"]]}],
    "qa/x.json": {"data": [{"paragraphs": [{"context": TEXTS[0], "qas": [ASKED]}]}]},
    "qa/x.jsonl": [{"question": "Who?", "context": TEXTS[0], "answers": {"text": ["Zoë"], "answer_start": [0]}}],
    "generation/x.jsonl": [{"messages": [{"role": "user", "content": "Hi"}, {"from": "gpt", "value": "Ho"}]}],
    **{f"embedding/{name}": content for name, content in BEIR.items()},
}
SCRAPS = [*(bytes([x]) for x in b'",;\t\n\r \0\xff[]{}#O7'), b"\xef\xbb\xbf", b"\n\n", b"1e999", b"\\ud800", b"null"]
VALUES = [None, True, -1, 1.5, 10**30, float("nan"), "", " ", "\ud800", "x", [], [[]], [None], {}, {"text": []}]


def encoded(name, content):
    if isinstance(content, str | bytes):
        return content.encode() if isinstance(content, str) else content
    return "\n".join(map(json.dumps, content if name.endswith(".jsonl") else [content])).encode()


def damaged_bytes(content, rng):
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(content) + 1)
        content = content[:at] + rng.choice([b"", rng.choice(SCRAPS)]) + content[at + rng.choice([0, 1, 1, 5, 40]) :]
    return content


def damaged_value(value, rng, top=True):
    if not (value and isinstance(value, list | dict) and (top or rng.random() < 0.85)):
        return rng.choice(VALUES)
    key, copy = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    copy[key] = damaged_value(copy[key], rng, top=False)
    return copy


def damaged(name, content, rng):
    if isinstance(content, list | dict) and rng.random() < 0.6:
        return encoded(name, damaged_value(content, rng))
    if not name.endswith(".xlsx"):
        return damaged_bytes(encoded(name, content), rng)
    with zipfile.ZipFile(io.BytesIO(content)) as book, zipfile.ZipFile(copy := io.BytesIO(), "w") as written:
        for part in book.namelist():
            written.writestr(part, damaged_bytes(book.read(part), rng) if "sheet1" in part else book.read(part))
    return copy.getvalue()


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_damaged_file_is_read_or_refused_by_name(sample):
    task, _, name = sample.partition("/")
    read, rng, refused = import_module(f"taskzoo_{task}.data").read_samples, random.Random(0), 0
    for each, content in (BEIR if name in BEIR else {name: SAMPLES[sample]}).items():
        saved(f"set/{each}", encoded(each, content))
    assert read(Data.of("set")).labelled
    tries = 40 if name.endswith(".xlsx") else 200
    for _ in range(tries):
        saved(f"set/{name}", damaged(name, SAMPLES[sample], rng))
        try:
            json.dumps(read(Data.of("set")).inputs, ensure_ascii=False).encode()  # a tokenizer can take them
        except DataError as error:
            assert "set" in str(error)
            refused += 1
    assert 0 < refused < tries
