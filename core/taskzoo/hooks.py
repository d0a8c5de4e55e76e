"""The pluggy hooks. A task plugin implements all five; a watcher wraps any of them."""

import pluggy

from taskzoo.task import EvaluateRequest, Export, ExportRequest, Pipeline, PipelineRequest, Scores, Task, TrainRequest

hookspec = pluggy.HookspecMarker("taskzoo")
hookimpl = pluggy.HookimplMarker("taskzoo")

HOOKS = ("task", "pipeline", "train", "evaluate", "export")


@hookspec(firstresult=True)
def task() -> Task | None:
    """Describe the task."""


@hookspec(firstresult=True)
def pipeline(request: PipelineRequest) -> Pipeline | None:
    """Make the pipeline that turns inputs into results. It must not import torch."""


@hookspec(firstresult=True)
def train(request: TrainRequest) -> float | None:
    """Write a trained checkpoint into `request.output`, and return the mean training loss."""


@hookspec(firstresult=True)
def evaluate(request: EvaluateRequest) -> Scores | None:
    """Score anything that predicts: a checkpoint, a bundle or a candidate of the gate."""


@hookspec(firstresult=True)
def export(request: ExportRequest) -> Export | None:
    """Load a checkpoint and describe it."""
