"""Every task through Python, the command line and HTTP, beside its best peer: `python benchmarks/table.py --data DIR`.

DIR holds mnli/*.tsv, squad/train-head.json and wnut17/dev.conll. Each cell is one side-by-side run. Its figures are
kept in .work/results/table/, and a later run times only the cells that are missing, unless it is given --again.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache as remembered
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from frame import Workload, cache, sample, split
from frame.running import prepare_peer, reporting
from frame.suite import OURS
from table_cases import Case, cases
from table_layout import CELLS, MANY, WAYS, markdown
from table_runner import write_lines
from taskzoo import Bundle, TaskzooError
from taskzoo.bench.compare import bundle_contestant
from taskzoo.bench.machine import describe_machine, machine_line
from taskzoo.bench.process import ENVIRONMENT, Contestant, Process
from taskzoo.bench.race import Entrant, race
from taskzoo.cli import common
from taskzoo.cpu import thread_count
from taskzoo.source import find_source

TRAINING = {"batch_size": 16, "max_length": 128, "learning_rate": 5e-5, "seed": 0}

Figures = dict[str, Any]
"""`inputs` in a call, and each contestant's `seconds` for one."""


class Timer:
    """Times the cells of one task. A contestant is started when the first cell needs it."""

    def __init__(self, stack: ExitStack, case: Case, cells: dict[str, Figures], seconds: float, threads: int) -> None:
        self.stack, self.case, self.cells, self.seconds, self.threads = stack, case, cells, seconds, threads
        self.folder = Path(stack.enter_context(TemporaryDirectory()))
        self.bundle = cache.bundle(case.model, "zoo", (), False)[0]
        self.peers = {peer.name: prepare_peer(case, peer, threads) for peer in case.peers}
        self.entrant = remembered(self._entrant)

    def time(self, cell: str) -> Figures:
        name, *rest = cell.split()
        self.chance = random.Random(cell)
        return self.predict(name, rest[0], int(rest[1])) if name in WAYS else getattr(self, name)(*rest)

    def predict(self, way: str, length: str, count: int) -> Figures:
        """The peers' settings are searched for in Python, and kept for the other ways."""
        tuned = None if way == "python" else self._cell(f"python {length} {count}")
        names = list(tuned["seconds"]) if tuned else [OURS, *self.peers]
        if count == MANY and not tuned:  # only the peer that is fastest at ten
            names[1:] = [min(self.peers, key=self._cell(f"python {length} 10")["seconds"].get)]
        entrants = [self.entrant(way, name) for name in names]
        for entrant, name in zip(entrants[1:], names[1:], strict=True):
            settings = {key: (x,) for key, x in tuned["settings"][name].items()} if tuned else self.peers[name].settings
            if length == "long" and "batch_size" in settings and not tuned:
                settings = {**settings, "batch_size": (1, 4)}
            entrant.contestant = replace(entrant.contestant, settings=settings)

        if count == MANY:
            size, calls = self._fitting(length), 2
            warm_up = min(size, max(8, round(0.3 / self._pace(length))))
        else:
            call_s = tuned["seconds"][OURS] if tuned else self._ours(self._inputs(length, count))
            size, calls = count, min(200, max(2, round(self.seconds / 3 / (call_s + 0.3 * (way == "cli")))))
            warm_up = count * max(1, calls // 6)
        if tuned:  # each command starts cold, and a server needs only to load
            warm_up = 2 * (way == "http")
        rounds = [[x for _ in part for x in self._inputs(length, size)] for part in split(range(calls), 4)]
        workload = Workload(
            f"{self.case.task} {way} {length} {count}", rounds, self._inputs(length, warm_up), size, self.case.options
        )
        race(entrants, workload, keep=True)
        timings = {each.contestant.name: each.timings[workload.name] for each in entrants}
        figures = {"inputs": size, "calls": calls, "seconds": {name: x.p50_ms / 1000 for name, x in timings.items()}}
        if not tuned:
            figures["settings"] = {name: x.setting for name, x in timings.items()}
            if count == MANY:
                figures["agreement"] = self.case.agreement(*(each.results[workload.name] for each in entrants))
        return figures

    def growth(self, kind: str) -> Figures:
        """Ten times the input, in Python: short inputs in a call, or the words of one document."""
        size = self._fitting("short") // 10 if kind == "inputs" else self.case.document_words
        calls = (self._inputs("short", x) if kind == "inputs" else self._inputs(x, 1) for x in (size, 10 * size, size))
        before, large, after = map(self._ours, calls)
        return {"inputs": size, "seconds": {"once": (before + after) / 2, "ten times": large}}

    def evaluate(self) -> Figures:
        """The peer only predicts: its scoring is taken as free."""
        name, length = next(iter(self.peers)), "long" if self.case.task == "qa" else "short"
        records = sample(self.case.labelled(), self._fitting(length))
        data = write_lines(self.folder / "labelled.jsonl", records)
        inputs = write_lines(self.folder / "inputs.jsonl", [x for each in records for x in self.case.unlabelled(each)])
        keywords = json.dumps(self._cell(f"python {length} 10")["settings"][name])
        commands = {
            OURS: self._taskzoo("evaluate", self.bundle, "--data", data, "--json"),
            name: [*self._standalone(name), keywords, inputs, self.folder / "results.jsonl"],
        }
        seconds = dict.fromkeys(commands, 0.0)
        for each in (*commands, *reversed(commands)):
            seconds[each] += self._seconds(commands[each]) / 2
        return {"inputs": len(records), "seconds": seconds}

    def export(self) -> Figures:
        """The peer only converts, and checks nothing."""
        name, peer = next(iter(self.peers.items()))
        ours = self._seconds(self._taskzoo("export", self.case.model, "-o", self.folder / "bundle"))
        start = time.perf_counter()
        with Process(peer) as process:
            process.call("convert", dict(peer.config), self.folder / "converted")
        return {"inputs": 1, "seconds": {OURS: ours, name: time.perf_counter() - start}}

    def train(self) -> Figures:
        """One epoch, from the start of Python to the saved checkpoint."""
        task, base = self.case.task, find_source(self.case.base).folder
        count = max(1, round(self.seconds / 2 / (4 if task == "qa" else 1))) * TRAINING["batch_size"]
        records = sample((self.case.training or self.case.labelled)(), count)
        data = write_lines(self.folder / "train.jsonl", records)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in TRAINING.items()]
        flags += ["--base", base, "--data", data, "--epochs=1", "--holdout=0", "-o", self.folder / "checkpoint"]
        stock = [cache.ROOT / "peers/transformers_training.py", task, base, data, self.folder / "stock"]
        commands = {
            OURS: self._taskzoo("train", task, *flags),
            "Trainer": [sys.executable, *stock, json.dumps(TRAINING)],
        }
        return {"inputs": len(records), "seconds": {name: self._seconds(each) for name, each in commands.items()}}

    def _entrant(self, way: str, name: str) -> Entrant:
        if name == OURS:
            contestant = bundle_contestant(name, Bundle.open(self.bundle), "cpu", self.threads)
            server = self._taskzoo("serve", f"m={self.bundle}", "--port", "PORT")
            command = self._taskzoo("run", self.bundle, "--input", "INPUT", "-o", "OUTPUT")
        else:
            contestant, program = self.peers[name], self._standalone(name)
            server, command = [*program, "PORT"], [*program, "KEYWORDS", "INPUT", "OUTPUT"]
        if way != "python":
            config = {"server": server} if way == "http" else {"command": command, "folder": self.folder}
            contestant = Contestant(name, cache.ROOT / "table_runner.py", config, contestant.settings)
        entrant = Entrant(self.stack, contestant, self._inputs("short", 1)[0], self.case.options, once=True)
        if (way, name) == ("python", OURS):
            entrant.call("warm_up")  # as its server does
        return entrant

    def _standalone(self, name: str) -> list[object]:
        peer = self.peers[name]
        return [peer.python, cache.ROOT / "peers/standalone.py", peer.script.stem, json.dumps(peer.config)]

    def _inputs(self, length: str | int, count: int) -> list[Any]:
        return self.case.inputs(length, self.chance, count)

    def _cell(self, cell: str) -> Figures:
        if cell not in self.cells:
            raise TaskzooError(f"This cell of {self.case.task} builds on '{cell}'. Time that first.")
        return self.cells[cell]

    def _pace(self, length: str) -> float:
        """About the seconds that taskzoo takes for an input among many."""
        known = self.cells.get(f"python {length} {MANY}") or self._cell(f"python {length} 10")
        return known["seconds"][OURS] / known["inputs"]

    def _ours(self, inputs: Sequence[Any]) -> float:
        return self.entrant("python", OURS).seconds(inputs, self.case.options)

    def _fitting(self, length: str) -> int:
        """The inputs of a call of many: two such calls fill the time."""
        fit = self.seconds / 2 / self._pace(length)
        return MANY if fit >= MANY else max(20, int(float(f"{fit:.1g}")))

    def _taskzoo(self, *arguments: object) -> list[object]:
        return [sys.executable, "-m", "taskzoo", *arguments, "--threads", self.threads]

    def _seconds(self, command: Sequence[object]) -> float:
        environment, start = {**os.environ, **ENVIRONMENT, "OMP_NUM_THREADS": str(self.threads)}, time.perf_counter()
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
        if done.returncode:
            raise TaskzooError(f"{' '.join(done.args)} failed:\n{done.stderr[-2000:]}")
        return time.perf_counter() - start


@click.command(help=__doc__)
@click.option("--data", required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--task", "tasks", multiple=True, help="Only this task. May repeat.")
@click.option("--cell", "patterns", multiple=True, default=["*"], help="Only these, as in 'cli * 10'. May repeat.")
@click.option("--again", is_flag=True, help="Time cells that have figures too.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=4.0,
    show_default=True,
    help=f"About how long taskzoo works in a cell. Where {MANY:,} inputs would take longer, it gets fewer.",
)
@click.option("--show", is_flag=True, help="Only print the table.")
@common.threads_flag
def main(data: Path, tasks: Sequence[str], patterns: Sequence[str], again: bool, show: bool, **flags: Any) -> None:
    seconds, threads = flags["seconds"], thread_count(flags["threads"])
    machine, known = machine_line(describe_machine(threads)), cases(data)
    if unknown := set(tasks) - {case.task for case in known}:
        raise click.BadParameter(f"no task '{min(unknown)}'.", param_hint="--task")
    if not (chosen := [cell for cell in CELLS if any(fnmatch(cell, each) for each in patterns)]):
        raise click.BadParameter(f"none matches. The cells are: {', '.join(CELLS)}.", param_hint="--cell")
    table = {}
    for case in known:
        path = cache.WORK / "results" / "table" / f"{case.task}.json"
        by_machine = json.loads(path.read_bytes()) if path.exists() else {}
        cells = table[case.task] = by_machine.setdefault(machine, {})
        wanted = [cell for cell in chosen if again or cell not in cells]
        if wanted and not show and case.task in (tasks or [case.task]):
            path.parent.mkdir(parents=True, exist_ok=True)
            with reporting(), ExitStack() as stack:
                timer = Timer(stack, case, cells, seconds, threads)
                for cell in wanted:
                    cells[cell] = timer.time(cell)
                    path.write_text(json.dumps(by_machine, indent=1))
    click.echo(f"{machine}\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
