"""The supervised losses of sentence-transformers, behind as few forward passes as a batch allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from sentence_transformers.sentence_transformer import losses
from torch import Tensor, nn

from taskzoo import InputError

_NLI_CLASSES = 3


@dataclass
class Collator:
    """Columns go through the model together, unless their prompts differ or one would mostly be padding."""

    model: Any
    prompts: tuple[str, str]
    """Of the first column, and of the others."""
    valid_label_columns: ClassVar = ["label"]

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        names = [name for name in rows[0] if name != "label"]
        firsts = [row[names[0]] for row in rows]
        others = [row[name] for name in names[1:] for row in rows]
        shorter, longer = sorted(max(map(len, texts)) for texts in (firsts, others))
        together = self.prompts[0] == self.prompts[1] and longer <= 3 * shorter
        batch = {"label": torch.tensor([row["label"] for row in rows])}
        for at, texts in enumerate([firsts + others] if together else [firsts, others]):
            prompt = self.prompts[at]
            features = self.model.preprocess([text.removeprefix(prompt) for text in texts], prompt=prompt or None)
            batch |= {f"pass{at}_{name}": value for name, value in features.items()}
        return batch


class _Embedded(nn.Module):
    """Stands for the model in the library's losses, which are handed vectors."""

    device = "cpu"

    def forward(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        return features


class _OfPasses(nn.Module):
    def __init__(self, model: Any, loss: nn.Module) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, passes: Sequence[dict[str, Any]], labels: Tensor) -> Tensor:
        vectors = torch.cat([self.model(features)["sentence_embedding"] for features in passes]).float()
        columns = [{"sentence_embedding": column} for column in vectors.split(len(labels))]
        loss: Tensor = self.loss(columns, labels.long() if isinstance(self.loss, losses.SoftmaxLoss) else labels)
        return loss


def supervised_loss(name: str, model: Any, matryoshka: Sequence[int]) -> Any:
    with model.truncate_embeddings(None):
        dimensions = model.get_embedding_dimension()
    if name == "softmax":
        return _OfPasses(model, losses.SoftmaxLoss(_Embedded(), dimensions, _NLI_CLASSES))
    kind = losses.CosineSimilarityLoss if name == "cosine" else losses.MultipleNegativesRankingLoss
    loss = _OfPasses(model, kind(_Embedded()))
    if max(matryoshka, default=0) > dimensions:
        raise InputError(f"This model's vectors have {dimensions} dimensions, so --matryoshka must not be more.")
    return losses.MatryoshkaLoss(model, loss, sorted({dimensions, *matryoshka})) if matryoshka else loss
