"""Text to entities."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from taskzoo import InputError, Measure, Pipeline, PipelineRequest, check_text
from taskzoo.metrics import precision_recall_f1, softmax
from taskzoo.windowing import Windows
from taskzoo.words import Span, Words, word_spans
from taskzoo_ner.tags import chunks, part_of

if TYPE_CHECKING:
    from rich.console import RenderableType

Input = str | list[str]
"""A text, or its words. Offsets then count in the words joined by spaces."""

_EMOJI = re.compile("[\u2600-\u27bf\U0001f000-\U0001faff]")
MIN_F1 = 0.98
_COLOURS = ("cyan", "green", "magenta", "yellow", "blue", "red")


@dataclass(frozen=True)
class Entity:
    text: str
    label: str
    start: int
    end: int
    score: float
    """The mean probability of its words' tags."""


def text_of(item: Input) -> str:
    return item if isinstance(item, str) else " ".join(item)


def spans_of(item: Input) -> list[Span]:
    if isinstance(item, str):
        return word_spans(item)
    stops = accumulate(len(word) + 1 for word in item)
    return [(stop - len(word) - 1, stop - 1) for word, stop in zip(item, stops, strict=True)]


class NerPipeline(Pipeline):
    def __init__(self, request: PipelineRequest) -> None:
        super().__init__(request)
        self._parts = [part_of(tag, self.settings["plain"]) for tag in self.settings["labels"]]

    def check(self, item: Any) -> Input:
        if not isinstance(item, list | tuple):
            return check_text(item)
        for index, word in enumerate(item):
            if not check_text(word, f"word {index}"):
                raise InputError(f"word {index} is empty. Leave it out.")
        return list(item)

    def predict(self, inputs: Sequence[Input], options: object) -> list[list[Entity]]:
        return [self._entities(each) for each in self._read(inputs)]

    def observe(self, inputs: Sequence[Input], options: object) -> list[dict[str, Any]]:
        """Logits, since a near tie could change the entities even in fp32."""
        return self._read(inputs)

    def agreement(self, expected: Sequence[Any], actual: Sequence[Any]) -> list[Measure]:
        a, b = (
            {(index, x.label, x.start, x.end) for index, each in enumerate(side) for x in self._entities(each)}
            for side in (expected, actual)
        )
        f1 = precision_recall_f1(len(a & b), len(b), len(a))[2] if a or b else 1.0
        # A few flips decide F1, so a narrow pass is luck. Their count is about Poisson, and each spoils two entities.
        error = 2 * (len(a ^ b) / 2) ** 0.5 / max(1, len(a) + len(b))
        return [
            Measure("entity F1", f1, MIN_F1),
            Measure("entity F1 less three standard errors", f1 - 3 * error, MIN_F1),
        ]

    def render(self, inputs: Sequence[Input], results: Sequence[Sequence[Entity]]) -> "RenderableType":
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        kinds = sorted({kind for _, kind in self._parts if kind})
        shown: list[RenderableType] = []
        for text, entities in zip(map(text_of, inputs), results, strict=True):
            line, table, at = Text(), Table("Text", "Label", "Start", "End", "Score"), 0
            for each in entities:
                colour = _COLOURS[kinds.index(each.label) % len(_COLOURS)]
                line.append(text[at : each.start]).append(each.text, f"bold {colour}").append(
                    f" [{each.label}]", colour
                )
                table.add_row(
                    Text(each.text), Text(each.label, colour), str(each.start), str(each.end), f"{each.score:.3f}"
                )
                at = each.end
            shown += [line.append(text[at:]), table if entities else Text("No entities.", "dim")]
        return Group(*shown)

    def _read(self, inputs: Sequence[Input]) -> list[dict[str, Any]]:
        encodings = self.encoder.encode([text_of(item) for item in inputs])
        windows = Windows.of(self.encoder, [each.ids for each in encodings])
        return [
            {"input": item, "offsets": each.offsets, "groups": each.word_ids, "logits": logits}
            for item, each, logits in zip(inputs, encodings, windows.by_text(self.run(windows.rows)), strict=True)
        ]

    def _entities(self, reading: Mapping[str, Any]) -> list[Entity]:
        """A word has the tag of its first piece, which is the piece that models are trained on."""
        words = Words.of(spans_of(reading["input"]), reading["offsets"], reading["groups"])
        if not len(words):
            return []
        text, starts, ends = text_of(reading["input"]), words.starts.tolist(), words.ends.tolist()
        probabilities = softmax(np.asarray(reading["logits"])[words.first_tokens])
        scores = probabilities.max(1).tolist()
        entities = []
        for label, a, b in chunks(self._parts[tag] for tag in probabilities.argmax(1).tolist()):
            # To most models an emoji is the unknown token, which beside a name reads as a part of it.
            if isinstance(reading["input"], str):
                kept = [word for word in range(a, b + 1) if not _EMOJI.match(text, starts[word])] or [a, b]
                a, b = kept[0], kept[-1]
            score = sum(scores[a : b + 1]) / (b + 1 - a)
            entities.append(Entity(text[starts[a] : ends[b]], label, starts[a], ends[b], score))
        return entities
