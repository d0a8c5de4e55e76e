"""Embeddings over HTTP, as huggingface_hub's `feature_extraction` and `sentence_similarity` expect them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from taskzoo import InputError, Wire, WireRequest
from taskzoo_embedding.predict import unit


class EmbeddingWire(Wire):
    shape = "feature-extraction"
    examples = (
        [
            "A man is playing a guitar.",
            "Someone strums an instrument.",
            "The kettle has just boiled.",
            "The water is hot enough for tea.",
            "Shares fell sharply on Monday.",
        ],
        [
            "How do I reset my password?",
            "I cannot log in to my account.",
            "When will my parcel arrive?",
            "My delivery is three days late.",
        ],
    )
    fixed: ClassVar[Mapping[str, Collection[Any]]] = {"encoding_format": ("float",)}

    def answer(self, request: WireRequest) -> Any:
        inputs = request.inputs
        if not isinstance(inputs, dict):
            return super().answer(request)
        if inputs.keys() != {"source_sentence", "sentences"} or not isinstance(inputs["sentences"], list):
            raise InputError('Give a text, a list of texts, or {"source_sentence": TEXT, "sentences": [TEXT, ...]}.')
        vectors = unit(super().answer(replace(request, inputs=[inputs["source_sentence"], *inputs["sentences"]])))
        return vectors[1:] @ vectors[0]

    def facts(self) -> Mapping[str, Any]:
        settings = self.model.pipeline.settings
        return {
            "dimensions": settings["default_dimensions"] or settings["dimensions"],
            "prompts": list(settings["prompts"]),
            "pooling": settings.get("pooling"),
        }
