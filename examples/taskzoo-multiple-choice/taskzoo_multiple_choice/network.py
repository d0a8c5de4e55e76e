"""Training, and the description for export. This file imports PyTorch."""

import numpy as np
import torch

import taskzoo
from taskzoo import modeling
from taskzoo_multiple_choice.data import ANSWERED, read
from taskzoo_multiple_choice.predict import pairs_of

AUTO_CLASS = "AutoModelForSequenceClassification"


def is_it_the_answer(model, batch):
    labels = batch.pop("labels")
    return torch.nn.functional.binary_cross_entropy_with_logits(model(**batch).logits[:, 0], labels)


def train(request):
    questions, answers = read(request.data, ANSWERED)
    base = modeling.open_base(request, AUTO_CLASS, num_labels=1)
    base.model.config.taskzoo_task = "multiple-choice"
    labels = [float(x == answer) for each, answer in zip(questions, answers, strict=True) for x in each["choices"]]
    return modeling.train(request, base, *pairs_of(questions), labels=labels, loss=is_it_the_answer)


class Reference(modeling.Stock):
    def observe(self, inputs):
        each_alone = (self.logits_for([x["question"]] * len(x["choices"]), x["choices"]) for x in inputs)
        return [np.concatenate(logits) for logits in each_alone]

    def predict(self, inputs, batch_size):
        return self.logits_for(*pairs_of(inputs), batch_size=batch_size)


def questions_from(texts):
    """A text's opening as the question, and the whole of it among its neighbours as the choices."""
    return [{"question": texts[at][:60], "choices": texts[at - 1 - at % 3 : at + 1]} for at in range(3, len(texts), 2)]


def describe(request):
    base = modeling.open_pretrained(request.source, AUTO_CLASS, request.max_length)
    return modeling.describe(
        base,
        reference=Reference(base),
        calibration=questions_from(taskzoo.calibration_texts()),
        samples=questions_from(taskzoo.gate_texts()),
    )
