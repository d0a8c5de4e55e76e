"""`taskzoo run --input FILE`, to one file or to standard output."""

import csv
import json
import logging
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import taskzoo
from taskzoo import InputError
from taskzoo.progress import Progress

STORED = Path(__file__).parent / "stored"
EMBEDDING, CLASSIFIER = STORED / "embedding", STORED / "classification"

posix = pytest.mark.skipif(sys.platform == "win32", reason="uses signals and resource limits")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, *rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def argv(*arguments):
    return [sys.executable, "-m", "taskzoo", "run", *map(str, arguments)]


def files():
    return sorted(path.name for path in Path().iterdir())


def test_an_input_that_the_model_refuses_is_named_by_its_line(command, monkeypatch):
    monkeypatch.setattr("taskzoo.model.CHUNK_ITEMS", 2)
    source = saved("in.jsonl", "Ola", "Kim", "Zed", "rain " * 99)
    result = command("run", STORED / "generation", "--input", source, "-o", "out.jsonl", "--max-new-tokens", 1)
    assert "in.jsonl, line 4: the prompt has" in result.stderr
    assert files() == ["in.jsonl"]


def test_an_output_never_lands_among_the_inputs(command):
    saved("in/a.jsonl", "Ola")
    for output in ("in/a.jsonl", "in/new.jsonl"):
        assert "overlap" in command("run", EMBEDDING, "--input", "in", "-o", output).stderr
    assert [path.read_text() for path in Path("in").iterdir()] == ['"Ola"\n']


def test_a_dash_is_standard_input_or_output(command):
    result = command("run", EMBEDDING, "--input", "-", "-o", "-", stdin="Ola\n\nKim\n")
    assert [json.loads(line)["input"] for line in result.stdout.splitlines()] == ["Ola", "Kim"]
    assert (result.stderr, files()) == ("", [])


def test_standard_input_cannot_score_two_models(command):
    assert "only once" in command("evaluate", STORED / "mlm", STORED / "mlm", "--data", "-", stdin="Ola").stderr


def test_texts_and_pairs_share_a_parquet_file(command):
    sources = saved("a.jsonl", "Ola"), saved("b.jsonl", {"text": "Kim", "text_pair": "Zed"})
    command("run", CLASSIFIER, "--input", sources[0], "--input", sources[1], "-o", "out.parquet")
    assert pq.read_table("out.parquet")["input"].to_pylist() == ["Ola", '{"text":"Kim","text_pair":"Zed"}']


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_no_cell_is_a_formula(command, name, delimiter):
    formulas, others = ["=1+1", "\n=1", "\r=1", "-1+1", "@a"], ["-1", 'a",=1', "a\t=1", "a\n=1"]
    command("run", CLASSIFIER, "--input", saved("in.jsonl", *formulas, *others), "-o", name)
    with Path(name).open(newline="") as file:
        assert [row["input"] for row in csv.DictReader(file, delimiter=delimiter)] == [
            *(f"'{text}" for text in formulas),
            *others,
        ]


@posix
@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "job/", "-"])
def test_a_full_disk_is_named_and_spoils_nothing(command, output):
    import resource

    arguments = (EMBEDDING, "--input", saved("in.jsonl", *map(str, range(200))), "-o", output)
    if "." in output:
        Path(output).write_text("earlier")
    with Path("printed").open("w") as printed:
        result = subprocess.run(
            argv(*arguments),
            stdout=printed,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
        )
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1 and message.startswith("Error: Cannot write") and "File too large" in message
    if "." in output:
        assert (files(), Path(output).read_text()) == (["in.jsonl", output, "printed"], "earlier")
    assert command("run", *arguments).exit_code == 0


@posix
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGTERM"])
def test_a_run_keeps_others_out_and_leaves_the_earlier_file_if_stopped(command, stop):
    Path("out.jsonl").write_text("earlier")
    second = ("run", EMBEDDING, "Ola", "-o", "out.jsonl")
    with subprocess.Popen(argv(EMBEDDING, "--input", "-", "-o", "out.jsonl"), stdin=subprocess.PIPE) as first:
        # More than a chunk and a pipe hold, so results have been written by the time that it is all taken.
        first.stdin.write((b"a" * 999 + b"\n") * 700)
        first.stdin.flush()
        assert "Another process is writing" in command(*second).stderr
        first.send_signal(getattr(signal, stop))
        assert first.wait() == (130 if stop == "SIGTERM" else -signal.SIGKILL)
    assert Path("out.jsonl").read_text() == "earlier"
    assert command(*second).exit_code == 0
    assert files() == ["out.jsonl"]


def test_progress_in_a_log_counts_only_this_runs_pace(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "taskzoo")
    clock = iter([0, 1, 10, 20, 45])
    monkeypatch.setattr("taskzoo.progress.time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with Progress("Row") as progress:
        for done in (50, 51, 55, 60):
            progress.update(done, 100, "well")
        progress.update(1500, None)
    assert caplog.messages == ["Row 55 of 100 (55%), well, 1 min 30 s left", "Row 1,500"]


def test_progress_at_a_terminal_makes_way_for_messages(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    log = logging.getLogger("taskzoo")
    log.addHandler(logging.StreamHandler(sys.stderr))
    with Progress("Row") as progress:
        progress.update(7, None)
        log.warning("Oh")
    assert capsys.readouterr().err == "\rRow 7\r     \rOh\n"


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 10**400])
def test_an_option_must_be_a_finite_number(value):
    with pytest.raises(InputError, match="'temperature' must be a finite number"):
        taskzoo.load(STORED / "generation").predict(["Ola"], temperature=value)


def test_evaluate_does_not_ignore_a_length(pairs_file):
    with pytest.raises(InputError, match="Give max_length to `load`"):
        taskzoo.evaluate(taskzoo.load(EMBEDDING), pairs_file, max_length=8)
