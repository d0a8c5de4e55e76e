"""The mlm task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

from taskzoo import (
    EvaluateRequest,
    Export,
    ExportRequest,
    Fit,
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
from taskzoo_mlm.data import read_samples
from taskzoo_mlm.evaluate import score
from taskzoo_mlm.predict import MlmOptions, MlmPipeline, recover
from taskzoo_mlm.settings import adopt
from taskzoo_mlm.train_options import MlmTrainOptions
from taskzoo_mlm.wire import MlmWire
from taskzoo_mlm.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: Source) -> Fit:
    return Fit.MADE_FOR if source.architecture.endswith(("ForMaskedLM", "BertForPreTraining")) else Fit.NO


@hookimpl
def task() -> Task:
    return Task(
        summary="Likely tokens for each mask",
        recognise=_recognise,
        samples=read_samples,
        wire=MlmWire,
        adopt=adopt,
        distillation=distilling("classes"),
        hub_tags=("fill-mask",),
        default_base="distilbert/distilbert-base-uncased",
        options=MlmOptions,
        train_options=MlmTrainOptions,
        methods={"recover": recover},
    )


@hookimpl
def pipeline(request: PipelineRequest) -> Pipeline:
    return MlmPipeline(request)


@hookimpl
def train(request: TrainRequest) -> float:
    with needs_extra("train", "Training"):
        from taskzoo_mlm.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: EvaluateRequest) -> Scores:
    return score(request)


@hookimpl
def export(request: ExportRequest) -> Export:
    with needs_extra("export", "Opening a checkpoint"):
        from taskzoo_mlm.export import describe

    return describe(request)


@hookimpl
def models() -> list[ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_mlm.kit import make_kit

    return make_kit(folder)
