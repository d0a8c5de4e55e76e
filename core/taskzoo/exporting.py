"""The export workflow: describe, trace, judge each candidate, publish the best."""

import json
import logging
import math
import os
import random
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from taskzoo import bundle as bundles
from taskzoo.adopting import graph_of
from taskzoo.agreement import ROUNDING
from taskzoo.bundle import CARD, PROBES, TOKENIZER, Bundle, Manifest
from taskzoo.bundle_card import model_card
from taskzoo.cpu import thread_count
from taskzoo.data import Data
from taskzoo.diagnosis import versions
from taskzoo.engine import PRECISIONS, Target, TargetRequest
from taskzoo.errors import InputError, ModelError
from taskzoo.evaluating import DataName
from taskzoo.gate import Gate
from taskzoo.host import Plugin
from taskzoo.lineage import REPORT, whole_loss
from taskzoo.model import ModelName, check_device, find
from taskzoo.probes import GPU_ROUNDING, record_probes
from taskzoo.publish import publish, staging
from taskzoo.search import Search, Trial
from taskzoo.source import Source
from taskzoo.task import Export, ExportRequest

log = logging.getLogger("taskzoo")

MAX_BATCH = 1024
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
    max_batch: int | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Bundle:
    """Export a checkpoint or a hub id. The bundle is published only if it passes the quality gate.

    `device` is where the gate runs the candidates. By default that is the GPU if the target is made for one and its
    engine works here, and otherwise the CPU.
    """
    _check_options(precision, max_drop, max_length, max_batch)
    check_device(device or "cpu")
    destination, threads = Path(output).expanduser(), thread_count(threads)
    bundles.check_replaceable(destination)
    found = find(model, task)
    source = _exportable(model, found.stored)
    calibration, own, labelled = _own_samples(found.plugin, data)
    make_target = found.host.load("target", target)
    for_gpu = getattr(make_target, "device", "cpu") == "cuda"
    if max_batch and not for_gpu:
        raise InputError(f"The target '{target}' takes batches of any size. Leave out --max-batch.")
    with staging(destination) as scratch:
        log.info("Loading %s", source.name)
        described = _describe(found.plugin, source, max_length, getattr(make_target, "usual_length", None))
        search = Search(found, described, threads, scratch)
        source_model = search.model(search.engine("torch", None))
        samples = [*described.samples, *own]
        calibration = [each for each in (*described.calibration, *calibration) if each not in samples]
        log.info("Tracing")
        writer: Target = make_target(
            TargetRequest(
                described.network,
                described.max_length,
                calibrate=lambda engine: search.model(engine).observe(calibration),
                rehearse=lambda engine: search.model(engine).observe(samples),
                source=source,
                precision=precision,
                max_batch=max_batch,
            )
        )
        on_gpu = device == "cuda" or (for_gpu and device is None)
        checked_on = search.use_gpu(writer, required=device == "cuda") if on_gpu else None
        log.info("Running %s on %d inputs", described.reference.name, len(samples))
        expected = described.reference.observe([source_model.pipeline.check(each) for each in samples])
        gate = Gate(samples, expected, labelled, max_drop)
        trials, best = search.run(writer, gate, precision, by_speed=not for_gpu)
        least = GPU_ROUNDING if for_gpu and best.candidate.precision != "fp32" else ROUNDING
        # The plugin's own samples: a user's data stays out of the bundle.
        probes = record_probes(source_model.pipeline, described.samples, expected, best.verdict.observations, least)
        report = _report(described, gate, trials, best) | ({"engine_checked_on": checked_on} if for_gpu else {})
        if (source.folder / REPORT).is_file():
            published = search.model(search.engine(writer.engine, best.folder))
            report["original"] = whole_loss(source, published, own, described.samples, labelled, threads)

        manifest = Manifest(
            format_version=bundles.FORMAT_VERSION,
            task=found.plugin.name,
            plugin={"package": found.plugin.package, "version": found.plugin.version},
            source=_origin(source, destination),
            target=target,
            engine=writer.engine,
            precision=best.candidate.precision,
            axis=described.network.axis,
            max_length=described.max_length,
            settings=json.loads(json.dumps(described.settings)),
            libraries=versions(_LIBRARIES),
            gate=report,
            files={},
        )
        texts = {TOKENIZER: described.tokenizer_json, PROBES: json.dumps(probes), CARD: model_card(manifest)}
        manifest = _seal(best.folder, manifest, texts)
        publish(best.folder, destination, bundles.check_replaceable)
    bundle = Bundle(destination, manifest)
    found.plugin.manager.hook.exported(bundle=bundle, task=found.plugin.name)
    return bundle


def _check_options(precision: str, max_drop: float, max_length: int | None, max_batch: int | None) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"No precision '{precision}'. Use one of {', '.join(PRECISIONS)}.")
    if not 0 <= max_drop < 1:
        raise InputError(f"max_drop is a share from 0 up to 1, such as 0.01 for 1%, not {max_drop}.")
    if max_length is not None and max_length < 1:
        raise InputError(f"--max-length must be at least 1, not {max_length}.")
    if max_batch is not None and not 1 <= max_batch <= MAX_BATCH:
        raise InputError(f"--max-batch must be between 1 and {MAX_BATCH}, not {max_batch}.")


def _exportable(model: ModelName, stored: Bundle | Source) -> Source:
    if isinstance(stored, Bundle):
        raise ModelError(
            f"{os.fspath(model)} is already a bundle. Export its source, {stored.manifest.source['name']}."
        )
    if graph_of(stored):
        raise ModelError(f"{stored.name} is already exported: it has ONNX files and no weights. Export its source.")
    return stored


def _origin(source: Source, destination: Path) -> dict[str, Any]:
    """A folder is named by the way to it from the bundle, so that the two can move together."""
    model = source.name if source.revision else os.path.relpath(source.folder.resolve(), destination.resolve())
    return {"name": source.name, "revision": source.revision, "model": model}


def _seal(folder: Path, manifest: Manifest, texts: dict[str, str]) -> Manifest:
    """Add these files to a candidate's, and then the manifest that lists them all."""
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    files = {path.relative_to(folder).as_posix(): bundles.file_hash(path) for path in bundles.files_in(folder)}
    manifest = replace(manifest, files=files)
    bundles.write_manifest(folder, manifest)
    return manifest


def _describe(plugin: Plugin, source: Source, max_length: int | None, usual_length: int | None) -> Export:
    described: Export = plugin.call("export", ExportRequest(source, max_length))
    if max_length or not usual_length or described.max_length <= usual_length:
        return described
    log.warning("Exporting for %d tokens. --max-length goes up to %d.", usual_length, described.max_length)
    del described  # so that the weights are not in memory twice
    return _describe(plugin, source, usual_length, None)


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
