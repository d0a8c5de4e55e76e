import datetime
import gzip
import io
import json
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from taskzoo.data import TEXT, BadRow, Column, Data, Shape, warn_once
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
    warn_once.cache_clear()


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
        ("x.csv", "sep=|\nNA|one, two|３．５\nĉu|null|1\n"),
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
        ("x.csv", "\ufeffa,b\nx,y\n" * 2, "line 3 repeats the header"),
        ("x.csv", "text,text\nx,y\n", "two columns"),
        ("x.csv", "text,label\nx, \n", "not a label"),
        ("x.csv", "text,label\n", "no records"),
        ("x.tsv", 'text\n"x\ny"\n', "may open a cell"),
        ("x.txt", " \n", "no records"),
        ("x.txt", "café noir".encode("cp1252"), "x.txt is not UTF-8 text, at 'caf\ufffd noir'"),
        ("x.txt", "tea\n".encode("utf-16"), "x.txt is not UTF-8"),
        ("x.xlsx", b"plain", "not a whole xlsx"),
        ("x.CoNLL", "Ada\tB-PER\n", "a word and its tags"),
        ("x.xls", b"plain", "Save it as .xlsx"),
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
        ("x.json", '["x', r"item 1: not valid JSON \(Unterminated string\)"),
        pytest.param("x.csv", "x," * 20_000, "line 1 has more than 16,384 cells", id="wide"),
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
        with pytest.raises(DataError, match="a word and its tags"):
            next(data.records(TEXT))
    write("d/a/a.bin", b"x")
    with pytest.raises(DataError, match="no known type"):
        next(Data.of("d").records(TEXT))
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


@pytest.mark.parametrize(
    ("name", "start", "more", "message"),
    [
        ("x.txt", "short\n", "x", "line 2 is longer than 32,000,000"),
        ("x.csv", 'text\n"', "x" * 999 + "\n", "line 2: a quoted cell runs past 32,000,000"),
        ("x.json", '["short", "', "x", "item 2: .* longer than 32,000,000"),
    ],
    ids=["line", "cell", "item"],
)
def test_reading_stops_at_the_limit(name, start, more, message):
    """Past it lies damage, which a reader that went on would report instead."""
    million = gzip.compress(more.encode() * (1_000_000 // len(more)))
    with pytest.raises(DataError, match=message):
        read(f"{name}.gz", gzip.compress(start.encode()) + million * 33 + b"damage")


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
    code = "import sys, taskzoo.data; assert not {'pyarrow', 'datasets', 'openpyxl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def workbook(name="x.xlsx", **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def values(source, shapes=SHAPES):
    return [record.values for record in Data.of(source).records(*shapes)]


ROWS = [["a", "b", "score"], ["NA", "one, two", 3.5], ["ĉu", "null", 1]]
NOTES = [["These pairs were scored in May."], ["Ask before you change them."]]


@pytest.mark.parametrize(
    "sheets",
    [
        {"s": ROWS},
        {"s": ROWS[1:]},
        {"s": [["My pairs"], [], [None, "A", "B", "Score"], [None, *ROWS[1], "=1+1"], [], [None, "ĉu", "null", "1,0"]]},
        {"notes": NOTES, "empty": [], "s": ROWS, "hidden": ROWS},
    ],
)
def test_workbooks_read_as_their_csv_does(sheets):
    assert values(workbook("X.XLSX", **sheets)) == CLEAN


def test_cells_become_text_as_a_spreadsheet_shows_them():
    cells = [7.0, 0.1 + 0.2, True, datetime.date(2020, 1, 2), "a_x000D_\nb", None]
    found = values(workbook(s=[["label", "text"], *([1.0, cell] for cell in cells)]))
    assert found == [{"text": text, "label": "1"} for text in ("7", "0.3", "true", "2020-01-02", "a\nb", "")]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"s": [*ROWS, ["x", "#N/A", 1]]}, "sheet 's', row 4: b '#N/A' is an error"),
        ({"s": [*ROWS, ["x", "=A2", 1]]}, "row 4: b '=A2' .* formula without a stored result"),
        ({"s": [*ROWS, ["Total", None, 4.5]]}, "row 4 looks like a row of totals"),
        ({"notes": NOTES, "s": [["left", "right", "mark"], *ROWS[1:]]}, "found the columns.*x.xlsx:SHEET"),
        ({"train": ROWS, "test": ROWS}, "Name one, as in 'x.xlsx:train'"),
        ({"s": []}, "holds no records"),
    ],
)
def test_workbook_errors(sheets, message):
    with pytest.raises(DataError, match=message):
        values(workbook(**sheets))


def test_a_sheet_by_name(monkeypatch):
    workbook(one=ROWS[:2], two=ROWS)
    assert values("x.xlsx:two") == CLEAN
    with pytest.raises(DataError, match=r"no sheet 'three'.*'one', 'two'"):
        values("x.xlsx:three")
    monkeypatch.setattr("taskzoo.data.workbooks.MAX_UNPACKED_BYTES", 100)
    with pytest.raises(DataError, match="unpacks to more than 100 bytes"):
        values("x.xlsx:two")


def test_class_numbers_take_the_users_names():
    names = {"label.names": "bad / good"}
    found = read("x.csv", "text,label\nx,1\ny,0.0\nz,Good\n", **names)
    assert [row["label"] for row in found] == ["good", "bad", "good"]
    with pytest.raises(DataError, match=r"line 2: label '2' is not the number.*'bad', 'good'"):
        read("x.csv", "text,label\nx,2\n", **names)
    with pytest.raises(DataError, match="needs the names"):
        read("x.csv", "text,label\nx,0\n", **{"label.names": "bad"})


def test_an_accent_typed_in_two_ways_is_one_label():
    assert {row["label"] for row in read("x.csv", "text,label\nx,é\ny,e\u0301\n")} == {"é"}


def test_rows_go_on_past_a_bad_one():
    write("x.csv", "id,text,label\n1,x,a\n2,y\n3,z, \n4,w,b\n")
    rows = list(Data.of("x.csv").rows(LABELLED))
    assert [isinstance(row, BadRow) for row in rows] == [False, True, True, False]
    assert [row.stored.get("id") for row in rows] == ["1", None, "3", "4"]


def test_one_column_keeps_commas_that_no_quotes_guard():
    assert read("x.csv", 'text\nOne, two\nThree\n"a; b"\n') == [{"text": x} for x in ("One, two", "Three", "a; b")]
    with pytest.raises(DataError, match="line 2 has 2 cells"):
        read("x.csv", "text\nfine,good\ndull,bad\n")


def test_a_column_of_labels_does_not_pass_for_a_second_text():
    rows = "".join(f"It is number {n} here.,{'ab'[n % 2]},checked\n" for n in range(6))
    with pytest.raises(DataError, match="column numbers"):
        read("x.csv", rows, [NLI])


def test_a_fraction_among_whole_numbers_makes_them_scores():
    content = "\n".join(json.dumps({"a": "x", "b": "y", "label": label}) for label in (1, 2.0, 2.5))
    assert [row["score"] for row in read("x.jsonl", content, [NLI, SCORED])] == [1, 2, 2.5]


def test_empty_texts_are_kept_and_counted(caplog):
    assert [row["text"] for row in read("x.csv", "text,label\nx,a\n,a\n ,b\n")] == ["x", "", " "]
    assert caplog.messages == ["x.csv, line 3: text is empty. Such texts (2) are used as they are."]


def test_a_last_row_that_may_be_totals_is_reported(caplog):
    assert len(read("x.csv", "text,label\ntotal,1\nfine,1\nTotal,2\n")) == 3
    assert caplog.messages == ["x.csv, line 4 is read as data. If it is a row of totals, remove it: ['Total', '2']."]


def test_columns_chosen_for_plain_text_do_not_pass_in_silence(caplog):
    assert read("x.txt", "id,review\n", text="review") == [{"text": "id,review"}]
    assert "--columns does not apply" in caplog.text


def test_the_remedy_names_the_column_that_is_missing():
    with pytest.raises(DataError, match="--columns label=HEADER"):
        read("x.csv", "review,stars\nfine,3\n", [NLI, LABELLED])


def test_data_is_named_by_paths(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setenv("USERPROFILE", str(Path.cwd()))
    assert values("~/" + write("x.txt", "one")) == [{"text": "one"}]
    with pytest.raises(DataError, match="Save it as a file"):
        Data.of([{"text": "one"}])


def test_a_digest_follows_the_content_and_the_sheet():
    digests = [Data.of(write(name, text)).digest() for name, text in {"a.xlsx": "1", "b.xlsx": "1", "c": "2"}.items()]
    assert digests[0] == digests[1] != digests[2]
    assert Data.of("a.xlsx:one").digest() not in (Data.of("a.xlsx:two").digest(), digests[0])


def test_a_late_cell_beside_a_sheets_table_is_kept():
    *_, last = Data.of(workbook(s=[["text", "label"], *[["x", "a"]] * 200, ["y", "b", "note"]])).records(LABELLED)
    assert last.stored == {"text": "y", "label": "b", "3": "note"}


def test_a_row_number_past_a_spreadsheets_limit_is_not_counted_up_to(monkeypatch):
    monkeypatch.setattr("taskzoo.data.workbooks.MAX_ROWS", 1000)
    with zipfile.ZipFile(workbook(s=ROWS)) as book, zipfile.ZipFile("y.xlsx", "w") as damaged:
        for name in book.namelist():
            damaged.writestr(name, book.read(name).replace(b'<row r="3"', b'<row r="3000000000"'))
    with pytest.raises(DataError, match="more than 1,000 rows"):
        values("y.xlsx")


def test_parquet_columns_that_python_cannot_take():
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table([["x"], ["y"]], names=["text", "text"]), "x.parquet")
    with pytest.raises(DataError, match="two columns named 'text'"):
        values("x.parquet")
    pq.write_table(pa.table({"text": pa.array([b"caf\xe9"]).view(pa.string())}), "x.parquet")
    with pytest.raises(DataError, match="in the column 'text'"):
        values("x.parquet")
