"""The classification task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

import taskzoo
from taskzoo import Fit, hookimpl
from taskzoo_classification.data import PAIRS, read_samples
from taskzoo_classification.evaluate import score
from taskzoo_classification.predict import ClassificationOptions, ClassificationPipeline, labels, rank
from taskzoo_classification.settings import adopt
from taskzoo_classification.train_options import ClassificationTrainOptions
from taskzoo_classification.wire import ClassificationWire
from taskzoo_classification.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: taskzoo.Source) -> Fit:
    return Fit.MADE_FOR if source.architecture.endswith("ForSequenceClassification") else Fit.NO


@hookimpl
def task() -> taskzoo.Task:
    return taskzoo.Task(
        summary="Classes, or one score, for a text or a pair; reranking",
        recognise=_recognise,
        samples=read_samples,
        default_base="distilbert/distilbert-base-uncased",
        inputs=(PAIRS, taskzoo.TEXT),
        options=ClassificationOptions,
        train_options=ClassificationTrainOptions,
        methods={"labels": labels, "rank": rank},
        hub_tags=("text-classification", "text-ranking", "zero-shot-classification"),
        wire=ClassificationWire,
        adopt=adopt,
    )


@hookimpl
def pipeline(request: taskzoo.PipelineRequest) -> taskzoo.Pipeline:
    return ClassificationPipeline(request)


@hookimpl
def train(request: taskzoo.TrainRequest) -> float:
    with taskzoo.needs_extra("train", "Training"):
        from taskzoo_classification.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: taskzoo.EvaluateRequest) -> taskzoo.Scores:
    return score(request)


@hookimpl
def export(request: taskzoo.ExportRequest) -> taskzoo.Export:
    with taskzoo.needs_extra("export", "Opening a checkpoint"):
        from taskzoo_classification.export import describe

    return describe(request)


@hookimpl
def models() -> list[taskzoo.ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_classification.kit import make_kit

    return make_kit(folder)
