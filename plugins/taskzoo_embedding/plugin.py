"""The embedding task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

import taskzoo
from taskzoo import Fit, hookimpl
from taskzoo_embedding.data import read_samples
from taskzoo_embedding.distil import distillation
from taskzoo_embedding.evaluate import EmbeddingEvaluateOptions, for_mteb, score
from taskzoo_embedding.predict import EmbeddingOptions, EmbeddingPipeline, prompts
from taskzoo_embedding.settings import adopt
from taskzoo_embedding.train_options import EmbeddingTrainOptions
from taskzoo_embedding.wire import EmbeddingWire
from taskzoo_embedding.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: taskzoo.Source) -> Fit:
    if source.modules:
        kind = source.mapping("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
        return Fit.DECLARED if kind == "SentenceTransformer" else Fit.NO
    if source.config.get("is_encoder_decoder") or "LMHead" in source.architecture:
        return Fit.NO
    if source.architecture.endswith("Model"):
        return Fit.MADE_FOR
    pretrained = not source.architecture or source.architecture.endswith(("ForMaskedLM", "ForPreTraining"))
    return Fit.POSSIBLE if pretrained else Fit.NO


@hookimpl
def task() -> taskzoo.Task:
    return taskzoo.Task(
        summary="A vector for each text",
        recognise=_recognise,
        samples=read_samples,
        default_base="sentence-transformers/all-MiniLM-L6-v2",
        options=EmbeddingOptions,
        train_options=EmbeddingTrainOptions,
        evaluate_options=EmbeddingEvaluateOptions,
        methods={"prompts": prompts, "for_mteb": for_mteb},
        hub_tags=("sentence-similarity", "feature-extraction"),
        wire=EmbeddingWire,
        adopt=adopt,
        distillation=distillation,
    )


@hookimpl
def pipeline(request: taskzoo.PipelineRequest) -> taskzoo.Pipeline:
    return EmbeddingPipeline(request)


@hookimpl
def train(request: taskzoo.TrainRequest) -> float:
    with taskzoo.needs_extra("train", "Training"):
        from taskzoo_embedding.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: taskzoo.EvaluateRequest) -> taskzoo.Scores:
    return score(request)


@hookimpl
def export(request: taskzoo.ExportRequest) -> taskzoo.Export:
    with taskzoo.needs_extra("export", "Opening a checkpoint"):
        from taskzoo_embedding.export import describe

    return describe(request)


@hookimpl
def models() -> list[taskzoo.ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_embedding.kit import make_kit

    return make_kit(folder)
