"""The classification task's hooks."""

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
    hookimpl,
    needs_extra,
)
from taskzoo_classification.data import PAIRS, read_samples
from taskzoo_classification.evaluate import score_classifier
from taskzoo_classification.predict import ClassificationOptions, ClassificationPipeline, labels, rank
from taskzoo_classification.train_options import ClassificationTrainOptions


def _recognise(source: Source) -> Fit:
    return Fit.MADE_FOR if source.architecture.endswith("ForSequenceClassification") else Fit.NO


@hookimpl
def task() -> Task:
    return Task(
        summary="Classes, or one score, for a text or a pair; reranking",
        recognise=_recognise,
        samples=read_samples,
        default_base="distilbert/distilbert-base-uncased",
        inputs=(PAIRS, TEXT),
        options=ClassificationOptions,
        train_options=ClassificationTrainOptions,
        methods={"labels": labels, "rank": rank},
    )


@hookimpl
def pipeline(request: PipelineRequest) -> Pipeline:
    return ClassificationPipeline(request)


@hookimpl
def train(request: TrainRequest) -> float:
    with needs_extra("train", "Training"):
        from taskzoo_classification.train import train_classifier

    return train_classifier(request)


@hookimpl
def evaluate(request: EvaluateRequest) -> Scores:
    return score_classifier(request)


@hookimpl
def export(request: ExportRequest) -> Export:
    with needs_extra("export", "Opening a checkpoint"):
        from taskzoo_classification.export import describe

    return describe(request)
