"""A sequence classifier or a cross-encoder, described for export."""

from collections.abc import Sequence

from taskzoo import Export, ExportRequest, Floats, calibration_texts
from taskzoo.heads import network_of
from taskzoo.pretrained import open_pretrained, tokenizer_json
from taskzoo.samples.selections import Question, calibration_questions, fewer_gate_texts, gate_questions
from taskzoo.stock import Stock
from taskzoo_classification.predict import Input
from taskzoo_classification.settings import settings_of

AUTO_CLASS = "AutoModelForSequenceClassification"


class _Reference(Stock):
    pipeline_task = "text-classification"

    def observe(self, inputs: Sequence[Input]) -> list[Floats]:
        sides = [([item],) if isinstance(item, str) else ([item[0]], [item[1]]) for item in inputs]
        # In lists, because the tokenizer takes a bare empty second text for no second text.
        encoded = [self.tokenizer(*each, truncation=True, max_length=self.max_length) for each in sides]
        found = dict(self.logits([{name: rows[0] for name, rows in each.items()} for each in encoded]))
        return [found[index] for index in range(len(inputs))]

    def predict(self, inputs: Sequence[Input], batch_size: int) -> object:
        items = [item if isinstance(item, str) else {"text": item[0], "text_pair": item[1]} for item in inputs]
        return self.pipeline(items, batch_size=batch_size, top_k=None, truncation=True, max_length=self.max_length)


def _inputs(texts: list[str], questions: list[Question], scorer: bool) -> list[Input]:
    """Mostly pairs for a scorer, and mostly texts for classes. Every third pair has a passage on another subject."""
    pairs = [
        (each.question, questions[index // 2 - 5].context if index % 3 == 1 else each.context)
        for index, each in enumerate(questions)
    ]
    return [*texts[::8], *pairs] if scorer else [*texts, *pairs[-2::-5]]


def describe(request: ExportRequest) -> Export:
    base = open_pretrained(request.source, AUTO_CLASS, request.max_length)
    network = network_of(base, "item")
    settings = settings_of(base.model.config.to_dict(), first_token=network.axis == "position")
    scorer = settings["activation"] is None
    return Export(
        network=network,
        tokenizer_json=tokenizer_json(base.tokenizer),
        max_length=base.max_length,
        reference=_Reference(base),
        calibration=_inputs(calibration_texts(), calibration_questions(), scorer),
        samples=_inputs(fewer_gate_texts(), gate_questions(), scorer),
        settings=settings,
    )
