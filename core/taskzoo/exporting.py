"""The export workflow: describe, trace, judge each candidate, publish the best."""

import json
import logging
import math
import os
import random
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from taskzoo import bundle as bundles
from taskzoo.bundle import Bundle, Manifest
from taskzoo.cpu import thread_count
from taskzoo.data import Data
from taskzoo.engine import PRECISIONS, Target, TargetRequest
from taskzoo.errors import InputError, ModelError
from taskzoo.evaluating import DataName
from taskzoo.gate import Gate
from taskzoo.host import Plugin
from taskzoo.model import ModelName, find
from taskzoo.probes import record_probes
from taskzoo.publish import publish, staging
from taskzoo.search import Search, Trial
from taskzoo.source import Source
from taskzoo.task import Export, ExportRequest

log = logging.getLogger("taskzoo")

OWN_GATE_SAMPLES = 300
OWN_CALIBRATION_SAMPLES = 64
_LIBRARIES = ("taskzoo", "torch", "transformers", "tokenizers", "onnxruntime")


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
        search = Search(found, described, thread_count(threads), scratch)
        source_model = search.model(search.engine("torch", None))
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
                described.network, described.max_length, lambda engine: search.model(engine).observe(calibration)
            )
        )
        trials, best = search.run(writer, gate, precision)
        # The plugin's own samples: a user's data stays out of the bundle.
        probes = record_probes(source_model.pipeline, described.samples, gate.expected, best.verdict.observations)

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
        (best.folder / bundles.PROBES).write_text(json.dumps(probes), "utf-8")
        (best.folder / bundles.CARD).write_text(bundles.model_card(manifest), "utf-8")
        manifest = replace(
            manifest, files={path.name: bundles.file_hash(path) for path in sorted(best.folder.iterdir())}
        )
        bundles.write_manifest(best.folder, manifest)
        publish(best.folder, destination, bundles.check_replaceable)
    return Bundle(destination, manifest)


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


def _report(described: Export, gate: Gate, trials: list[Trial], best: Trial) -> dict[str, Any]:
    def measures(trial: Trial) -> list[dict[str, Any]]:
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
