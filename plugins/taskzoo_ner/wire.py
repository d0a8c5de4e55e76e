"""Entities over HTTP, as huggingface_hub's `token_classification` expects them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from taskzoo import InputError, Wire, WireRequest


class NerWire(Wire):
    shape = "token-classification"
    examples = (
        "Marie Curie left Warsaw in 1891 to study at the Sorbonne in Paris.",
        "The Swiss runner joined the Red Cross in Geneva after the Olympic Games.",
    )
    # A word takes the tag of its first piece. The other strategies can split a word, or tag it otherwise.
    fixed: ClassVar[Mapping[str, Collection[Any]]] = {"aggregation_strategy": ("first",), "stride": ()}

    def answer(self, request: WireRequest) -> Any:
        options = dict(request.parameters)
        ignored = options.pop("ignore_labels", ["O"])
        if not isinstance(ignored, list) or ("O" not in ignored and "O" in self.facts()["labels"]):
            raise InputError("'ignore_labels' must be a list that holds \"O\": words outside entities are not given.")
        replies = [
            [
                {"entity_group": x.label, "score": x.score, "word": x.text, "start": x.start, "end": x.end}
                for x in entities
                if x.label not in ignored
            ]
            for entities in self.results(replace(request, parameters=options))
        ]
        return request.as_asked(replies)

    def facts(self) -> Mapping[str, Any]:
        return {"labels": self.model.pipeline.settings["labels"]}
