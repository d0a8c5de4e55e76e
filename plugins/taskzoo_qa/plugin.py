"""The qa task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

import taskzoo
from taskzoo import Fit, hookimpl
from taskzoo_qa.data import QUESTIONS, read_samples
from taskzoo_qa.evaluate import score
from taskzoo_qa.predict import QaOptions, QaPipeline
from taskzoo_qa.settings import adopt
from taskzoo_qa.wire import QaWire
from taskzoo_qa.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: taskzoo.Source) -> Fit:
    return Fit.MADE_FOR if source.architecture.endswith("ForQuestionAnswering") else Fit.NO


@hookimpl
def task() -> taskzoo.Task:
    return taskzoo.Task(
        summary="The span of a context that answers a question",
        recognise=_recognise,
        samples=read_samples,
        default_base="distilbert/distilbert-base-uncased",
        inputs=(QUESTIONS,),
        options=QaOptions,
        train_options=taskzoo.HeadTrainOptions,
        hub_tags=("question-answering",),
        wire=QaWire,
        adopt=adopt,
        distillation=taskzoo.distilling("places"),
    )


@hookimpl
def pipeline(request: taskzoo.PipelineRequest) -> taskzoo.Pipeline:
    return QaPipeline(request)


@hookimpl
def train(request: taskzoo.TrainRequest) -> float:
    with taskzoo.needs_extra("train", "Training"):
        from taskzoo_qa.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: taskzoo.EvaluateRequest) -> taskzoo.Scores:
    return score(request)


@hookimpl
def export(request: taskzoo.ExportRequest) -> taskzoo.Export:
    with taskzoo.needs_extra("export", "Opening a checkpoint"):
        from taskzoo_qa.export import describe

    return describe(request)


@hookimpl
def models() -> list[taskzoo.ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_qa.kit import make_kit

    return make_kit(folder)
