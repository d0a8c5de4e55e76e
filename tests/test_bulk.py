"""`taskzoo run --input FOLDER --output FOLDER`, in one process and on Ray."""

import csv
import datetime
import errno
import gzip
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import taskzoo
from taskzoo import DataError, OutputError
from taskzoo_serving.bulk import run_job

STORED = Path(__file__).parent / "stored"
EMBEDDING, CLASSIFIER = STORED / "embedding", STORED / "classification"

# Notes each load and each call, and kills its process in the fifth call that any process makes.
SABOTEUR = """
import os, signal
from pathlib import Path
import taskzoo

LOG = Path(os.environ["BULK_LOG"])

def note(line):
    with (LOG / "events").open("a") as file:
        print(line, file=file)

@taskzoo.hookimpl(wrapper=True)
def pipeline(request):
    made = yield
    note(f"load {os.getpid()}")
    predict = made.predict

    def fatal(inputs, options):
        if (LOG / "events").read_text().count("call") >= 4:
            try:
                (LOG / "killed").mkdir()
            except FileExistsError:
                pass
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        note(f"call {len(inputs)}")
        return predict(inputs, options)

    made.predict = fatal
    return made
"""

# In every Python process, Ray's included: an address off this machine is noted, and refused before it is used.
LOOPBACK_ONLY = """
import os, sys

def guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        with open(os.path.join(os.environ["BULK_LOG"], "outside"), "a") as file:
            print(host, sys.argv[0], file=file)
        raise OSError(f"{host} is off this machine")

sys.addaudithook(guard)
"""


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows), "utf-8")
    return path


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def outputs(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".taskzoo" not in path.parts)
    return {path.relative_to(folder).as_posix(): read(path) for path in sorted(paths)}


def rows(first, count):
    return [{"id": n, "text": f"Ola left {n} " + "x" * (n % 5)} for n in range(first, first + count)]


@pytest.fixture
def shards(tmp_path):
    """75 rows, in one shard of each format."""
    folder = tmp_path / "in"
    write_lines(folder / "a.jsonl", rows(0, 25))
    write_lines(folder / "deep/b.csv", ["id,text", *(f"{row['id']},{row['text']}" for row in rows(25, 25))])
    pq.write_table(pa.Table.from_pylist(rows(50, 25)), folder / "c.parquet")
    (folder / "_SUCCESS").touch()
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def sabotaged(install, tmp_path):
    """The environment of a command that meets SABOTEUR and LOOPBACK_ONLY."""
    points = "[taskzoo.watchers]\nsaboteur = saboteur\n"
    site = install("saboteur", points, saboteur=SABOTEUR, sitecustomize=LOOPBACK_ONLY).parent
    sys.path.remove(str(site))  # it is for other processes only
    return {**os.environ, "PYTHONPATH": str(site), "BULK_LOG": str(tmp_path)}


def events(tmp_path, kind):
    return [int(line.split()[1]) for line in (tmp_path / "events").read_text().splitlines() if line.startswith(kind)]


def argv(*arguments):
    return [sys.executable, "-m", "taskzoo", "run", *map(str, arguments)]


def test_each_shard_keeps_its_name_format_and_columns(command, shards, out):
    result = command("run", EMBEDDING, "--input", shards, "--output", out, "--dimensions", 5, "--json")
    assert json.loads(result.stdout) == {"files": 3, "rows": 75, "bad_rows": 0, "truncated": 0, "resumed_rows": 0}
    written = outputs(out)
    got = written["a.jsonl"] + written["deep/b.csv"] + written["c.parquet"]
    assert [(int(row["id"]), row["text"]) for row in got] == [tuple(row.values()) for row in rows(0, 75)]
    assert {tuple(row) for row in got} == {("id", "text", "result", "result_error")}
    vectors = [json.loads(row["result"]) if isinstance(row["result"], str) else row["result"] for row in got]
    expected = taskzoo.load(EMBEDDING).predict([row["text"] for row in got], dimensions=5)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@pytest.mark.parametrize("task", ["classification", "generation", "mlm", "ner", "qa"])
def test_every_task_gives_what_predict_gives(task, tmp_path, out):
    case = json.loads((STORED / "answers.json").read_bytes())[task]
    item = case["inputs"][0]
    source = write_lines(tmp_path / "in.jsonl", [item if isinstance(item, dict) else {"text": item}])
    run_job(STORED / task, source, out, options=case["options"])
    expected = taskzoo.plain(taskzoo.load(STORED / task).predict([item], **case["options"]))
    assert [row["result"] for row in read(out / "in.jsonl")] == expected


def test_parquet_keeps_its_types(tmp_path, out):
    table = pa.table(
        {
            "text": ["a", None],
            "small": pa.array([1, None], pa.int8()),
            "when": pa.array([1_700_000_000_123_456_789, 0], pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2024, 2, 1)] * 2,
            "price": [Decimal("1.10"), Decimal("-2.00")],
            "blob": [b"\xff\x00", b""],
            "nested": [{"tags": ["x"]}, {"tags": []}],
        }
    )
    pq.write_table(table, source := tmp_path / "in.parquet")
    run_job(EMBEDDING, source, out, allow_bad_rows=True)
    written = pq.read_table(out / "in.parquet")
    assert written.select(table.column_names).equals(pq.read_table(source))
    assert written.schema.field("result").type.value_type == pa.float32()
    assert written["result"].is_null().to_pylist() == [False, True]
    assert "in.parquet, row 2: text None is not text" in written["result_error"][1].as_py()

    run_job(EMBEDDING, source, tmp_path / "csv", allow_bad_rows=True, output_format="csv")
    first = read(tmp_path / "csv/in.csv")[0]
    assert [first[key] for key in ("day", "price", "blob", "nested")] == [
        "2024-02-01",
        "1.10",
        "/wA=",
        '{"tags":["x"]}',
    ]


def test_uneven_json_columns_are_kept_in_every_format(tmp_path):
    given = [
        {"text": "a", "id": 2**70, "n": 1, "mixed": "1", "odd": "\ud83d"},
        {"text": "b", "id": 1, "n": 2.5, "mixed": 1, "late": True},
    ]
    source = write_lines(tmp_path / "in.jsonl", given)
    written = {}
    for kind in ("jsonl", "parquet", "tsv"):
        run_job(CLASSIFIER, source, tmp_path / kind, output_format=kind, part_rows=1)
        written[kind] = [
            {k: v for k, v in row.items() if "result" not in k} for row in read(tmp_path / kind / f"in.{kind}")
        ]
    assert written["jsonl"] == given
    assert written["parquet"][1] == {"text": "b", "id": "1", "n": 2.5, "mixed": "1", "odd": None, "late": True}
    assert (written["parquet"][0]["id"], written["parquet"][0]["mixed"]) == (str(2**70), '"1"')
    assert written["tsv"][1] == {"text": "b", "id": "1", "n": "2.5", "mixed": "1", "odd": "", "late": "true"}


def test_a_spreadsheets_csv_keeps_every_column(tmp_path, out):
    with gzip.open(source := tmp_path / "in.CSV.gz", "wb") as file:
        file.write('\ufeff;Text;note;note\r\n0;"Zoë; left";a;b\r\n;;;\r\n1;Ola;c;d\r\n'.encode())
    run_job(CLASSIFIER, source, out)
    assert [list(row.items())[:4] for row in read(out / "in.csv")] == [
        [("1", "0"), ("Text", "Zoë; left"), ("note", "a"), ("4", "b")],
        [("1", "1"), ("Text", "Ola"), ("note", "c"), ("4", "d")],
    ]


def test_text_in_a_csv_never_becomes_a_formula(command, tmp_path, out):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t7", "＝1"]
    harmless = ["-3.5", "+1e5", "a=b"]
    source = write_lines(tmp_path / "in.jsonl", [{"text": text, "=note": text} for text in formulas + harmless])
    expected = [f"'{text}" for text in formulas] + harmless
    run_job(CLASSIFIER, source, out, output_format="csv")
    assert [(row["text"], row["'=note"]) for row in read(out / "in.csv")] == list(zip(expected, expected, strict=True))
    command("run", CLASSIFIER, "--input", source, "-o", tmp_path / "one.csv")
    assert [row["input"] for row in read(tmp_path / "one.csv")] == expected


def test_bad_rows_keep_their_place_and_are_reported(command, tmp_path, out):
    lines = [{"text": "Ola"}, '{"text": "cut', {"text": 3, "id": 7}, {"text": "rain " * 99}, {"id": 9}, {"text": "Zed"}]
    source = write_lines(tmp_path / "in/a.jsonl", lines)
    write_lines(tmp_path / "in/b.csv", ["id,text", "1,Kim", "2,too,many", "3,Ola"])
    arguments = ("run", STORED / "generation", "--input", source.parent, "-o", out, "--max-new-tokens", 2)
    result = command(*arguments)
    assert result.exit_code == 1 and "5 of the 9 rows" in result.stderr and "b.csv, line 3 has 3 cells" in result.stderr
    written = read(out / "a.jsonl")
    assert [row["result"] is None for row in written] == [False, True, True, True, True, False]
    for line, cause in {2: "not valid JSON", 3: "text 3 is not text", 4: "the prompt has", 5: "found the col"}.items():
        assert written[line - 1]["result_error"].startswith(f"{source}, line {line}: {cause}")
    assert written[2]["id"] == 7
    assert [row["id"] for row in read(out / "b.csv")] == ["1", "", "3"]
    # Running it again does not make them go away.
    assert "a.jsonl, line 2" in command(*arguments).stderr
    assert command(*arguments, "--allow-bad-rows").exit_code == 0


def test_a_shard_of_bad_rows_has_the_others_types(tmp_path, out):
    write_lines(tmp_path / "in/a.jsonl", ["{", "["])
    source = write_lines(tmp_path / "in/b.jsonl", ['"fine"'])
    assert run_job(EMBEDDING, source.parent, out, output_format="parquet", allow_bad_rows=True).bad_rows == 2
    bad, good = (pq.read_table(out / name) for name in ("a.parquet", "b.parquet"))
    assert bad["result"].null_count == 2 and bad["result"].type == good["result"].type


def test_a_value_that_only_parquet_holds_is_named(tmp_path, out):
    pq.write_table(pa.table({"text": ["a"], "day": pa.array([10**8], pa.date32())}), source := tmp_path / "in.parquet")
    with pytest.raises(DataError, match=r"in\.parquet has a value that only Parquet can hold"):
        run_job(EMBEDDING, source, out, output_format="jsonl")
    assert run_job(EMBEDDING, source, tmp_path / "kept").rows == 1


@pytest.mark.parametrize("count", [3, 500])
def test_a_wrong_option_stops_the_job_and_claims_nothing(count, tmp_path, out):
    source = write_lines(tmp_path / "in.jsonl", rows(0, count))
    with pytest.raises(DataError, match=f"None of the first {min(count, 100)} rows.*no prompt 'qury'"):
        run_job(EMBEDDING, source, out, options={"prompt_name": "qury"}, part_rows=50)
    assert outputs(out) == {}
    assert run_job(EMBEDDING, source, out).rows == count


def test_a_killed_job_resumes_with_no_row_lost_or_doubled(shards, out, sabotaged, tmp_path):
    job = argv(EMBEDDING, "--input", shards, "--output", out, "--part-rows", 10)
    assert subprocess.run(job, env=sabotaged, capture_output=True).returncode == -signal.SIGKILL
    assert list(outputs(out)) == ["a.jsonl"]
    again = subprocess.run(job, env=sabotaged, capture_output=True, text=True)
    assert again.returncode == 0 and "35 of 75 rows are done" in again.stderr, again.stderr
    assert sum(events(tmp_path, "call")) == 75
    run_job(EMBEDDING, shards, tmp_path / "whole", part_rows=10)
    assert outputs(out) == outputs(tmp_path / "whole")
    assert not any((out / ".taskzoo/parts").iterdir())


def test_a_job_resumes_after_a_failure_at_any_write(tmp_path, monkeypatch):
    source = write_lines(tmp_path / "in/a.jsonl", rows(0, 4))
    write_lines(tmp_path / "in/b.jsonl", rows(4, 2))
    run_job(CLASSIFIER, source.parent, tmp_path / "whole", part_rows=2)
    rename = Path.replace
    for writes in range(8):  # the job, three parts, and two outputs with their records
        left = iter(range(writes))

        def failing(path, target, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            return rename(path, target)

        with monkeypatch.context() as patch, pytest.raises(OutputError, match=r"No space left.*resume"):
            patch.setattr(Path, "replace", failing)
            run_job(CLASSIFIER, source.parent, tmp_path / str(writes), part_rows=2)
        run_job(CLASSIFIER, source.parent, tmp_path / str(writes), part_rows=2)
        assert outputs(tmp_path / str(writes)) == outputs(tmp_path / "whole")


def test_only_changed_new_or_deleted_files_are_done_again(shards, out, tmp_path):
    run_job(EMBEDDING, shards, out)
    moved = shutil.copytree(shards, tmp_path / "moved")
    assert run_job(shutil.copytree(EMBEDDING, tmp_path / "bundle"), moved, out, part_rows=7).resumed_rows == 75
    write_lines(shards / "a.jsonl", rows(100, 25))
    write_lines(shards / "d.txt", ["new"])
    write_lines(shards / "empty.csv", ["id,text"])
    (out / "c.parquet").unlink()
    report = run_job(EMBEDDING, shards, out)
    assert (report.files, report.rows, report.resumed_rows) == (4, 76, 25)
    assert [row["id"] for row in read(out / "a.jsonl")] == list(range(100, 125))
    assert read(out / "d.jsonl")[0]["text"] == "new"
    (shards / "a.jsonl").rename(shards / "renamed.jsonl")
    with pytest.raises(OutputError, match=r"a\.jsonl is the output of a file that is no longer an input"):
        run_job(EMBEDDING, shards, out)


def test_an_input_that_changes_meanwhile_gets_no_output(tmp_path, out):
    source = write_lines(tmp_path / "in.jsonl", rows(0, 3))
    with pytest.raises(DataError, match="changed while the job ran"):
        run_job(EMBEDDING, source, out, progress=lambda done, _: done and write_lines(source, rows(10, 3)))
    assert outputs(out) == {}


def test_another_jobs_results_are_never_mixed_in(shards, out):
    run_job(EMBEDDING, shards, out)
    with pytest.raises(OutputError, match="differs in its options"):
        run_job(EMBEDDING, shards, out, options={"dimensions": 3})
    with pytest.raises(OutputError, match="differs in its model"):
        run_job(CLASSIFIER, shards, out)
    with pytest.raises(OutputError, match="Another job is writing"):
        run_job(EMBEDDING, shards, out, progress=lambda *_: run_job(EMBEDDING, shards, out))


def test_one_jobs_output_is_anothers_input(shards, out, tmp_path):
    run_job(EMBEDDING, shards, out)
    with pytest.raises(DataError, match=r"already has a column 'result'.*--result-column"):
        run_job(CLASSIFIER, out, tmp_path / "both")
    run_job(CLASSIFIER, out, tmp_path / "both", result_column="label")
    assert list(read(tmp_path / "both/a.jsonl")[0]) == ["id", "text", "result", "result_error", "label", "label_error"]


def test_mistakes_are_refused_before_any_work(command, shards, out, tmp_path):
    def refusal(*arguments):
        result = command("run", EMBEDDING, *arguments)
        assert result.exit_code and not outputs(out)
        return result.stderr

    mine = write_lines(tmp_path / "mine/notes.txt", ["keep"])
    assert "neither an empty folder nor" in refusal("--input", shards, "-o", mine.parent)
    assert "overlap" in refusal("--input", shards, "-o", shards / "results")
    assert "is not a file" in refusal("--input", "-", "-o", out)
    assert "--ray needs --input, and a folder" in refusal("--input", shards, "-o", tmp_path / "a.jsonl", "--ray")
    assert "Add --ray" in refusal("--input", shards, "-o", out, "--ray-workers", 2)
    write_lines(shards / "z.jsonl", [{"comment": "no text here"}])
    assert "--columns text=HEADER" in refusal("--input", shards, "-o", out)
    (shards / "z.jsonl").write_bytes(b'{"text": "caf\xe9"}\n')
    assert "UTF-8" in refusal("--input", shards, "-o", out)
    write_lines(shards / "a.txt", ["clash"])
    assert "would both be written" in refusal("--input", shards, "-o", out)


def test_cut_text_is_counted(command, tmp_path, out):
    source = write_lines(tmp_path / "in.txt", ["rain " * 99, "sun"])
    assert (
        "1 input was cut at the model's limit of 64" in command("run", EMBEDDING, "--input", source, "-o", out).stderr
    )


def test_a_job_needs_neither_torch_nor_pyarrow(edge_command, tmp_path, out):
    source = write_lines(tmp_path / "in.csv", ["id,text", "1,Ola"])
    assert edge_command("run", CLASSIFIER, "--input", source, "-o", out).returncode == 0
    assert json.loads(read(out / "in.csv")[0]["result"])[0]["label"] in ("no", "yes")


def test_ray_gives_the_same_rows_though_a_worker_is_killed(shards, out, sabotaged, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    import psutil

    write_lines(shards / "bad.jsonl", [{"text": "fine"}, "{"])
    monkeypatch.chdir(tmp_path)
    job = argv(EMBEDDING, "--input", "in", "--output", "out", "--part-rows", 5, "--allow-bad-rows", "--ray")
    listening, programs = set(), set()
    with (tmp_path / "log").open("w") as log, psutil.Popen(job, env=sabotaged, stderr=log) as process:
        while process.poll() is None:
            try:
                for each in (process, *process.children(recursive=True)):
                    programs.update(Path(word).name for word in each.cmdline()[:3])
                    listening.update(x.laddr.ip for x in each.net_connections() if x.status == psutil.CONN_LISTEN)
                process.wait(1)
            except psutil.Error:  # it is still running, or one of its processes has just ended
                continue
    assert process.returncode == 0, (tmp_path / "log").read_text()

    run_job(EMBEDDING, "in", "whole", part_rows=5, allow_bad_rows=True)
    assert outputs(out) == outputs(tmp_path / "whole")
    assert (tmp_path / "killed").exists()
    loads = events(tmp_path, "load")
    assert len(loads) == len(set(loads)) > 1, "each worker process loads the bundle once"
    assert not (tmp_path / "outside").exists(), (tmp_path / "outside").read_text()
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "raylet" in programs and "dashboard.py" not in programs


def test_a_job_begun_alone_ends_on_a_running_cluster(shards, out, sabotaged, tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    from taskzoo_serving.bulk.ray_cluster import cluster

    job = argv(CLASSIFIER, "--input", shards, "--output", out, "--part-rows", 10, "--json")
    assert subprocess.run(job, env=sabotaged, capture_output=True).returncode == -signal.SIGKILL
    for name in ("PYTHONPATH", "BULK_LOG"):
        monkeypatch.setenv(name, sabotaged[name])
    on_terminate = signal.getsignal(signal.SIGTERM)
    with cluster():
        address = ray.get_runtime_context().gcs_address
        assert address.startswith("127.0.0.1:")
        done = subprocess.run([*job, "--ray", address, "--ray-workers", "1"], capture_output=True, text=True)
        with pytest.raises(taskzoo.InputError, match="room for 0 workers of 999 CPU"):
            run_job(CLASSIFIER, shards, tmp_path / "whole", ray=address, threads=999)
    assert done.returncode == 0 and "object store" not in done.stderr, done.stderr
    assert json.loads(done.stdout)["resumed_rows"] == 35
    assert sum(events(tmp_path, "call")) == 75 and len(events(tmp_path, "load")) == 2
    assert not (tmp_path / "outside").exists(), (tmp_path / "outside").read_text()
    run_job(CLASSIFIER, shards, tmp_path / "whole", part_rows=10)
    assert outputs(out) == outputs(tmp_path / "whole")
    assert signal.getsignal(signal.SIGTERM) is on_terminate


def test_an_address_without_a_cluster_is_refused_at_once(command, shards, out):
    pytest.importorskip("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for given, cause in {address: "refused", f"ray://{address}": "cannot run through", "6379": "not an"}.items():
            result = command("run", EMBEDDING, "--input", shards, "-o", out, "--ray", given)
            assert result.exit_code == 1 and cause in result.stderr and "HOST:PORT" in result.stderr
