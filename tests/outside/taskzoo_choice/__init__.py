"""A multiple-choice task, written as an outside package would write it: from public names only.

It has another shape than the built-in tasks: one input becomes several pairs, whose scores are compared.
It stays as it was written for taskzoo 0.1.0, to show that such plugins keep working.
"""

from dataclasses import dataclass

import numpy as np

import taskzoo
from taskzoo import Column, Shape, hookimpl

QUESTION = Shape("question", (Column("question"), Column("choices", kind="any")))
ANSWERED = Shape("answered", (*QUESTION.columns, Column("answer", kind="number")))


@dataclass(frozen=True)
class Choice:
    index: int
    scores: list[float]


@dataclass(frozen=True)
class ChoiceOptions:
    temperature: float = taskzoo.option(1.0, "Divides the logits.", minimum=0.01)


def choose(logits):
    weights = np.exp(logits - logits.max())
    return Choice(int(logits.argmax()), (weights / weights.sum()).tolist())


class ChoicePipeline(taskzoo.Pipeline):
    def check(self, item):
        if not isinstance(item, dict) or not item.get("choices"):
            raise taskzoo.InputError("give a question and its choices.")
        return {"question": taskzoo.check_text(item.get("question")), "choices": list(item["choices"])}

    def predict(self, inputs, options):
        pairs = [(item["question"], choice) for item in inputs for choice in item["choices"]]
        rows = self.encoder.pairs(*zip(*pairs, strict=True))
        logits = self.run(rows.at(rows.starts))[:, 0] / options.temperature
        ends = np.cumsum([len(item["choices"]) for item in inputs])
        return [choose(part) for part in np.split(logits, ends[:-1])]

    def agreement(self, expected, actual):
        same = np.mean([a["index"] == b["index"] for a, b in zip(expected, actual, strict=True)])
        return [taskzoo.Measure("same choice", float(same), 0.9)]


class Reference:
    name = "transformers"

    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer

    def observe(self, inputs):
        return [taskzoo.plain(choose(logits(self.model, self.tokenizer, item).detach().numpy())) for item in inputs]

    def predict(self, inputs, batch_size):
        return self.observe(inputs)


def logits(model, tokenizer, item):
    questions = [item["question"]] * len(item["choices"])
    batch = tokenizer(questions, item["choices"], padding=True, truncation=True, return_tensors="pt")
    return model(**{name: tensor[None] for name, tensor in batch.items()}).logits[0]


def questions(texts):
    return [{"question": texts[at], "choices": texts[at + 1 : at + 3 + at % 2]} for at in range(0, len(texts) - 4, 5)]


def open_checkpoint(source):
    from transformers import AutoModelForMultipleChoice, AutoTokenizer

    return AutoModelForMultipleChoice.from_pretrained(source.folder), AutoTokenizer.from_pretrained(source.folder)


def read_samples(data):
    records = list(data.records(ANSWERED, QUESTION))
    inputs = [{name: record.values[name] for name in ("question", "choices")} for record in records]
    return taskzoo.Samples(inputs, labelled=all(record.shape == ANSWERED.name for record in records))


@hookimpl
def task():
    return taskzoo.Task(
        summary="The best of several choices",
        recognise=lambda source: taskzoo.Fit(2 * source.architecture.endswith("ForMultipleChoice")),
        samples=read_samples,
        default_base="google-bert/bert-base-uncased",
        inputs=(QUESTION,),
        options=ChoiceOptions,
    )


@hookimpl
def pipeline(request):
    return ChoicePipeline(request)


@hookimpl
def train(request):
    import torch

    model, tokenizer = open_checkpoint(request.base)
    optimiser = torch.optim.AdamW(model.parameters(), request.options.learning_rate)
    losses = []
    for _ in range(round(request.options.epochs)):
        for record in request.data.records(ANSWERED):
            loss = -logits(model, tokenizer, record.values).log_softmax(0)[int(record.values["answer"])]
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    model.save_pretrained(request.output)
    tokenizer.save_pretrained(request.output)
    return float(np.mean(losses))


@hookimpl
def evaluate(request):
    examples = [dict(record.values) for record in request.data.records(ANSWERED)]
    right = [a.index == b["answer"] for a, b in zip(request.model.predict(examples), examples, strict=True)]
    return taskzoo.Scores("accuracy", {"accuracy": float(np.mean(right))}, len(right))


@hookimpl
def export(request):
    from torch import nn

    model, tokenizer = open_checkpoint(request.source)
    head = nn.Sequential(model.bert.pooler.dense, nn.Tanh(), model.classifier)
    return taskzoo.Export(
        network=taskzoo.Network(model.bert, head, "position", token_types=True),
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        max_length=tokenizer.model_max_length,
        reference=Reference(model, tokenizer),
        calibration=questions(taskzoo.calibration_texts()),
        samples=questions(taskzoo.gate_texts()),
    )
