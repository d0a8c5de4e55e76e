"""An extractive reader, described for export."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from taskzoo import Export, ExportRequest
from taskzoo.heads import network_of
from taskzoo.pretrained import open_pretrained, tokenizer_json
from taskzoo.samples.selections import calibration_questions, gate_questions
from taskzoo.stock import Stock
from taskzoo_qa.predict import Input, QaOptions, reading_of
from taskzoo_qa.settings import USUAL_LENGTH
from taskzoo_qa.spans import best_answers

AUTO_CLASS = "AutoModelForQuestionAnswering"


class _Reference(Stock):
    def observe(self, inputs: Sequence[Input], batch_size: int | None = None) -> list[dict[str, Any]]:
        contexts = [item["context"] for item in inputs]
        readings = self.read(contexts, [self._cut(item["question"]) for item in inputs], batch_size=batch_size)
        return [
            reading_of(context, each.offsets, each.groups, each.logits, each.leading)
            for context, each in zip(contexts, readings, strict=True)
        ]

    def predict(self, inputs: Sequence[Input], batch_size: int) -> object:
        """transformers 5 has no pipeline for this task, so its model is followed by our decoder."""
        return [best_answers(each, 1, QaOptions.max_answer_tokens, False) for each in self.observe(inputs, batch_size)]

    def _cut(self, question: str) -> str:
        """transformers raises if a question leaves no room for the context."""
        most = (self.max_length - self.tokenizer.num_special_tokens_to_add(pair=True)) // 2
        tokens = self.tokenizer(question, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = tokens["offset_mapping"]
        return question[: offsets[most][0]].rstrip() if len(offsets) > most else question


def describe(request: ExportRequest) -> Export:
    base = open_pretrained(request.source, AUTO_CLASS, request.max_length, usual_length=USUAL_LENGTH)
    return Export(
        network=network_of(base, "token"),
        tokenizer_json=tokenizer_json(base.tokenizer),
        max_length=base.max_length,
        reference=_Reference(base),
        calibration=[asdict(each) for each in calibration_questions()],
        samples=[asdict(each) for each in gate_questions()],
    )
