"""The ner task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

import taskzoo
from taskzoo import Fit, hookimpl
from taskzoo_ner.data import WORDS, read_samples
from taskzoo_ner.evaluate import score
from taskzoo_ner.predict import NerPipeline
from taskzoo_ner.settings import adopt
from taskzoo_ner.wire import NerWire
from taskzoo_ner.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: taskzoo.Source) -> Fit:
    return Fit.MADE_FOR if source.architecture.endswith("ForTokenClassification") else Fit.NO


@hookimpl
def task() -> taskzoo.Task:
    return taskzoo.Task(
        summary="Named entities, or a tag for each word",
        recognise=_recognise,
        samples=read_samples,
        default_base="distilbert/distilbert-base-cased",
        inputs=(taskzoo.TEXT, WORDS),
        train_options=taskzoo.HeadTrainOptions,
        hub_tags=("token-classification",),
        wire=NerWire,
        adopt=adopt,
        distillation=taskzoo.distilling("classes"),
    )


@hookimpl
def pipeline(request: taskzoo.PipelineRequest) -> taskzoo.Pipeline:
    return NerPipeline(request)


@hookimpl
def train(request: taskzoo.TrainRequest) -> float:
    with taskzoo.needs_extra("train", "Training"):
        from taskzoo_ner.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: taskzoo.EvaluateRequest) -> taskzoo.Scores:
    return score(request)


@hookimpl
def export(request: taskzoo.ExportRequest) -> taskzoo.Export:
    with taskzoo.needs_extra("export", "Opening a checkpoint"):
        from taskzoo_ner.export import describe

    return describe(request)


@hookimpl
def models() -> list[taskzoo.ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_ner.kit import make_kit

    return make_kit(folder)
