"""A text or a pair to labels, or to one score."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from taskzoo import Floats, InputError, Measure, Model, Pipeline, Rows, TextEncoder, check_text, option
from taskzoo.metrics import softmax
from taskzoo.options import parse

if TYPE_CHECKING:
    from rich.console import RenderableType

Input = str | tuple[str, str]


@dataclass(frozen=True)
class ClassificationOptions:
    top_k: int | None = option(None, "The most labels to give. By default, all.", minimum=1)
    sigmoid: bool = option(False, "For a model with one output: give its sigmoid, from 0 to 1, and not the logit.")
    activation: Literal["softmax", "sigmoid", "none"] | None = option(
        None, "What turns logits into scores. By default, what the model was trained with."
    )


@dataclass(frozen=True)
class Prediction:
    label: str
    score: float
    """A probability; for a model with one output, that output as it is."""


@dataclass(frozen=True)
class Ranked:
    index: int
    """Its place among the documents given."""
    text: str
    score: float


def rows_by_kind(encoder: TextEncoder, inputs: Sequence[Input]) -> list[tuple[list[int], Rows]]:
    """The indexes and rows of the single texts, and those of the pairs, where there are any."""
    texts = {index: item for index, item in enumerate(inputs) if isinstance(item, str)}
    pairs = {index: item for index, item in enumerate(inputs) if not isinstance(item, str)}
    groups = [(list(texts), encoder.texts(list(texts.values())))] if texts else []
    return groups + ([(list(pairs), encoder.pairs(*zip(*pairs.values(), strict=True)))] if pairs else [])


class ClassificationPipeline(Pipeline):
    def check(self, item: Any) -> Input:
        if isinstance(item, Mapping) and item.keys() in ({"text"}, {"text", "text_pair"}):
            item = (item["text"], item["text_pair"]) if len(item) == 2 else item["text"]
        if isinstance(item, list | tuple) and len(item) == 2:
            return check_text(item[0], "its first text"), check_text(item[1], "its second text")
        if not isinstance(item, str):
            raise InputError('it must be a text, a list of two texts, or {"text": ..., "text_pair": ...}.')
        return check_text(item)

    def predict(self, inputs: Sequence[Input], options: ClassificationOptions) -> list[list[Prediction]]:
        names = self.settings["labels"]
        if options.sigmoid and len(names) > 1:
            raise InputError(f"This model has {len(names)} classes, whose scores are probabilities. Leave out sigmoid.")
        activation = options.activation or ("sigmoid" if options.sigmoid else self.settings["activation"])
        if options.sigmoid and activation != "sigmoid":
            raise InputError(f"The option sigmoid and the activation '{activation}' conflict. Leave one out.")
        if options.activation == "softmax" and len(names) == 1:
            raise InputError("This model has one output, whose softmax is always 1. Use sigmoid or none.")
        logits = self._logits(inputs).astype(np.float64)
        if activation == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -logits))
        else:
            scores = softmax(logits) if activation == "softmax" else logits
        order = (-logits).argsort(kind="stable")[:, : options.top_k]
        return [
            [Prediction(names[index], row[index]) for index in best]
            for best, row in zip(order.tolist(), scores.tolist(), strict=True)
        ]

    def observe(self, inputs: Sequence[Input], options: ClassificationOptions) -> list[Floats]:
        return list(self._logits(inputs))

    def agreement(self, expected: Sequence[Any], actual: Sequence[Any]) -> list[Measure]:
        a, b = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
        if self.settings["activation"] == "softmax":
            return [Measure("same label", float((a.argmax(1) == b.argmax(1)).mean()), 0.98)]
        if self.settings["activation"] == "sigmoid":
            return [Measure("same labels", float(((a > 0) == (b > 0)).all(1).mean()), 0.98)]
        # A score has no label to keep. Its users rank by it, or compare it with a threshold.
        spread = max(float(a.std(0).mean()), 1e-6)
        gaps, new_gaps = a[:, None] - a, b[:, None] - b
        apart = gaps > 0.05 * spread
        return [
            Measure("same order, of two inputs", float((new_gaps[apart] > 0).mean()) if apart.any() else 1.0, 0.98),
            Measure("RMS error over the scores' spread", float(np.sqrt(np.mean((a - b) ** 2))) / spread, 0.1, 0.0),
        ]

    def render(self, inputs: Sequence[Any], results: Sequence[Sequence[Prediction]]) -> "RenderableType":
        from rich.table import Table
        from rich.text import Text

        table = Table("Text", "Label", "Score")
        for item, predictions in zip(map(self.check, inputs), results, strict=True):
            table.add_row(
                Text(item if isinstance(item, str) else "\n".join(item)),
                Text("\n".join(each.label for each in predictions)),
                "\n".join(f"{each.score:.4f}" for each in predictions),
                end_section=True,
            )
        return table

    def _logits(self, inputs: Sequence[Input]) -> Floats:
        logits = np.empty((len(inputs), len(self.settings["labels"])), np.float32)
        for members, rows in rows_by_kind(self.encoder, inputs):
            logits[members] = self.run(rows.at(rows.starts) if self.settings["first_token"] else rows)
        return logits


def labels(model: Model) -> list[str]:
    """The model's labels, in the order of its outputs."""
    return list(model.pipeline.settings["labels"])


def rank(
    model: Model,
    query: str,
    documents: Iterable[str],
    *,
    top_k: int | None = None,
    label: str | None = None,
    sigmoid: bool = False,
) -> list[Ranked]:
    """Documents by their score as a pair with the query, best first. A model with classes ranks by one `label`."""
    names = labels(model)
    if (label is not None or len(names) > 1) and label not in names:
        raise InputError(f"Say which of this model's labels to rank by, with label=. It has: {', '.join(names)}.")
    if isinstance(documents, str) or not isinstance(documents, Iterable):
        raise InputError("Documents come as a list. For one document, pass [document].")
    count = parse(ClassificationOptions, {"top_k": top_k}).top_k
    check_text(query, "The query")
    texts = list(documents)
    results = model.predict([(query, text) for text in texts], sigmoid=sigmoid)
    scores = [next(each.score for each in result if label in (None, each.label)) for result in results]
    order = sorted(range(len(texts)), key=lambda index: -scores[index])
    return [Ranked(index, texts[index], scores[index]) for index in order[:count]]
