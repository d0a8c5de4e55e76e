"""What a shrunk embedding model must keep: which texts it finds similar."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from taskzoo import Measure
from taskzoo.distillation import Distillation
from taskzoo.metrics import spearman
from taskzoo_embedding.predict import unit

MIN_RANKING = 0.9
_NEIGHBOURS = 10
_CAUTION = (
    "Its vectors are not interchangeable with the original's: embed your documents again, and do not mix the two "
    "in one index. The cosine to the original's vector and the neighbours found in the original's index say how far "
    "apart they are."
)


def distillation(settings: Mapping[str, Any]) -> Distillation:
    # Some models' prompts are known from their names alone, and the shrunk checkpoint has another name.
    prompts = {"prompts": settings["prompts"], "default_prompt_name": settings["default_prompt"]}
    files = {"config_sentence_transformers.json": prompts} if any(settings["prompts"].values()) else {}
    # With only the heads that sentences need, MiniLM lost a fifth of its score on abstracts.
    return Distillation("vectors", agreement, _CAUTION, files, every_head=True)


def agreement(expected: Sequence[Any], actual: Sequence[Any]) -> list[Measure]:
    """Each text is a query, and the others are its documents."""
    a, b = (unit(np.asarray(each, np.float64)) for each in (expected, actual))
    others = ~np.eye(len(a), dtype=bool)
    before, after, mixed = ((x @ y.T)[others].reshape(len(a), -1) for x, y in ((a, a), (b, b), (b, a)))
    count = max(1, min(_NEIGHBOURS, len(a) // 4))

    def kept(similarities: Any) -> float:
        old, new = (np.argsort(-each, axis=1)[:, :count] for each in (before, similarities))
        return float((old[:, :, None] == new[:, None]).any(2).mean())

    return [
        Measure("rank correlation of similarities", spearman(before.ravel(), after.ravel()), MIN_RANKING),
        Measure(f"{count} nearest neighbours kept", kept(after), 0.0),
        Measure("the same, searching the original's index", kept(mixed), 0.0),
        Measure("cosine to the original's vector", float((a * b).sum(1).mean()), -1.0),
    ]
