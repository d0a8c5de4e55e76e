"""The generation task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

from taskzoo import (
    TEXT,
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
from taskzoo_generation.data import CHATS, PROMPTS, read_samples
from taskzoo_generation.evaluate import GenerationEvaluateOptions, score
from taskzoo_generation.predict import GenerationPipeline, likelihood, stream
from taskzoo_generation.sampling import GenerationOptions
from taskzoo_generation.train_options import GenerationTrainOptions
from taskzoo_generation.wire import GenerationWire
from taskzoo_generation.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: Source) -> Fit:
    return Fit.MADE_FOR if source.architecture.endswith(("ForCausalLM", "LMHeadModel")) else Fit.NO


@hookimpl
def task() -> Task:
    return Task(
        summary="Continue a text or a chat",
        recognise=_recognise,
        samples=read_samples,
        wire=GenerationWire,
        evaluate_options=GenerationEvaluateOptions,
        hub_tags=("text-generation",),
        default_base="HuggingFaceTB/SmolLM2-135M-Instruct",
        inputs=(CHATS, PROMPTS, TEXT),
        options=GenerationOptions,
        train_options=GenerationTrainOptions,
        methods={"stream": stream, "likelihood": likelihood},
    )


@hookimpl
def pipeline(request: PipelineRequest) -> Pipeline:
    return GenerationPipeline(request)


@hookimpl
def train(request: TrainRequest) -> float:
    with needs_extra("train", "Training"):
        from taskzoo_generation.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: EvaluateRequest) -> Scores:
    return score(request)


@hookimpl
def export(request: ExportRequest) -> Export:
    with needs_extra("export", "Opening a checkpoint"):
        from taskzoo_generation.export import describe

    return describe(request)


@hookimpl
def models() -> list[ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_generation.kit import make_kit

    return make_kit(folder)
