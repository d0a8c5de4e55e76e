"""The tasks' own readers, on files as people and other programs write them."""

import json
from pathlib import Path

import pytest

from taskzoo import Data, DataError
from taskzoo.data import warn_once
from taskzoo_classification import data as classification
from taskzoo_classification.evaluate import model_names
from taskzoo_generation import data as generation
from taskzoo_ner import data as ner
from taskzoo_qa import data as qa


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warn_once.cache_clear()


def saved(name, content, **columns):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return Data.of(name, columns)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ('tag\ttoken\nO\t"\nB-LOC\tSan\nI-LOC\tRemo\n', {}),
        ('Word\tNER\tPOS\tnote\n"\tO\t.\t-\nSan\tB-LOC\tNNP\t-\nRemo\tI-LOC\tNNP\t-\n', {}),
        ('\nsentence\tword\tlabel\n\n7\t"\tO\n7\tSan\tB-LOC\n7\tRemo\tI-LOC\n', {}),
        ('word\tpos\tgold\n"\t.\tO\nSan\tNNP\tB-LOC\nRemo\tNNP\tI-LOC\n', {"tags": "gold"}),
        ('"token"\t"tag"\n""""\t"O"\n"San"\t"B-LOC"\n"Remo"\t"I-LOC"\n', {}),
        ('""""\tO\nSan\tB-LOC\nRemo\tI-LOC\n', {}),
        ('0 " O\n1 San B-LOC\n2 Remo I-LOC\n', {}),
        ('" O\nSan B-LOC\nRemo i-loc\n', {}),
        ('O "\nB-LOC San\nI-LOC Remo\n', {"tokens": "2", "tags": "1"}),
    ],
)
def test_tables_of_tagged_words_read_alike(text, columns):
    corpus = ner.read_corpus(saved("x.tsv", text, **columns))
    assert corpus == ner.Corpus([ner.Example(['"', "San", "Remo"], [(2, 10, "LOC")])], plain=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("O in\nB-LOC Oslo\n", "column 1 looks like tags.*--columns tokens=2,tags=1"),
        ("1\tin\tO\t-\n2\tOslo\tB-LOC\tchecked\n", "column 3 looks like tags.*--columns tags=3"),
        ("word pos gold\nin IN O\nOslo NNP B-LOC\n", "column 3 looks like tags.*--columns tags=3"),
        ("sentence word tag\n1 Oslo B-LOC\n2 Ola B-PER\n", "line 1: sentences are told apart only by 'sentence'"),
        ("word tag\n1 Oslo B-LOC\n", "line 2 has 3 columns, but the header has 2"),
        ("Oslo 1.0\nis 0.0\n", "the tag 1.0 is a number"),
    ],
)
def test_tagged_words_in_doubt_are_refused(text, message):
    with pytest.raises(DataError, match=message):
        ner.read_corpus(saved("x.conll", text))


def test_spans_that_cut_words_are_reported(caplog):
    ner.read_corpus(saved("x.jsonl", {"text": "Ola's 北京市", "entities": [[0, 3, "PER"], [6, 8, "LOC"]]}))
    assert not caplog.messages
    ner.read_corpus(saved("x.jsonl", {"text": "Ola left Oslo", "entities": [[0, 2, "PER"], [9, 12, "LOC"]]}))
    assert "line 1: 'Ol' starts or ends inside a word" in caplog.text and "(2)" in caplog.text


ASKED = {"question": "Who?", "answers": [{"text": "Zed", "answer_start": 3}]}
SQUAD = {"version": "1.1", "data": [{"paragraphs": [{"context": "So Zed", "qas": [ASKED]}]}]}


@pytest.mark.parametrize(
    "content",
    [
        SQUAD,
        {"data": [{**ASKED, "context": "So Zed"}]},
        [{**ASKED, "context": "So Zed"}],
        {**ASKED, "passage": "So Zed", "note": '"data": ['},
    ],
)
def test_questions_on_one_line_of_json(content):
    (example,) = qa.read_examples(saved("x.json", content))
    assert (example.input["context"], example.answers) == ("So Zed", [(3, "Zed")])


def test_squad_is_not_held_to_the_limit_of_a_line(monkeypatch):
    monkeypatch.setattr("taskzoo.data.files.MAX_CHARS", 10)
    assert len(qa.read_examples(saved("x.json", SQUAD))) == 1


def test_spellings_of_a_label_are_one_class():
    examples = classification.read_examples(saved("x.csv", "text,label\na,Shop\nb,ｓｈｏｐ\nc,1\nd,1.0\ne,01\n"))
    assert examples.labels == ["Shop", "Shop", "1", "1", "01"]
    assert model_names(["1.0", "０"], ["bad", "good"]) == {"1.0": "good", "０": "bad"}


def test_scores_in_a_label_column_read_the_same_from_json_and_csv():
    rows = [{"text": "a", "label": label} for label in (1, 2, 2.5)]
    for data in (saved("x.json", rows), saved("x.csv", "text,label\na,1\na,2\na,2.5")):
        examples = classification.read_examples(data)
        assert (examples.scored, examples.scores()) == (True, [1, 2, 2.5])


def test_roles_are_read_however_they_are_typed():
    messages = [{"role": "User ", "content": "Hi"}, {"role": " GPT", "content": "Ho"}]
    (chat,) = generation.read_examples(saved("x.jsonl", {"messages": messages}))
    assert [message["role"] for message in chat] == ["user", "assistant"]
