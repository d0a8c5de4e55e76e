"""The ner task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

from taskzoo import (
    TEXT,
    EvaluateRequest,
    Export,
    ExportRequest,
    Fit,
    HeadTrainOptions,
    Pipeline,
    PipelineRequest,
    Scores,
    Source,
    Task,
    TrainRequest,
    ZooModel,
    hookimpl,
    needs_extra,
)
from taskzoo.distillation import distilling
from taskzoo_ner.data import WORDS, read_samples
from taskzoo_ner.evaluate import score
from taskzoo_ner.predict import NerPipeline
from taskzoo_ner.settings import adopt
from taskzoo_ner.wire import NerWire
from taskzoo_ner.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: Source) -> Fit:
    return Fit.MADE_FOR if source.architecture.endswith("ForTokenClassification") else Fit.NO


@hookimpl
def task() -> Task:
    return Task(
        summary="Named entities, or a tag for each word",
        recognise=_recognise,
        samples=read_samples,
        wire=NerWire,
        adopt=adopt,
        distillation=distilling("classes"),
        hub_tags=("token-classification",),
        default_base="distilbert/distilbert-base-cased",
        inputs=(TEXT, WORDS),
        train_options=HeadTrainOptions,
    )


@hookimpl
def pipeline(request: PipelineRequest) -> Pipeline:
    return NerPipeline(request)


@hookimpl
def train(request: TrainRequest) -> float:
    with needs_extra("train", "Training"):
        from taskzoo_ner.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: EvaluateRequest) -> Scores:
    return score(request)


@hookimpl
def export(request: ExportRequest) -> Export:
    with needs_extra("export", "Opening a checkpoint"):
        from taskzoo_ner.export import describe

    return describe(request)


@hookimpl
def models() -> list[ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_ner.kit import make_kit

    return make_kit(folder)
