"""A token classifier, described for export."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from taskzoo import Export, ExportRequest, calibration_texts
from taskzoo.heads import network_of
from taskzoo.pretrained import open_pretrained, tokenizer_json
from taskzoo.samples.selections import fewer_gate_texts
from taskzoo.stock import Stock
from taskzoo.windowing import overlap_of
from taskzoo_ner.predict import Input, text_of
from taskzoo_ner.settings import USUAL_LENGTH, settings_of

AUTO_CLASS = "AutoModelForTokenClassification"


class _Reference(Stock):
    pipeline_task = "token-classification"

    def observe(self, inputs: Sequence[Input]) -> list[dict[str, Any]]:
        return [
            {"input": item, "offsets": each.offsets, "groups": each.groups, "logits": each.logits}
            for item, each in zip(inputs, self.read([text_of(item) for item in inputs]), strict=True)
        ]

    def predict(self, inputs: Sequence[Input], batch_size: int) -> object:
        texts, stride = [text_of(item) for item in inputs], overlap_of(self.max_length - 2)
        return self.pipeline(texts, batch_size=batch_size, aggregation_strategy="first", stride=stride)


def _informal_texts() -> list[str]:
    """Model-written mail, reviews and chat. A tagger is least sure of these, so an export changes them first."""
    return files(__package__).joinpath("informal.txt").read_text("utf-8").splitlines()


def describe(request: ExportRequest) -> Export:
    base = open_pretrained(request.source, AUTO_CLASS, request.max_length, usual_length=USUAL_LENGTH)
    return Export(
        network=network_of(base, "token"),
        tokenizer_json=tokenizer_json(base.tokenizer),
        max_length=base.max_length,
        reference=_Reference(base),
        calibration=calibration_texts(),
        samples=[*fewer_gate_texts(), *_informal_texts()],
        settings=settings_of(base.model.config.to_dict()),
    )
