"""The pluggy hooks. A task plugin implements the first five, and may add the others; a watcher wraps any of them.

An implementation takes only the arguments that it wants. `task` is the task's name, for watchers.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

from taskzoo.bundle import Bundle
from taskzoo.task import EvaluateRequest, Export, ExportRequest, Pipeline, PipelineRequest, Scores, Task
from taskzoo.train_request import TrainRequest
from taskzoo.zoo import ZooModel

if TYPE_CHECKING:
    from taskzoo.testing import Kit

hookspec = pluggy.HookspecMarker("taskzoo")
hookimpl = pluggy.HookimplMarker("taskzoo")

API_VERSION = 1
"""Rises only with a change that would break plugins. A plugin states the one it was written for as `TASKZOO_API`."""

REQUIRED_HOOKS = ("task", "pipeline", "train", "evaluate", "export")
HOOKS = (*REQUIRED_HOOKS, "models", "kit", "exported")


@hookspec(firstresult=True)
def task() -> Task | None:
    """Describe the task."""


@hookspec(firstresult=True)
def pipeline(request: PipelineRequest, task: str) -> Pipeline | None:
    """Make the pipeline that turns inputs into results. It must not import torch."""


@hookspec(firstresult=True)
def train(request: TrainRequest, task: str) -> float | None:
    """Write a trained checkpoint into `request.output`, and return the mean training loss."""


@hookspec(firstresult=True)
def evaluate(request: EvaluateRequest, task: str) -> Scores | None:
    """Score anything that predicts: a checkpoint, a bundle or a candidate of the gate."""


@hookspec(firstresult=True)
def export(request: ExportRequest, task: str) -> Export | None:
    """Load a checkpoint and describe it."""


@hookspec
def models(task: str) -> Sequence[ZooModel] | None:
    """List tested models for the zoo, the task's default first. A watcher's are added after the task's own."""


@hookspec(firstresult=True)
def kit(folder: Path) -> Kit | None:
    """Write a tiny problem for the contract suite into an empty folder."""


@hookspec
def exported(bundle: Bundle, task: str) -> None:
    """Hear that a bundle has passed the gate and is in its place."""
