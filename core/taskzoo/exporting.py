"""The export workflow: describe, trace, judge each candidate, publish the best."""

import json
import logging
import math
import os
import random
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from taskzoo import bundle as bundles
from taskzoo.agreement import plain
from taskzoo.bundle import Bundle, Manifest
from taskzoo.cpu import thread_count
from taskzoo.data import Data
from taskzoo.engine import PRECISIONS, Candidate, Engine, EngineRequest, Target, TargetRequest
from taskzoo.errors import GateError, InputError, ModelError
from taskzoo.evaluating import DataName
from taskzoo.gate import Gate, Verdict
from taskzoo.host import Plugin
from taskzoo.model import Found, Model, ModelName, find
from taskzoo.publish import publish, staging
from taskzoo.source import Source
from taskzoo.task import Export, ExportRequest, Pipeline
from taskzoo.text import TextEncoder

log = logging.getLogger("taskzoo")

OWN_GATE_SAMPLES = 300
OWN_CALIBRATION_SAMPLES = 64
PROBE_COUNT = 12
_LIBRARIES = ("taskzoo", "torch", "transformers", "tokenizers", "onnxruntime")


@dataclass(frozen=True)
class _Trial:
    candidate: Candidate
    verdict: Verdict
    folder: Path
    size_bytes: int


def export(
    model: ModelName,
    output: str | os.PathLike[str],
    *,
    task: str | None = None,
    target: str = "onnx",
    precision: str = "auto",
    data: DataName | None = None,
    max_drop: float = 0.01,
    max_length: int | None = None,
    threads: int | None = None,
) -> Bundle:
    """Export a checkpoint or a hub id. The bundle is published only if it passes the quality gate."""
    if precision not in PRECISIONS:
        raise InputError(f"No precision '{precision}'. Use one of {', '.join(PRECISIONS)}.")
    if not 0 <= max_drop < 1:
        raise InputError(f"max_drop is a share from 0 up to 1, such as 0.01 for 1%, not {max_drop}.")
    destination = Path(output).expanduser()
    bundles.check_replaceable(destination)
    found = find(model, task)
    source = found.stored
    if not isinstance(source, Source):
        raise ModelError(
            f"{os.fspath(model)} is already a bundle. Export its source, {source.manifest.source['name']}."
        )
    with staging(destination) as scratch:
        calibration, samples, labelled = _own_samples(found.plugin, data)
        make_target = found.host.load("target", target)
        log.info("Loading %s", source.name)
        described: Export = found.plugin.call("export", ExportRequest(source, max_length))
        job = _Job(found, described, thread_count(threads), scratch)
        source_model = job.model(job.engine("torch", None))
        samples = [*described.samples, *samples]
        calibration = [each for each in (*described.calibration, *calibration) if each not in samples]
        log.info("Running %s on %d inputs", described.reference.name, len(samples))
        gate = Gate(
            samples,
            described.reference.observe([source_model.pipeline.check(each) for each in samples]),
            labelled,
            max_drop,
        )
        log.info("Tracing")
        writer: Target = make_target(
            TargetRequest(
                described.network, described.max_length, lambda engine: job.model(engine).observe(calibration)
            )
        )
        trials, best = job.search(writer, gate, precision)

        manifest = Manifest(
            format_version=bundles.FORMAT_VERSION,
            task=found.plugin.name,
            plugin={"package": found.plugin.package, "version": found.plugin.version},
            source={
                "name": source.name,
                "revision": source.revision,
                "model": source.name if source.revision else os.path.relpath(source.folder, destination),
            },
            target=target,
            engine=writer.engine,
            precision=best.candidate.precision,
            axis=described.network.axis,
            max_length=described.max_length,
            settings=json.loads(json.dumps(described.settings)),
            libraries=_library_versions(),
            gate=_report(described, gate, trials, best),
            files={},
        )
        (best.folder / bundles.TOKENIZER).write_text(described.tokenizer_json, "utf-8")
        (best.folder / bundles.PROBES).write_text(
            json.dumps(_probes(described.samples, best.verdict, source_model.pipeline)), "utf-8"
        )
        (best.folder / bundles.CARD).write_text(bundles.model_card(manifest), "utf-8")
        manifest = replace(
            manifest, files={path.name: bundles.file_hash(path) for path in sorted(best.folder.iterdir())}
        )
        bundles.write_manifest(best.folder, manifest)
        publish(best.folder, destination, bundles.check_replaceable)
    return Bundle(destination, manifest)


class _Job:
    """Runs one described checkpoint's pipeline on the engines that the export needs."""

    def __init__(self, found: Found, described: Export, threads: int, scratch: Path) -> None:
        self._found, self._described, self._threads, self._scratch = found, described, threads, scratch
        self._encoder = TextEncoder(described.tokenizer_json, described.max_length)

    def search(self, target: Target, gate: Gate, precision: str) -> tuple[list[_Trial], _Trial]:
        """Every candidate tried, and the one to publish."""
        exact = self._try(target, next(target.candidates("fp32")), gate, 0)
        if not exact.verdict.passed:
            raise GateError(
                f"The fp32 export does not match {self._described.reference.name}: {exact.verdict.failures}. "
                "Nothing was published. The model does something that its trace or its task's pipeline does not."
            )
        trials = [exact]
        for lower in target.automatic if precision == "auto" else {precision} - {"fp32"}:
            for candidate in target.candidates(lower):
                trials.append(self._try(target, candidate, gate, len(trials)))
                if trials[-1].verdict.passed:
                    break
        eligible = [each for each in trials if each.verdict.passed and precision in ("auto", each.candidate.precision)]
        if not eligible:
            raise GateError(
                f"No {precision} export passed the gate; the last had {trials[-1].verdict.failures}. "
                "Nothing was published. Use --precision auto."
            )
        return trials, max(eligible, key=lambda trial: trial.verdict.items_per_s)

    def _try(self, target: Target, candidate: Candidate, gate: Gate, number: int) -> _Trial:
        log.info("Checking %s", f"{candidate.precision} {candidate.detail}".strip())
        folder = self._scratch / str(number)
        folder.mkdir()
        candidate.write(folder)
        size_bytes = sum(path.stat().st_size for path in folder.iterdir())
        verdict = gate.judge(self.model(self.engine(target.engine, folder)), exact=candidate.precision == "fp32")
        if not verdict.passed:
            log.info("  refused: %s", verdict.failures)
            shutil.rmtree(folder, ignore_errors=True)
        return _Trial(candidate, verdict, folder, size_bytes)

    def engine(self, name: str, folder: Path | None) -> Engine:
        network = self._described.network
        request = EngineRequest(folder or network, network.axis, self._described.max_length, "cpu", self._threads)
        engine: Engine = self._found.host.load("engine", name)(request)
        return engine

    def model(self, engine: Engine) -> Model:
        return Model(self._found.plugin, engine, self._encoder, self._described.settings)


def _own_samples(plugin: Plugin, data: DataName | None) -> tuple[list[Any], list[Any], Data | None]:
    """From the user's data: calibration inputs, gate inputs, and the data again if it has labels."""
    if data is None:
        return [], [], None
    found = plugin.task.samples(Data.of(data))
    inputs = list({repr(each): each for each in found.inputs}.values())
    random.Random(0).shuffle(inputs)
    # Labelled data is scored whole, so none of it may calibrate.
    held = 0 if found.labelled else min(OWN_CALIBRATION_SAMPLES, len(inputs) // 4)
    return inputs[:held], inputs[held : held + OWN_GATE_SAMPLES], Data.of(data) if found.labelled else None


def _probes(samples: Sequence[Any], verdict: Verdict, pipeline: Pipeline) -> dict[str, Any]:
    """Samples from the shortest to the longest. They are the plugin's own: a user's data stays out of the bundle."""
    by_size = sorted(range(len(samples)), key=lambda index: len(repr(samples[index])))
    chosen = sorted({by_size[round(step * (len(by_size) - 1) / (PROBE_COUNT - 1))] for step in range(PROBE_COUNT)})
    return {
        "inputs": [plain(samples[index]) for index in chosen],
        "observations": [plain(pipeline.condense(verdict.observations[index])) for index in chosen],
    }


def _report(described: Export, gate: Gate, trials: list[_Trial], best: _Trial) -> dict[str, Any]:
    def measures(trial: _Trial) -> list[dict[str, Any]]:
        return [
            {**asdict(each), "value": each.value if math.isfinite(each.value) else None, "passed": each.passed}
            for each in trial.verdict.measures
        ]

    return {
        "reference": described.reference.name,
        "samples": len(gate.samples),
        "measures": measures(best),
        "candidates": [
            {
                "precision": trial.candidate.precision,
                "detail": trial.candidate.detail,
                "items_per_s": trial.verdict.items_per_s,
                "size_bytes": trial.size_bytes,
                "measures": measures(trial),
                "passed": trial.verdict.passed,
                "published": trial is best,
            }
            for trial in trials
        ],
    }


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions
