"""The mlm task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

import taskzoo
from taskzoo import Fit, hookimpl
from taskzoo_mlm.data import read_samples
from taskzoo_mlm.evaluate import score
from taskzoo_mlm.predict import MlmOptions, MlmPipeline, recover
from taskzoo_mlm.settings import adopt
from taskzoo_mlm.train_options import MlmTrainOptions
from taskzoo_mlm.wire import MlmWire
from taskzoo_mlm.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: taskzoo.Source) -> Fit:
    return Fit.MADE_FOR if source.architecture.endswith(("ForMaskedLM", "BertForPreTraining")) else Fit.NO


@hookimpl
def task() -> taskzoo.Task:
    return taskzoo.Task(
        summary="Likely tokens for each mask",
        recognise=_recognise,
        samples=read_samples,
        default_base="distilbert/distilbert-base-uncased",
        options=MlmOptions,
        train_options=MlmTrainOptions,
        methods={"recover": recover},
        hub_tags=("fill-mask",),
        wire=MlmWire,
        adopt=adopt,
        distillation=taskzoo.distilling("classes"),
    )


@hookimpl
def pipeline(request: taskzoo.PipelineRequest) -> taskzoo.Pipeline:
    return MlmPipeline(request)


@hookimpl
def train(request: taskzoo.TrainRequest) -> float:
    with taskzoo.needs_extra("train", "Training"):
        from taskzoo_mlm.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: taskzoo.EvaluateRequest) -> taskzoo.Scores:
    return score(request)


@hookimpl
def export(request: taskzoo.ExportRequest) -> taskzoo.Export:
    with taskzoo.needs_extra("export", "Opening a checkpoint"):
        from taskzoo_mlm.export import describe

    return describe(request)


@hookimpl
def models() -> list[taskzoo.ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_mlm.kit import make_kit

    return make_kit(folder)
