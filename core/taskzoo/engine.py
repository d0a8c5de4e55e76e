"""The contracts of engines, which run networks, and of targets, which write them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from taskzoo.rows import Axis, Floats, Rows
from taskzoo.task import Network
from taskzoo.text import TextEncoder

DEVICES = ("cpu", "cuda")
PRECISIONS = ("auto", "fp32", "fp16", "int8")


class Engine(Protocol):
    """The engine of a causal network is also a `Decoder`."""

    def run(self, rows: Rows) -> Floats:
        """The network's output for any number of rows, in their order. Safe to call from many threads."""


@dataclass(frozen=True)
class EngineRequest:
    """What an entry point of the group `taskzoo.engines` is called with."""

    network: Path | Network
    """A bundle's folder, or a checkpoint's modules."""
    axis: Axis
    max_length: int
    device: str
    threads: int
    encoder: TextEncoder | None = None
    """The model's tokenizer, for an engine that checks itself on real text."""


@dataclass(frozen=True)
class Candidate:
    """One way to write a network, for the gate to judge."""

    precision: str
    detail: str
    write: Callable[[Path], None]
    """Writes the graph and its weights into a folder."""


@dataclass(frozen=True)
class TargetRequest:
    """What an entry point of the group `taskzoo.targets` is called with."""

    network: Network
    max_length: int
    calibrate: Callable[[Engine], object]
    """Runs the pipeline over the calibration inputs on a given engine, which can so watch the activations."""


class Target(Protocol):
    engine: str
    """The name of the engine that runs what this target writes."""
    automatic: tuple[str, ...]
    """The precisions besides fp32 that `--precision auto` tries."""

    def candidates(self, precision: str) -> Iterator[Candidate]:
        """Candidates of one precision, fastest first. The gate stops at the first that passes."""
