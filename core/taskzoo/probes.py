"""A bundle's probes: recorded at export, and run again by `verify`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from taskzoo.agreement import ROUNDING, Measure, plain, to_rounding
from taskzoo.bundle import PROBES, TOKENIZER, Bundle, read_manifest
from taskzoo.errors import BundleError, GateError, InputError
from taskzoo.task import Pipeline
from taskzoo.text import TextEncoder
from taskzoo.untrusted import WRONG_FORM

if TYPE_CHECKING:
    from taskzoo.model import Model, ModelName

PROBE_COUNT = 12
_NOISE_FACTOR = 3
"""Another CPU rounds differently, which draws quantisation's noise anew. Two draws stay within this many of one."""
GPU_ROUNDING = 0.01
"""What a GPU's half precision may move a number, as `ROUNDING` counts it. A run on the CPU does not show this noise,
since it keeps fp16 intermediates in fp32."""


def record_probes(
    pipeline: Pipeline, samples: Sequence[Any], expected: Sequence[Any], actual: Sequence[Any], least: float = ROUNDING
) -> dict[str, Any]:
    """Samples from the shortest to the longest, given the reference's observations and the bundle's."""
    by_size = sorted(range(len(samples)), key=lambda index: len(repr(samples[index])))
    chosen = sorted({by_size[round(step * (len(by_size) - 1) / (PROBE_COUNT - 1))] for step in range(PROBE_COUNT)})
    exact, recorded = ([pipeline.condense(side[index]) for index in chosen] for side in (expected, actual))
    noise = to_rounding(exact, recorded).value
    return {
        "inputs": [plain(samples[index]) for index in chosen],
        "observations": plain(recorded),
        "tolerance": max(least, _NOISE_FACTOR * noise) if math.isfinite(noise) else least,
    }


def verify(bundle: ModelName, *, device: str | None = None, threads: int | None = None) -> list[Measure]:
    """Check a bundle's files, and compare its answers with those recorded at export; by default on its own device."""
    from taskzoo.model import find  # which admits bundles, and so needs this module

    device = device_of(bundle, device)
    found = find(bundle)
    assert isinstance(found.stored, Bundle)
    return compare(found.stored, found.open(device, threads), device)


def device_of(bundle: ModelName, asked: str | None) -> str:
    manifest = read_manifest(Path(bundle).expanduser())
    return asked or manifest.device


def admit(bundle: Bundle, model: Model, device: str) -> None:
    """Refuse a bundle that does not give its recorded answers on a GPU.

    A GPU's engine is made on the machine that runs it, so no check at export can speak for it.
    """
    if device == "cpu":
        return
    if model.max_length != bundle.manifest.max_length:
        encoder = TextEncoder((bundle.path / TOKENIZER).read_text("utf-8"), bundle.manifest.max_length)
        model = type(model)(model.plugin, model.pipeline.engine, encoder, bundle.manifest.settings)
    if failures := [str(each) for each in compare(bundle, model, device) if not each.passed]:
        raise refusal(bundle.path, failures, device)


def refusal(path: ModelName, failures: Sequence[str], device: str) -> GateError:
    graphs = "" if device == "cpu" else " To rule out CUDA graphs, set TASKZOO_CUDA_GRAPHS=0."
    return GateError(
        f"{path} does not give its recorded answers here: {'; '.join(failures)}. "
        f"Export it again on this machine, or with --precision fp32.{graphs}"
    )


def compare(bundle: Bundle, model: Model, device: str) -> list[Measure]:
    """How far a bundle's model is from the answers recorded at export."""
    measures = _compare_once(bundle, model)
    # On a GPU a shape's first run records a CUDA graph, and only later ones replay it.
    if device != "cpu" and all(each.passed for each in measures):
        return _compare_once(bundle, model)
    return measures


def _compare_once(bundle: Bundle, model: Model) -> list[Measure]:
    probes = bundle.probes()
    with _in_the_plugins_form(bundle, InputError):
        actual = [model.pipeline.condense(each) for each in model.observe(probes.inputs)]
    difference = replace(to_rounding(probes.observations, actual), limit=probes.tolerance)
    # The numbers come first: among so few probes, one near tie would fail a measure that counts answers.
    if difference.passed or bundle.manifest.precision == "fp32":
        return [difference]
    with _in_the_plugins_form(bundle, *WRONG_FORM):
        return model.pipeline.agreement(probes.observations, actual)


@contextmanager
def _in_the_plugins_form(bundle: Bundle, *faults: type[Exception]) -> Iterator[None]:
    try:
        yield
    except faults as error:
        plugin = bundle.manifest.plugin
        raise BundleError(
            f"{bundle.path / PROBES} is not in the form that its task now takes ({error}). "
            f"Install {plugin['package']} {plugin['version']}, which wrote it, or export the bundle again."
        ) from error
