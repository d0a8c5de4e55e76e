"""The bench workflow: bundles against their source in its stock library."""

import logging
import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from taskzoo.bench.machine import describe_machine
from taskzoo.bench.process import Contestant
from taskzoo.bench.race import Entrant, Workload, race, split
from taskzoo.bundle import Bundle
from taskzoo.cpu import thread_count
from taskzoo.data import Data
from taskzoo.errors import InputError, MissingExtraError, ModelError
from taskzoo.model import find
from taskzoo.samples import gate_texts
from taskzoo.source import Source, find_source

log = logging.getLogger("taskzoo")

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
ROUNDS = 3
_MOST_INPUTS = 2048
_MOST_ALONE = 300
_MOST_CHECKED = 400
_UNEVEN = "The bundles have different length limits, so long inputs cost them different amounts of work."


def compare(
    paths: Sequence[str],
    *,
    source: str | None = None,
    alone: bool = False,
    data: Data | None = None,
    device: str | None = None,
    threads: int | None = None,
    seconds: float = 20.0,
) -> dict[str, Any]:
    """The report that `taskzoo bench --json` prints. `seconds` is about the slowest contestant's working time."""
    threads = thread_count(threads)
    bundles = {path: Bundle.open(Path(path).expanduser()) for path in paths}
    first = bundles[paths[0]]
    if len(tasks := sorted({each.manifest.task for each in bundles.values()})) > 1:
        raise InputError(f"These bundles are for different tasks ({', '.join(tasks)}). Bench one task at a time.")
    found = find(first)
    device = found.device(device)
    samples = found.plugin.task.samples(data) if data else None
    probes = first.probes().inputs
    limits = {each.manifest.max_length for each in bundles.values()}
    notes = [_UNEVEN] if len(limits) > 1 else []
    # One short input, so that start-up is the loading and not the work.
    opening = min(probes, key=lambda item: len(repr(item)))

    with ExitStack() as stack:
        reference = None
        try:
            if not alone:
                checkpoint = _source(list(bundles.values()), source)
                stock = _reference(checkpoint, tasks[0], max(limits), device, threads)
                reference = Entrant(stack, stock, opening, {})
        except MissingExtraError as error:
            if source:
                raise
            notes.append(f"Benched alone. {error}")
        ours = [Entrant(stack, bundle_contestant(*each, device, threads), opening, {}) for each in bundles.items()]
        entrants = [*ours, reference] if reference else ours

        # The probes are a few of the task's samples. If those are the package's own text, it has the rest.
        texts = gate_texts()
        inputs = texts if all(probe in texts for probe in probes) else probes
        if reference:
            library, inputs = reference.call("describe")
            reference.contestant = replace(reference.contestant, name=f"{library} (PyTorch)")
            if device == "cuda" and not reference.call("uses_gpu", opening):
                raise ModelError(f"This task runs {library} on the CPU only. Use --device cpu, or --alone.")
        inputs = _shuffled(samples.inputs if samples else inputs)
        for entrant in ours:
            entrant.call("check", inputs)

        bulk, single = _workloads(entrants, inputs, seconds)
        race(entrants, bulk)
        race(entrants, single)
        rows = [_row(each, each is reference) for each in entrants]

        log.info("Comparing answers")
        checked = inputs[: min(_MOST_CHECKED, 2 * len(bulk.rounds[0]))]
        expected = reference.call("observe", checked) if reference else None
        for entrant, bundle, row in zip(ours, bundles.values(), rows, strict=False):
            if reference:
                measures = entrant.call("agreement", checked, expected)
            else:
                measures = entrant.call("agreement_with_probes", bundle)
            row["precision"] = bundle.manifest.precision
            row["agreement"] = [{**asdict(each), "passed": each.passed} for each in measures]
            row["speedup"] = row["per_s"] / rows[-1]["per_s"] if reference else None
        if samples and samples.labelled:
            for entrant, row in zip(entrants, rows, strict=True):
                log.info("Scoring %s on all the labelled data", row["name"])
                scores = entrant.call("evaluate", data)
                row["score"] = {"name": scores.main, "value": scores.value, "examples": scores.examples}
    return {
        "task": tasks[0],
        "source": checkpoint.name if reference else None,
        "machine": describe_machine(threads, device),
        "inputs": {
            "from": ", ".join(data.sources) if data else "the task's samples",
            "throughput": sum(map(len, bulk.rounds)),
            "latency": sum(map(len, single.rounds)),
            "agreement": len(checked if reference else probes),
        },
        "contestants": rows,
        "notes": notes,
    }


def bundle_contestant(name: str, bundle: Bundle, device: str, threads: int) -> Contestant:
    config = {"bundle": str(bundle.path), "device": device, "threads": threads}
    return Contestant(name, Path(__file__).with_name("bundle_runner.py"), config, size_bytes=bundle.size_bytes)


def recorded_source(bundle: Bundle) -> Source:
    """The checkpoint that a bundle was exported from, at the same revision."""
    recorded, remedy = bundle.manifest.source, "Name it with --source, or bench without it with --alone."
    revision = recorded["revision"]
    try:
        source = find_source(recorded["model"] if revision else (bundle.path / recorded["model"]).resolve())
    except ModelError as error:
        raise ModelError(f"The source of {bundle.path}, {recorded['name']}, was not found. {remedy}") from error
    if source.revision == revision:
        return source
    # The Hub's cache keeps a model's revisions side by side.
    if source.revision and (earlier := source.folder.parent / revision).is_dir():
        return replace(source, folder=earlier, revision=revision)
    raise ModelError(
        f"{bundle.path} was exported from revision {revision} of {recorded['name']}, which is now at "
        f"{source.revision or 'a local folder of that name'}. Download that revision. {remedy}"
    )


def _source(bundles: Sequence[Bundle], named: str | None) -> Source:
    # Before any download: a machine that only runs bundles may have no network.
    if find_spec("torch") is None:
        raise MissingExtraError("PyTorch is not installed. To compare with it, install taskzoo's 'export' extra.")
    if named:
        return find_source(named)
    sources = list(dict.fromkeys(map(recorded_source, bundles)))
    if len(sources) > 1:
        names = " and ".join(each.name for each in sources)
        raise InputError(f"These bundles come from {names}. Choose one with --source, or use --alone.")
    return sources[0]


def _reference(source: Source, task: str, max_length: int, device: str, threads: int) -> Contestant:
    weights = list(source.folder.rglob("*.safetensors")) or list(source.folder.rglob("pytorch_model*.bin"))
    return Contestant(
        source.name,
        Path(__file__).with_name("reference_runner.py"),
        {"source": source, "task": task, "max_length": max_length, "device": device, "threads": threads},
        {"batch_size": BATCH_SIZES},
        sum(path.stat().st_size for path in [*weights, *source.folder.glob("tokenizer.json")]),
    )


def _shuffled(inputs: Sequence[Any]) -> list[Any]:
    distinct = list({repr(each): each for each in inputs}.values())
    return random.Random(0).sample(distinct, min(len(distinct), ROUNDS * _MOST_INPUTS))


def _workloads(entrants: Sequence[Entrant], inputs: Sequence[Any], seconds: float) -> tuple[Workload, Workload]:
    """Sized so that a round takes the slowest contestant a tenth of `seconds`, or one input if that takes longer."""
    round_s = seconds / 10
    input_s = max(_seconds_an_input(each, inputs, round_s / 4) for each in entrants)
    size = max(1, min(len(inputs), _MOST_INPUTS, int(round_s / input_s)))
    timed = list(islice(cycle(inputs), ROUNDS * size))
    alone = timed[: max(ROUNDS, min(_MOST_ALONE, size))]
    return (
        # A whole round chooses the batch size: fewer inputs would need more padding, and favour small batches.
        Workload("throughput", split(timed, ROUNDS), inputs[-size:]),
        # Latency shifts with where the system puts the threads, so its turns are short.
        Workload("latency", split(alone, max(ROUNDS, len(alone) // 12)), inputs[-1:], per_call=1),
    )


def _seconds_an_input(entrant: Entrant, inputs: Sequence[Any], enough_s: float) -> float:
    keywords = {"batch_size": 8} if entrant.contestant.settings else {}
    done, spent = 0, 0.0
    while spent < enough_s and done < len(inputs):
        batch = inputs[done : 2 * done + 1]
        spent += entrant.seconds(batch, keywords)
        done += len(batch)
    return spent / done


def _row(entrant: Entrant, is_reference: bool) -> dict[str, Any]:
    bulk, single = entrant.timings["throughput"], entrant.timings["latency"]
    return {
        **entrant.figures(),
        "reference": is_reference,
        "precision": "fp32",
        "per_s": bulk.per_s,
        "rounds_per_s": bulk.rounds_per_s,
        "speedup": 1.0,
        "setting": bulk.setting,
        "p50_ms": single.p50_ms,
        "p99_ms": single.p99_ms,
        "agreement": [],
        "score": None,
    }
