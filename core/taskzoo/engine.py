"""The contracts of engines, which run networks, and of targets, which write them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from taskzoo.agreement import Measure
from taskzoo.errors import ModelError
from taskzoo.rows import Axis, Floats, Rows
from taskzoo.source import Source
from taskzoo.task import Network
from taskzoo.text import TextEncoder

DEVICES = ("cpu", "cuda")
PRECISIONS = ("auto", "fp32", "fp16", "int8")


class DeviceError(ModelError):
    """A device was asked for that cannot be used, or it failed at its work."""


class Engine(Protocol):
    """The engine of a causal network is also a `Decoder`.

    An engine on the CPU may also have `run_on_one_core(rows)`, for a caller that shares the cores out itself.
    """

    def run(self, rows: Rows) -> Floats:
        """The network's output for any number of rows, in their order. Safe to call from many threads."""


@dataclass(frozen=True)
class EngineRequest:
    """What an entry point of the group `taskzoo.engines` is called with.

    The entry point may also have `check(device) -> str`, which `doctor` and `export` call. It tries the device, and
    says what works there or raises a TaskzooError with the remedy.
    """

    network: Path | Network
    """A bundle's folder, another exporter's ONNX file, or a checkpoint's modules."""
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
    measures: Sequence[Measure] = ()
    """What the target itself found of it. If one fails, it is refused without a run."""


@dataclass(frozen=True)
class TargetRequest:
    """What an entry point of the group `taskzoo.targets` is called with."""

    network: Network
    max_length: int
    calibrate: Callable[[Engine], object]
    """Runs the pipeline over the calibration inputs on a given engine, which can so watch the activations."""
    rehearse: Callable[[Engine], object] | None = None
    """The same over the gate's inputs."""
    source: Source | None = None
    precision: str = "auto"
    """What the user asked for, so that a target can refuse it before any work."""
    max_batch: int | None = None
    """For a target made for a GPU: the most rows in one run."""


class Target(Protocol):
    """A target that is made for a GPU says so on its entry point, with `device = "cuda"`. There it may also set
    `usual_length`, the most tokens that it is made for unless the user asks for more."""

    engine: str
    """The name of the engine that runs what this target writes."""
    automatic: tuple[str, ...]
    """The precisions besides fp32 that `--precision auto` tries."""

    def candidates(self, precision: str) -> Iterator[Candidate]:
        """Candidates of one precision, fastest first. The gate stops at the first that passes."""
