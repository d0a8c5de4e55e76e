"""The description of a suite. A file in suites/ defines `cases(data: Path, scale: float) -> list[Case]`."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from taskzoo.bench import race

OURS = "taskzoo"
STARTUP = "start-up"
MEMORY = "memory"
"""At the first result."""

Measures = Callable[[Sequence[Any], Sequence[Any]], Mapping[str, float]]


@dataclass(frozen=True)
class Peer:
    name: str
    script: str
    """A file in peers/, without .py."""
    environment: str | None = None
    """A file in environments/, without .txt. None is taskzoo's own environment."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Given to the script, with `model` (the checkpoint's folder), `threads` and, if it converts, `folder`."""
    settings: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Keywords of its `predict`, each with values in order. The fastest are searched for on each workload."""
    converts: bool = False
    """Whether the script has `convert(config, folder)`."""


@dataclass(frozen=True)
class Workload(race.Workload):
    quality: Measures | None = None
    """Scores the timed results: `quality(inputs, results)`."""
    agreement: Measures | None = None
    """`agreement(results, baseline)`, where `baseline` is the results of the case's first peer, if that ran."""

    @property
    def alone(self) -> bool:
        return self.per_call == 1


@dataclass(frozen=True)
class Target:
    """A bundle must be `ratio` times as good as the best of `peers`: faster, sooner or smaller."""

    figure: str
    """A workload's name (its throughput, or its median latency if it is `alone`), STARTUP or MEMORY."""
    peers: Sequence[str]
    ratio: float
    label: str = ""
    """A short name for the peers."""
    bundle: str = OURS


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    workloads: Sequence[Workload]
    peers: Sequence[Peer]
    """The first is the baseline of quality."""
    targets: Sequence[Target]
    bundles: Mapping[str, Sequence[str]] = field(default_factory=lambda: {OURS: ()})
    """taskzoo's contestants, each with its flags for `taskzoo export`."""
    bundle_script: str | None = None
    """A file in peers/, without .py, that runs taskzoo's contestants, where their quality needs more than `predict`."""
    bundle_config: Mapping[str, Any] = field(default_factory=dict)
    """Given to that script, with `bundle`, `device` and `threads`."""


def sample(items: Sequence[Any], count: int, scale: float = 1.0) -> list[Any]:
    """A seeded subset in random order, of `count * scale` items and at least two."""
    return random.Random(0).sample(list(items), min(len(items), max(2, round(count * scale))))
