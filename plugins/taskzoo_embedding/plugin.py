"""The embedding task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

from taskzoo import (
    EvaluateRequest,
    Export,
    ExportRequest,
    Fit,
    Model,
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
from taskzoo_embedding.data import read_samples
from taskzoo_embedding.distil import distillation
from taskzoo_embedding.evaluate import EmbeddingEvaluateOptions, for_mteb, score
from taskzoo_embedding.predict import EmbeddingOptions, EmbeddingPipeline
from taskzoo_embedding.settings import adopt
from taskzoo_embedding.train_options import EmbeddingTrainOptions
from taskzoo_embedding.wire import EmbeddingWire
from taskzoo_embedding.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: Source) -> Fit:
    if source.json("modules.json") is not None:
        kind = (source.json("config_sentence_transformers.json") or {}).get("model_type", "SentenceTransformer")
        return Fit.DECLARED if kind == "SentenceTransformer" else Fit.NO
    if (source.json("config.json") or {}).get("is_encoder_decoder") or "LMHead" in source.architecture:
        return Fit.NO
    if source.architecture.endswith("Model"):
        return Fit.MADE_FOR
    pretrained = not source.architecture or source.architecture.endswith(("ForMaskedLM", "ForPreTraining"))
    return Fit.POSSIBLE if pretrained else Fit.NO


def _prompts(model: Model) -> dict[str, str]:
    """What `prompt_name` may name."""
    return dict(model.pipeline.settings["prompts"])


@hookimpl
def task() -> Task:
    return Task(
        summary="A vector for each text",
        recognise=_recognise,
        samples=read_samples,
        hub_tags=("sentence-similarity", "feature-extraction"),
        default_base="sentence-transformers/all-MiniLM-L6-v2",
        options=EmbeddingOptions,
        train_options=EmbeddingTrainOptions,
        evaluate_options=EmbeddingEvaluateOptions,
        methods={"prompts": _prompts, "for_mteb": for_mteb},
        adopt=adopt,
        distillation=distillation,
        wire=EmbeddingWire,
    )


@hookimpl
def pipeline(request: PipelineRequest) -> Pipeline:
    return EmbeddingPipeline(request)


@hookimpl
def train(request: TrainRequest) -> float:
    with needs_extra("train", "Training"):
        from taskzoo_embedding.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: EvaluateRequest) -> Scores:
    return score(request)


@hookimpl
def export(request: ExportRequest) -> Export:
    with needs_extra("export", "Opening a checkpoint"):
        from taskzoo_embedding.export import describe

    return describe(request)


@hookimpl
def models() -> list[ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_embedding.kit import make_kit

    return make_kit(folder)
