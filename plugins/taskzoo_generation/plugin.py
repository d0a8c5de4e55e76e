"""The generation task's hooks."""

from pathlib import Path
from typing import TYPE_CHECKING

import taskzoo
from taskzoo import Fit, hookimpl
from taskzoo_generation.data import CHATS, PROMPTS, read_samples
from taskzoo_generation.evaluate import GenerationEvaluateOptions, score
from taskzoo_generation.predict import GenerationPipeline, likelihood, stream
from taskzoo_generation.sampling import GenerationOptions
from taskzoo_generation.train_options import GenerationTrainOptions
from taskzoo_generation.wire import GenerationWire
from taskzoo_generation.zoo import MODELS

if TYPE_CHECKING:
    from taskzoo.testing import Kit


def _recognise(source: taskzoo.Source) -> Fit:
    return Fit.MADE_FOR if source.architecture.endswith(("ForCausalLM", "LMHeadModel")) else Fit.NO


@hookimpl
def task() -> taskzoo.Task:
    return taskzoo.Task(
        summary="Continue a text or a chat",
        recognise=_recognise,
        samples=read_samples,
        default_base="HuggingFaceTB/SmolLM2-135M-Instruct",
        inputs=(CHATS, PROMPTS, taskzoo.TEXT),
        options=GenerationOptions,
        train_options=GenerationTrainOptions,
        evaluate_options=GenerationEvaluateOptions,
        methods={"stream": stream, "likelihood": likelihood},
        hub_tags=("text-generation",),
        wire=GenerationWire,
    )


@hookimpl
def pipeline(request: taskzoo.PipelineRequest) -> taskzoo.Pipeline:
    return GenerationPipeline(request)


@hookimpl
def train(request: taskzoo.TrainRequest) -> float:
    with taskzoo.needs_extra("train", "Training"):
        from taskzoo_generation.train import train_model

    return train_model(request)


@hookimpl
def evaluate(request: taskzoo.EvaluateRequest) -> taskzoo.Scores:
    return score(request)


@hookimpl
def export(request: taskzoo.ExportRequest) -> taskzoo.Export:
    with taskzoo.needs_extra("export", "Opening a checkpoint"):
        from taskzoo_generation.export import describe

    return describe(request)


@hookimpl
def models() -> list[taskzoo.ZooModel]:
    return MODELS


@hookimpl
def kit(folder: Path) -> "Kit":
    from taskzoo_generation.kit import make_kit

    return make_kit(folder)
