"""The train workflow."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taskzoo import options as task_options
from taskzoo.cpu import thread_count
from taskzoo.data import Data
from taskzoo.errors import ModelError, needs_extra
from taskzoo.evaluating import DataName, evaluate
from taskzoo.host import Host
from taskzoo.model import ModelName, check_device
from taskzoo.publish import check_vacant, publish, staging
from taskzoo.source import find_source
from taskzoo.task import Fit, Scores, TrainRequest

log = logging.getLogger("taskzoo")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    loss: float
    """The mean training loss."""
    before: Scores | None
    """The base model on the evaluation data, if there is any and the base can do the task."""
    after: Scores | None

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    task: str,
    data: DataName,
    output: str | os.PathLike[str],
    *,
    base: ModelName | None = None,
    eval_data: DataName | None = None,
    device: str = "cpu",
    threads: int | None = None,
    max_length: int | None = None,
    **options: Any,
) -> Checkpoint:
    """Train a checkpoint. `output` must not exist, or be empty."""
    plugin = Host().plugin(task)
    parsed = task_options.parse(plugin.task.train_options, options)
    check_device(device)
    destination = Path(output).expanduser()
    check_vacant(destination)
    data = Data.of(data)
    for each in (data, *([] if eval_data is None else [Data.of(eval_data)])):
        plugin.task.samples(each)  # bad data is refused before any work is spent
    base = base or plugin.task.default_base
    source = find_source(base)
    with needs_extra("train", "Training"):
        import accelerate  # noqa: F401
    from taskzoo.pretrained import set_up_torch

    set_up_torch(device, thread_count(threads))

    def score(model: ModelName) -> Scores | None:
        if eval_data is None:
            return None
        log.info("Scoring %s", os.fspath(model))
        return evaluate(model, eval_data, task=task, device=device, threads=threads, max_length=max_length)

    try:
        before = score(base) if plugin.task.recognise(source) > Fit.NO else None
    except ModelError as error:  # it lacks the data's labels, say; one that cannot load fails again in the hook
        log.info("The base cannot be scored on this data: %s", error)
        before = None
    with staging(destination) as scratch:
        folder = scratch / "checkpoint"
        folder.mkdir()
        loss = plugin.call("train", TrainRequest(source, data, folder, parsed, device, max_length))
        publish(folder, destination, check_vacant)
    return Checkpoint(destination, float(loss), before, score(destination))
