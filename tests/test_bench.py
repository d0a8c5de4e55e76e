import json
import os
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

import taskzoo
from taskzoo.bench import compare, race
from taskzoo.bench.process import Contestant, Process
from taskzoo.bench.race import Entrant, Workload, best_setting, split
from taskzoo.bench.report import table
from taskzoo.cli import cli

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Its clock moves only by what `predict` adds, so every timing is known exactly.
FAKE = """
import os, threading, time

class Runner:
    def __init__(self, config):
        self.config, self.now, self.built = config, 0.0, None
        self.held = b"x" * config.get("hold", 0)
        time.perf_counter = lambda: self.now
        print("libraries print")

    def predict(self, inputs, batch_size=4, repeat=1):
        if "diary" in self.config:
            with open(self.config["diary"], "a") as file:
                print(self.config["name"], *inputs, file=file)
        self.now += self.config.get("rebuild_s", 0) * (batch_size != self.built)
        self.built = batch_size
        self.now += sum(inputs) / 1000 * (1 + abs(batch_size - 4))
        return [[item] * repeat for item in inputs][self.config.get("lose", 0):]

    def spin(self):
        threading.Thread(target=lambda: [0 for _ in iter(int, 1) if 0], daemon=True).start()
        return os.getpid()

    def fail(self):
        raise KeyError("no such layer")

    def crash(self):
        os.write(2, b"last words")
        os._exit(3)
"""


@pytest.fixture
def enter(tmp_path, monkeypatch):
    monkeypatch.setattr(race, "_STARTS", 1)
    script = tmp_path / "fake.py"
    script.write_text(FAKE)
    with ExitStack() as stack:
        yield lambda name="fake", settings=None, **config: Entrant(
            stack, Contestant(name, script, {"name": name, **config}, settings or {}), 0, {}
        )


@pytest.fixture
def bundle(embedding_bundle):
    return taskzoo.Bundle.open(embedding_bundle)


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(race, "_STARTS", 1)
    return lambda *arguments: CliRunner().invoke(cli, ["bench", "--seconds", "0.3", *map(str, arguments)])


def test_contestants_take_turns_on_the_same_inputs(enter, tmp_path):
    diary = tmp_path / "diary"
    race.race([enter("a", diary=diary), enter("b", diary=diary)], Workload("w", [[1, 2], [3, 4], [5]], [9]))
    assert diary.read_text().splitlines()[-6:] == ["a 1 2", "b 1 2", "b 3 4", "a 3 4", "a 5", "b 5"]


def test_throughput_is_at_the_best_setting_and_leaves_out_warm_up(enter):
    entrant = enter(settings={"batch_size": (1, 2, 4, 8, 16, 32, 64)}, rebuild_s=9)
    race.race([entrant], Workload("w", [[10] * 5, [30] * 5], [500] * 64))
    timing = entrant.timings["w"]
    assert timing.setting == {"batch_size": 4}
    assert [timing.per_s, *timing.rounds_per_s] == pytest.approx([50, 100, 100 / 3])


def test_latency_percentiles(enter):
    entrant = enter()
    race.race([entrant], Workload("w", split(range(1, 201), 3), [1], per_call=1))
    timing = entrant.timings["w"]
    assert (timing.p50_ms, timing.p99_ms, timing.calls) == pytest.approx((100.5, 198, 200))


def test_options_reach_predict_and_work_is_counted_from_results(enter):
    entrant = enter()
    race.race([entrant], Workload("w", [[400, 600]], [1], options={"repeat": 3}, count=len))
    assert entrant.timings["w"].per_s == pytest.approx(6)
    assert entrant.results["w"] == [[400] * 3, [600] * 3]


def test_a_contestant_that_drops_inputs_is_refused(enter):
    with pytest.raises(taskzoo.ModelError, match="1 results for 2 inputs"):
        race.race([enter(lose=1)], Workload("w", [[1, 2]], [1]), keep=True)


@pytest.mark.parametrize("size", [0, 3, 8])
def test_the_search_finds_the_best_of_two_settings(size):
    def cost(setting):
        return (1 + abs(setting["size"] - size)) * (2 if setting["mode"] == "slow" else 1)

    assert best_setting({"size": range(9), "mode": ("slow", "fast")}, cost) == {"size": size, "mode": "fast"}


def test_a_slow_model_gets_fewer_inputs_not_more_time(enter):
    entrant = enter()
    sizes = [len(compare._workloads([entrant], [ms] * 1000, 20)[0].rounds[0]) for ms in (15, 150, 60_000)]
    assert sizes == [133, 13, 1]


@linux_only
def test_memory_is_the_contestants_own(enter):
    ballast = b"x" * 200_000_000
    small, large = enter().peak_memory_bytes, enter(hold=50_000_000).peak_memory_bytes
    assert small < len(ballast) / 4
    assert large - small == pytest.approx(50_000_000, rel=0.1)


@linux_only
def test_an_idle_contestant_uses_no_cpu(enter):
    process = Path("/proc", str(enter().call("spin")))
    time.sleep(0.1)
    before = (process / "stat").read_text().split()[13:15]
    time.sleep(0.2)
    assert (process / "stat").read_text().split()[13:15] == before


@linux_only
def test_no_process_outlives_an_interrupt(enter):
    with pytest.raises(KeyboardInterrupt), Process(enter().contestant) as process:
        process.call("start", {}, 0, {})
        pid = process.call("spin")
        raise KeyboardInterrupt
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_failures_name_the_contestant_and_the_cause(enter):
    entrant = enter("peer")
    with pytest.raises(taskzoo.ModelError, match="peer failed: KeyError: 'no such layer'"):
        entrant.call("fail")
    with pytest.raises(taskzoo.ModelError, match=r"(?s)peer ended with status 3.*last words"):
        entrant.call("crash")


def test_the_worker_and_the_command_import_nothing_heavy():
    worker = Path(compare.__file__).with_name("worker.py")
    subprocess.run([sys.executable, "-I", "-S", worker, "unused"], input=b"", check=True)
    code = "import sys, taskzoo.cli.bench; assert not {'numpy', 'rich', 'taskzoo.bench'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_against_the_source_with_labelled_data(bundle, embedding_checkpoint, bench, pairs_file, tmp_path):
    data, chart = pairs_file, tmp_path / "chart.PNG"
    result = bench(bundle.path, "--data", data, "--json", "--chart", chart, "--threads", 1)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    ours, stock = report["contestants"]
    assert (report["source"], stock["name"]) == ("tiny", "sentence-transformers (PyTorch)")
    assert ours["speedup"] == pytest.approx(ours["per_s"] / stock["per_s"])
    assert ours["size_bytes"] == bundle.size_bytes
    assert 0.99 < ours["agreement"][0]["value"] < 1 - 1e-7, "int8 is close to the source, and not equal"
    expected = [taskzoo.evaluate(model, data).value for model in (bundle, embedding_checkpoint)]
    assert [ours["score"]["value"], stock["score"]["value"]] == pytest.approx(expected)
    assert stock["setting"]["batch_size"] in compare.BATCH_SIZES
    assert chart.read_bytes().startswith(b"\x89PNG")

    ours["agreement"][0].update(value=0.5, passed=False)
    assert ["mean cosine", "0.5000 (beyond 0.99)", ""] in table(report)[1]


def test_without_pytorch_it_benches_alone_and_says_so(bundle, bench, monkeypatch):
    monkeypatch.setattr(compare, "find_spec", lambda name: None)
    result = bench(bundle.path)
    assert result.exit_code == 0, result.output
    assert "Benched alone. PyTorch is not installed" in result.stderr
    assert "recorded at export" in result.stdout
    assert "largest difference" in result.stdout
    assert "Speed-up" not in result.stdout
    assert "PyTorch is not installed" in bench(bundle.path, "--source", "any").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--chart", "speed.txt"], "ends in .png"),
        (["--data", "missing.csv"], "missing.csv"),
        (["--source", "./missing"], "no folder ./missing"),
        (["--source", "any", "--alone"], "Leave out"),
        (["missing"], "not a bundle"),
    ],
)
def test_mistakes_are_found_before_any_timing(bundle, bench, arguments, message):
    result = bench(bundle.path, *arguments)
    assert result.exit_code != 0
    assert message in result.stderr
    assert "Starting" not in result.stderr


def test_a_source_that_is_gone_names_the_remedy(bundle, tmp_path):
    with pytest.raises(taskzoo.ModelError, match=r"tiny, was not found.*--source"):
        compare.recorded_source(replace(bundle, path=tmp_path / "moved" / "bundle"))


def test_a_hub_source_must_be_at_the_recorded_revision(bundle, tmp_path, monkeypatch):
    source = {"name": "a/b", "model": "a/b", "revision": "old"}
    bundle = replace(bundle, manifest=replace(bundle.manifest, source=source))
    monkeypatch.setattr(compare, "find_source", lambda name: taskzoo.Source(name, tmp_path / "new", "new"))
    with pytest.raises(taskzoo.ModelError, match="revision old of a/b, which is now at new"):
        compare.recorded_source(bundle)
    (tmp_path / "old").mkdir()
    assert compare.recorded_source(bundle) == taskzoo.Source("a/b", tmp_path / "old", "old")


@pytest.mark.parametrize(
    ("figure", "peers", "wanted", "expected"),
    [
        ("bulk", ["slow", "quick"], 2, ("quick", 3, "met")),
        ("bulk", ["slow", "quick"], 4, ("quick", 3, "missed")),
        ("bulk", ["slow", "absent"], 2, ("slow", 6, "peers left out")),
        ("one", ["slow", "quick"], 2, ("slow", 1.5, "missed")),
        ("start-up", ["slow", "quick"], 10, ("slow", 12, "met")),
        ("skipped", ["slow"], 2, (None, None, "not run")),
    ],
)
def test_a_suites_target_is_judged_against_the_best_peer(monkeypatch, figure, peers, wanted, expected):
    monkeypatch.syspath_prepend(BENCHMARKS)
    frame = runpy.run_path(str(BENCHMARKS / "frame/running.py"))
    figures = [
        {"name": name, "startup_s": startup_s, "workloads": {"bulk": {"per_s": per_s}, "one": {"p50_ms": ms}}}
        for name, per_s, ms, startup_s in (("taskzoo", 600, 2, 0.5), ("slow", 100, 3, 6), ("quick", 200, 8, 9))
    ]
    workloads = [Workload("bulk", [], []), Workload("one", [], [], per_call=1)]
    verdict = frame["judge"](frame["Target"](figure, peers, wanted), figures, workloads)
    assert (verdict["best"], verdict["ratio"], verdict["result"]) == pytest.approx(expected)


def test_the_table_sets_each_cell_against_its_fastest_peer(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    markdown = runpy.run_path(str(BENCHMARKS / "table_layout.py"))["markdown"]
    cells = {
        "cli short 1": {"inputs": 1, "seconds": {"taskzoo": 0.4, "slow": 0.8, "quick": 0.3}},
        "cli short 10000": {"inputs": 600, "seconds": {"taskzoo": 2, "slow": 3}},
        "growth document": {"inputs": 600, "seconds": {"once": 0.5, "ten times": 4}},
    }
    text = markdown({"ner": cells})
    assert "| CLI | **0.75x**, 400 ms | not run | 1.50x, 600 in 2.00 s | not run |" in text
    assert "| ner | not run | 8.0x: 600 in 0.50 s, 6,000 in 4.00 s |" in text
