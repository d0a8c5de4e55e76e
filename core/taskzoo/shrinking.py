"""The way into the shrink workflow. It needs PyTorch, so it lies in the export layer, behind an entry point."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taskzoo.cpu import thread_count
from taskzoo.data import Data
from taskzoo.errors import GateError, InputError, ModelError
from taskzoo.evaluating import DataName
from taskzoo.model import Found, ModelName, check_device, find
from taskzoo.source import Source

USUAL_SPEEDUP = 2.0


@dataclass(frozen=True)
class Shrunk:
    path: Path
    """The checkpoint."""
    report: Mapping[str, Any]
    """As in its shrink.json."""

    def __fspath__(self) -> str:
        return str(self.path)


class ShrinkError(GateError):
    """The smaller model lost too much. `result` is the unpublished checkpoint, with its report."""

    def __init__(self, message: str, result: Shrunk) -> None:
        super().__init__(message)
        self.result = result


@dataclass(frozen=True)
class ShrinkRequest:
    found: Found
    source: Source
    output: Path
    data: Data
    eval_data: Data | None
    other_data: Data | None
    speedup: float | None
    """None if `layers` or `width` gives the shape."""
    layers: int | None
    width: int | None
    minutes: float
    max_drop: float
    floor: float | None
    seed: int
    resume: bool
    overwrite: bool
    device: str
    threads: int
    max_length: int | None


def shrink(
    model: ModelName,
    output: str | os.PathLike[str],
    *,
    data: DataName,
    eval_data: DataName | None = None,
    other_data: DataName | None = None,
    speedup: float | None = None,
    layers: int | None = None,
    width: int | None = None,
    minutes: float = 30,
    max_drop: float = 0.01,
    floor: float | None = None,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    task: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    max_length: int | None = None,
) -> Shrunk:
    """Make an encoder `speedup` times as fast (2 by default), or give it so many `layers` of a feed-forward `width`.

    The checkpoint is published only if its main metric on labelled `eval_data` falls by at most `max_drop`, or,
    without labels, if its agreement with the original keeps to the task's `floor`. Otherwise this raises ShrinkError.
    By default it runs on a GPU if there is one.
    """
    if layers is None and width is None:
        speedup = USUAL_SPEEDUP if speedup is None else speedup
        _check(1 < speedup < math.inf, f"--speedup must be above 1, such as 2 for twice as fast, not {speedup}.")
    else:
        _check(speedup is None, "--layers and --width give the shape that --speedup would choose. Give one kind.")
    for name, count in (("layers", layers), ("width", width)):
        _check(count is None or (isinstance(count, int) and count > 0), f"--{name} must be 1 or more, not {count}.")
    _check(0 < minutes < math.inf, f"--minutes must be above 0, not {minutes}.")
    _check(0 <= max_drop < 1, f"max_drop is a share from 0 up to 1, such as 0.01 for 1%, not {max_drop}.")
    _check(floor is None or math.isfinite(floor), f"--floor must be a number such as 0.95, not {floor}.")
    _check(0 <= seed < 2**32, f"--seed must be between 0 and {2**32 - 1}, not {seed}.")
    check_device(device or "cpu")
    found = find(model, task)
    if not isinstance(found.stored, Source):
        name = found.stored.manifest.source["name"]
        raise ModelError(f"{os.fspath(model)} is a bundle. Shrink its source, {name}, and export the result.")
    work = found.host.load("workflow", "shrink")
    import torch

    request = ShrinkRequest(
        found=found,
        source=found.stored,
        output=Path(output).expanduser(),
        data=Data.of(data),
        eval_data=None if eval_data is None else Data.of(eval_data),
        other_data=None if other_data is None else Data.of(other_data),
        speedup=speedup,
        layers=layers,
        width=width,
        minutes=minutes,
        max_drop=max_drop,
        floor=floor,
        seed=seed,
        resume=resume,
        overwrite=overwrite,
        device=device or ("cuda" if torch.cuda.is_available() else "cpu"),
        threads=thread_count(threads),
        max_length=max_length,
    )
    result: Shrunk = work(request)
    return result


def _check(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)
