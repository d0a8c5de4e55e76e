"""A question to its best choice. This file runs where PyTorch is not installed."""

from dataclasses import dataclass

import numpy as np

import taskzoo
from taskzoo_multiple_choice.data import check_question


@dataclass(frozen=True)
class Options:
    temperature: float = taskzoo.option(1.0, "Divides the logits.", minimum=0.01)


@dataclass(frozen=True)
class Choice:
    index: int
    text: str
    scores: list[float]


def pairs_of(questions):
    """The first and the second texts of a row for each choice."""
    firsts = [each["question"] for each in questions for _ in each["choices"]]
    return firsts, [choice for each in questions for choice in each["choices"]]


class Chooser(taskzoo.Pipeline):
    def check(self, item):
        return check_question(item)

    def observe(self, inputs, options):
        """For each question, the logits of its choices."""
        rows = self.encoder.pairs(*pairs_of(inputs))
        logits = self.run(rows.at(rows.starts))[:, 0]
        return np.split(logits, np.cumsum([len(each["choices"]) for each in inputs])[:-1])

    def predict(self, inputs, options):
        results = []
        for item, logits in zip(inputs, self.observe(inputs, options), strict=True):
            best = int(logits.argmax())
            results.append(Choice(best, item["choices"][best], taskzoo.softmax(logits / options.temperature).tolist()))
        return results

    def agreement(self, expected, actual):
        same = [np.argmax(a) == np.argmax(b) for a, b in zip(expected, actual, strict=True)]
        return [taskzoo.Measure("same choice", float(np.mean(same)), limit=0.98)]
