import csv
import gzip
import io
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskzoo.data import TEXT, Column, Data, Shape
from taskzoo.errors import DataError, MissingExtraError

A, B = Column("a", ("sentence1",)), Column("b", ("sentence2",))
SCORED = Shape("scored", (A, B, Column("score", ("label",), "number")))
NLI = Shape("nli", (A, B, Column("label", kind="label")))
PAIRS = Shape("pairs", (A, B))
LABELLED = Shape("labelled", (*TEXT.columns, Column("label", kind="label")))
SHAPES = (SCORED, NLI, PAIRS, LABELLED, TEXT)
CLEAN = [{"a": "NA", "b": "one, two", "score": 3.5}, {"a": "ĉu", "b": "null", "score": 1.0}]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    raw = content.encode() if isinstance(content, str) else content
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(raw)
    return name


def read(name, content, shapes=SHAPES, **columns):
    return [record.values for record in Data.of(write(name, content), columns).records(*shapes)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", 'a,b,score\nNA,"one, two",3.5\nĉu,null,1'),
        ("x.csv", 'NA,"one, two",3.5\nĉu,null,1\n'),
        ("x.csv", 'a, b, score\nNA, "one, two", 3.5\nĉu, null, 1\n'),
        ("X.CSV", '\ufeffSentence 1,SENTENCE_2,Score\r\n\r\nNA,"one, two",3.5\r\n,,\r\nĉu,null,1\r\n'),
        ("x.csv", "My pairs;;\n\nscore;a;b\n3,5;NA;one, two\n1,000;ĉu;null\n"),
        ("x.csv", "NA;one, two;3,5\nĉu;null;1,0\n"),
        ("x.csv", "a\tb\tscore\t\nNA\tone, two\t3,5\nĉu\tnull\t1\t\n"),
        ("x.tsv", '"a"\t"b"\t"score"\n"NA"\t"one, two"\t3.5\n"ĉu"\t"null"\t1\n'),
        ("x.jsonl", "\n\n".join(map(json.dumps, CLEAN))),
        ("x.json", "\n".join(map(json.dumps, CLEAN))),
        ("x.json", json.dumps(CLEAN, indent=2)),
        ("x.json.GZ", gzip.compress(json.dumps(CLEAN).encode(), mtime=0)),
    ],
)
def test_every_spelling_gives_the_same_records(name, content):
    assert read(name, content) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "a,b,score\nx,y,1\nx,y\n", "line 3 has 2 cells"),
        ("x.csv", "a,b,score\nx,y,1\nx,y,z,1\n", "line 3 has 4 cells"),
        ("x.csv", 'a,b,score\n"x\nx",y,1\nx,y,nan\n', "line 4: score 'nan' is not a finite"),
        ("x.csv", "a,b,score\nx,y,high\n", "line 2: score 'high'"),
        ("x.csv", 'a,b,score\nx,y,"1,234"\n', "decimals or thousands"),
        ("x.csv", 'a,b\nx,y\n"x,y\nx,y\n', "line 3: a quoted cell"),
        ("x.csv", "left,right,mark\nx,y,1\n", "'left', 'right', 'mark'.*--columns name=header"),
        ("x.csv", "left,right\nThe cat sat down.,A dog ran off.\n", "--columns name=header"),
        ("x.csv", "Good,review\nWhy,question\nBad,review\n", "header or data"),
        ("x.csv", "made,today\na,b\nx,y\n", "title or data"),
        ("x.csv", "Report,,\nx,y,1\nz,y,2\n", "looks like a title"),
        ("x.csv", "a,b\nx,y\na,b\n", "line 3 repeats the header"),
        ("x.csv", "text,text\nx,y\n", "two columns"),
        ("x.csv", "text,label\nx, \n", "not a label"),
        ("x.csv", "text,label\n", "no records"),
        ("x.tsv", 'text\n"x\ny"\n', "may open a cell"),
        ("x.txt", " \n", "no records"),
        ("x.txt", "café".encode("cp1252"), "x.txt is not UTF-8"),
        ("x.json", '["café"]'.encode("cp1252"), "x.json is not UTF-8"),
        ("x.txt.gz", b"plain", "gzip"),
        ("x.parquet", b"plain", "Parquet"),
        ("x.jsonl", '{"text": 1}', "line 1: text 1 is not text"),
        ("x.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("x.jsonl", '{"text": "x"}\n{"other": "y"}', "line 2: found the columns"),
        ("x.jsonl", '{"text": "x"}\n{"text"', "line 2: not valid JSON"),
        ("x.json", '[{"text": "x"}, 3]', "item 2: 3 is not an object"),
        ("x.json", '[{"text": "x"}', "not valid JSON"),
        ("x.json", '["x"] ["y"]', "More follows"),
        pytest.param("x.json", "[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_errors_name_cause_and_place(name, content, message):
    with pytest.raises(DataError, match=message):
        read(name, content)


def test_kinds_choose_between_shapes():
    assert read("x.csv", "label,a,b\nneutral,x,y\n") == [{"a": "x", "b": "y", "label": "neutral"}]
    assert read("x.csv", "I like it a lot,good\nI do not like it,good\n", [LABELLED])[0]["label"] == "good"
    with pytest.raises(DataError, match="column numbers"):
        read("x.csv", "good,fine film\ngood,fun\n", [LABELLED])
    assert read("x.csv", "The cat sat down.,A cat is sitting.\n") == [
        {"a": "The cat sat down.", "b": "A cat is sitting."}
    ]


def test_columns_by_name_and_number():
    content = "id,Left side,right,mark\n7,x,y,2\n"
    expected = [{"a": "x", "b": "y", "score": 2.0}]
    assert read("x.csv", content, a="left_side", b="right", score="mark") == expected
    assert read("x.csv", content, a="2", b="3", score="4") == expected
    assert read("x.csv", "2,y,x\n", a="3", b="2", score="1") == expected
    with pytest.raises(DataError, match="line 1: found the columns"):
        read("x.csv", "id,text,What did you think of it?\n1,x,y\n", text="2")
    with pytest.raises(DataError, match="txet"):
        read("x.csv", content, txet="right")
    with pytest.raises(DataError, match="text=absent"):
        read("x.csv", "text\nx\n", text="absent")


def test_optional_columns_vary_by_row():
    shape = Shape("s", (*TEXT.columns, Column("tags", kind="any", required=False)))
    content = '{"text": ""}\n{"text": "b", "tags": [1]}\n{"text": "c", "tags": null}\n"d"\n'
    assert read("x.jsonl", content, [shape]) == [{"text": ""}, {"text": "b", "tags": [1]}, {"text": "c"}, {"text": "d"}]


@pytest.mark.parametrize("texts", [['"open', "mid", 'close"'], ['" a " b', '"never closed'], ['5" disk', '"whole"']])
def test_stray_quotes_in_tsv_are_text(texts):
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert [row["text"] for row in read("x.tsv", content)] == texts


def test_folders():
    write("d/b.txt", "two\n\n")
    write("d/a/a.csv", "text\none\n")
    write("d/.DS_Store", b"\0")
    assert [(r.values["text"], Path(r.place).name) for r in Data.of(Path("d")).records(TEXT)] == [
        ("one", "a.csv, line 2"),
        ("two", "b.txt, line 1"),
    ]
    write("d/c.CoNLL.gz", gzip.compress(b"x\tO\r\n\r\n"))
    parts = Data.of("d").split()
    assert [part.suffix for part in parts] == [".csv", ".txt", ".conll"]
    assert [line for _, line in parts[2].lines()] == ["x\tO", ""]
    for data in Data.of("d"), parts[2]:
        with pytest.raises(DataError, match="no known type"):
            next(data.records(TEXT))
    with pytest.raises(DataError, match=r"Cannot read absent\.txt"):
        next(Data.of(["d/b.txt", "absent.txt"]).records(TEXT))


def test_plain_text_fits_only_one_text():
    with pytest.raises(DataError, match="read as plain text"):
        read("x.txt", "x\ty\n", [PAIRS])


def test_standard_input_stays_open(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\n one\n")))
    assert [(r.values, r.place) for r in Data.of("-").records(TEXT)] == [({"text": " one"}, "standard input, line 2")]
    assert not sys.stdin.closed


def test_document():
    assert Data.of(write("x.json", '\ufeff{"data": []}')).document() == {"data": []}
    with pytest.raises(DataError, match="line 2, column 1"):
        Data.of(write("x.json", "{\n")).document()


def test_long_lines_are_refused(monkeypatch):
    monkeypatch.setattr("taskzoo.data.files.MAX_CHARS", 10)
    with pytest.raises(DataError, match="line 2 is longer"):
        read("x.txt", "short\n" + "x" * 11)


def test_json_lists_stream():
    write("x.json", json.dumps([{"text": "x" * 1000}] * 5000))
    tracemalloc.start()
    count = sum(1 for _ in Data.of("x.json").records(TEXT))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak_bytes < 1_500_000
    assert read("x.json", json.dumps(["x" * 300_000])) == [{"text": "x" * 300_000}]


def test_parquet(monkeypatch):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(CLEAN), "x.parquet")
    assert [record.values for record in Data.of("x.parquet").records(*SHAPES)] == CLEAN
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MissingExtraError, match="parquet"):
        next(Data.of("x.parquet").records(TEXT))


def test_hub(monkeypatch):
    import datasets

    def load_dataset(repo, config, split):
        assert (repo, config, split) == ("org/set", "mnli", "train[:2]")
        rows = datasets.Dataset.from_dict({"a": ["x", "x"], "b": ["y", "y"], "label": [1, -1]})
        return rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    records = Data.of("hf:org/set:mnli:train[:2]").records(*SHAPES)
    assert next(records).values == {"a": "x", "b": "y", "label": "yes"}
    with pytest.raises(DataError, match="row 2: label -1 marks a row without a label"):
        next(records)
    with pytest.raises(DataError, match="names no split"):
        next(Data.of("hf:org/set").records(TEXT))


def test_hub_tags_come_by_name(monkeypatch):
    import datasets

    features = datasets.Features({"tags": datasets.List(datasets.ClassLabel(names=["O", "B-PET"]))})
    rows = datasets.Dataset.from_dict({"tags": [[1, 0]]}, features)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: rows)
    (record,) = Data.of("hf:org/set:train").records(Shape("tagged", (Column("tags", kind="any"),)))
    assert record.values == {"tags": ["B-PET", "O"]}


def test_import_is_light():
    code = "import sys, taskzoo.data; assert not {'pyarrow', 'datasets'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def texts(alphabet):
    return st.lists(st.tuples(st.text(alphabet, max_size=6), st.text(alphabet, max_size=6)), min_size=1, max_size=5)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(texts('xé ",;\n'), st.sampled_from(",;\t"))
def test_what_a_spreadsheet_writes_is_read_back(pairs, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("a", "b", "score"), *((*pair, 1) for pair in pairs)])
    assert [(row["a"], row["b"]) for row in read("x.csv", content.getvalue())] == pairs


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(texts('x "'))
def test_unquoted_tsv_keeps_every_row(pairs):
    content = "a\tb\tscore\n" + "".join(f"{a}\t{b}\t{number}\n" for number, (a, b) in enumerate(pairs))
    assert [row["score"] for row in read("x.tsv", content)] == list(range(len(pairs)))
