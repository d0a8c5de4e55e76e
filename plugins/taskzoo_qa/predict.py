"""A question and a context to answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Encoding

from taskzoo import InputError, Measure, ModelError, Pipeline, TextEncoder, check_text, option
from taskzoo.usage import record
from taskzoo.windowing import Windows
from taskzoo_qa.matching import word_f1
from taskzoo_qa.spans import Answer, best_answers

if TYPE_CHECKING:
    from rich.console import RenderableType

Input = Mapping[str, str]

_KEYS = ("question", "context")


@dataclass(frozen=True)
class QaOptions:
    top_k: int = option(1, "The most answers to give. They differ in their text.", minimum=1)
    max_answer_tokens: int = option(30, "The longest answer of several words.", minimum=1, maximum=512)
    allow_no_answer: bool = option(False, "Rank an empty answer too, for models trained on unanswerable questions.")


def windows_of(encoder: TextEncoder, inputs: Sequence[Input]) -> tuple[Windows, list[Encoding]]:
    """The windows, and each context's tokens. A question is cut at half of a row; a context never is."""
    most = (encoder.max_length - encoder.pair.special_count) // 2
    if most < 1:
        raise ModelError(f"A limit of {encoder.max_length} tokens leaves no room for a question. Raise --max-length.")
    questions, texts = [], [encoder.beginning(item["question"]) for item in inputs]
    for text, tokens in zip(texts, encoder.encode(texts), strict=True):
        if len(tokens) > most:  # cut as text, since a token may be part of a character
            record(truncated=1)
            (tokens,) = encoder.encode([text[: tokens.offsets[most][0]].rstrip()])
        questions.append(tokens.ids[:most])
    distinct = list(dict.fromkeys(item["context"] for item in inputs))
    encodings = dict(zip(distinct, encoder.encode(distinct), strict=True))
    contexts = [encodings[item["context"]] for item in inputs]
    return Windows.of(encoder, [each.ids for each in contexts], questions), contexts


def reading_of(context: str, offsets: Any, groups: Any, logits: Any, leading: Any) -> dict[str, Any]:
    """A window's first token stands for "not here", so the window that is least sure of that speaks for all."""
    return {
        "context": context,
        "offsets": offsets,
        "groups": groups,
        "logits": logits,
        "none": leading[leading.sum(1).argmin()],
    }


class QaPipeline(Pipeline):
    def check(self, item: Any) -> Input:
        if not isinstance(item, Mapping) or not item.keys() >= set(_KEYS):
            raise InputError(
                'it must be {"question": ..., "context": ...}. On the command line, give --question and --context.'
            )
        for key in _KEYS:
            if not check_text(item[key], f"its {key}").strip():
                raise InputError(f"its {key} is empty. Give one.")
        return {key: item[key] for key in _KEYS}

    def predict(self, inputs: Sequence[Input], options: QaOptions) -> list[list[Answer]]:
        return [
            best_answers(each, options.top_k, options.max_answer_tokens, options.allow_no_answer)
            for each in self.observe(inputs, options)
        ]

    def observe(self, inputs: Sequence[Input], options: QaOptions) -> list[dict[str, Any]]:
        """Logits, since a near tie could change the answer even in fp32."""
        windows, contexts = windows_of(self.encoder, inputs)
        output = self.run(windows.rows)
        row_counts = np.bincount([each.text for each in windows.windows])
        leading = np.split(output[windows.rows.starts], np.cumsum(row_counts)[:-1])
        return [
            reading_of(item["context"], tokens.offsets, tokens.word_ids, logits, first)
            for item, tokens, logits, first in zip(inputs, contexts, windows.by_text(output), leading, strict=True)
        ]

    def agreement(self, expected: Sequence[Any], actual: Sequence[Any]) -> list[Measure]:
        def f1(allow_no_answer: bool) -> float:
            def best(reading: Any) -> str:
                return "".join(x.text for x in best_answers(reading, 1, QaOptions.max_answer_tokens, allow_no_answer))

            return float(np.mean([word_f1(best(a), best(b)) for a, b in zip(expected, actual, strict=True)]))

        return [Measure("answer F1", f1(False), 0.97), Measure("answer F1 with no answer allowed", f1(True), 0.97)]

    def render(self, inputs: Sequence[Input], results: Sequence[Sequence[Answer]]) -> "RenderableType":
        from rich.table import Table
        from rich.text import Text

        table = Table("Answer", "Start", "End", "Score")
        for answers in results:
            for each in answers:
                text = Text(each.text) if each.text else Text("no answer", "italic dim")
                table.add_row(text, str(each.start), str(each.end), f"{each.score:.3f}")
            table.add_section()
        return table
