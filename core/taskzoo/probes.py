"""A bundle's probes: recorded at export, and run again by `verify`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskzoo.agreement import ROUNDING, Measure, plain, to_rounding
from taskzoo.bundle import Bundle
from taskzoo.model import ModelName, load
from taskzoo.task import Pipeline

PROBE_COUNT = 12
_NOISE_FACTOR = 3
"""Another CPU rounds differently, which draws quantisation's noise anew. Two draws stay within this many of one."""


def record_probes(
    pipeline: Pipeline, samples: Sequence[Any], expected: Sequence[Any], actual: Sequence[Any]
) -> dict[str, Any]:
    """Samples from the shortest to the longest, given the reference's observations and the bundle's."""
    by_size = sorted(range(len(samples)), key=lambda index: len(repr(samples[index])))
    chosen = sorted({by_size[round(step * (len(by_size) - 1) / (PROBE_COUNT - 1))] for step in range(PROBE_COUNT)})
    exact, recorded = ([pipeline.condense(side[index]) for index in chosen] for side in (expected, actual))
    noise = to_rounding(exact, recorded).value
    return {
        "inputs": [plain(samples[index]) for index in chosen],
        "observations": plain(recorded),
        "tolerance": max(ROUNDING, _NOISE_FACTOR * noise) if math.isfinite(noise) else ROUNDING,
    }


def verify(bundle: ModelName, *, device: str = "cpu", threads: int | None = None) -> list[Measure]:
    """Check a bundle's files, and compare its answers here with those recorded at export."""
    opened = Bundle.open(Path(bundle).expanduser())
    model = load(opened, device=device, threads=threads)
    probes = opened.probes()
    actual = [model.pipeline.condense(each) for each in model.observe(probes.inputs)]
    difference = replace(to_rounding(probes.observations, actual), limit=probes.tolerance)
    # The numbers come first: among so few probes, one near tie would fail a measure that counts answers.
    if difference.passed or opened.manifest.precision == "fp32":
        return [difference]
    return model.pipeline.agreement(probes.observations, actual)
