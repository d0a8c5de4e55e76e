"""Labels over HTTP, as huggingface_hub's `text_classification` expects them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from taskzoo import Model, Wire, WireRequest
from taskzoo_classification.predict import labels

_TEXTS = (
    "A warm, funny film that I would gladly see again.",
    "The battery died after a week, and nobody answers my mail.",
    {"text": "A child is running on the beach.", "text_pair": "Someone is outdoors."},
)
_PASSAGES = (
    "Buses to the harbour run every hour.",
    "Ice floats because it is less dense than liquid water.",
    "The lake is covered in ice from December to March.",
)
_PAIRS = tuple(
    [{"text": query, "text_pair": passage} for passage in _PASSAGES]
    for query in ("Why does ice float?", "When is the lake frozen?")
)


class ClassificationWire(Wire):
    shape = "text-classification"
    renamed: ClassVar[Mapping[str, str]] = {"function_to_apply": "activation"}

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.examples = _TEXTS if len(labels(model)) > 1 else _PAIRS

    def answer(self, request: WireRequest) -> Any:
        """One input's labels are nested too, since the client takes item 0."""
        return self.results(request)

    def facts(self) -> Mapping[str, Any]:
        return {"labels": labels(self.model)}
