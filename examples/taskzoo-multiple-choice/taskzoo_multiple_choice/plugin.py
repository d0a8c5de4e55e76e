"""The hooks."""

from pathlib import Path

import taskzoo
from taskzoo import Fit, hookimpl
from taskzoo_multiple_choice.data import ANSWERED, QUESTION, read, read_samples
from taskzoo_multiple_choice.predict import Chooser, Options

TASKZOO_API = 1


def recognise(source):
    if source.config.get("taskzoo_task") == "multiple-choice":
        return Fit.DECLARED
    one_output = len(source.config.get("id2label", {})) == 1
    return Fit.POSSIBLE if one_output and source.architecture.endswith("ForSequenceClassification") else Fit.NO


@hookimpl
def task():
    return taskzoo.Task(
        summary="The best of several choices",
        recognise=recognise,
        samples=read_samples,
        default_base="cross-encoder/ms-marco-MiniLM-L6-v2",
        inputs=(QUESTION,),
        options=Options,
        train_options=taskzoo.HeadTrainOptions,
    )


@hookimpl
def pipeline(request):
    return Chooser(request)


@hookimpl
def evaluate(request):
    questions, answers = read(request.data, ANSWERED)
    right = sum(each.text == answer for each, answer in zip(request.model.predict(questions), answers, strict=True))
    return taskzoo.Scores("accuracy", {"accuracy": right / len(answers)}, len(answers))


@hookimpl
def train(request):
    from taskzoo_multiple_choice import network

    return network.train(request)


@hookimpl
def export(request):
    from taskzoo_multiple_choice import network

    return network.describe(request)


@hookimpl
def models():
    return [
        taskzoo.ZooModel(
            name="minilm-chooser",
            hub_id="cross-encoder/ms-marco-MiniLM-L6-v2",
            parameters=23_000_000,
            languages=("en",),
            licence="Apache-2.0",
            good_for="Choosing the passage that answers a question",
        )
    ]


@hookimpl
def kit(folder):
    from taskzoo.testing import QUICKLY, Kit, tiny_checkpoint

    inputs = [
        {"question": "Which is a fruit?", "choices": ["saw", "pear"]},
        {"question": "Which is a bird?", "choices": ["owl", "Lima", "hammer"]},
    ]
    data = Path(__file__).with_name("sample.jsonl")
    return Kit("multiple-choice", tiny_checkpoint(folder), data, inputs, goal=0.9, train_options=QUICKLY)
