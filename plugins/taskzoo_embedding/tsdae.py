"""TSDAE: a decoder that shares the encoder's weights rebuilds a text from the vector of a damaged copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from sentence_transformers.sentence_transformer.losses import DenoisingAutoEncoderLoss
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from taskzoo import ModelError

_SPECIAL = -1


def check_decoder(name: str, config: Any) -> None:
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or not hasattr(config, "add_cross_attention"):
        family = type(config).__name__.removesuffix("Config").replace("DistilBert", "DistilBERT")
        raise ModelError(
            f"{name} is a {family} model, for which transformers has no decoder, and TSDAE needs one. "
            "Start from a BERT, RoBERTa or XLM-RoBERTa, or adapt this one with `taskzoo train mlm`."
        )


@dataclass
class WordCollator:
    """Token ids, and the word that each token belongs to."""

    model: Any
    valid_label_columns: ClassVar = ["label"]

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        texts, limit = [row["text0"] for row in rows], self.model.max_seq_length
        batch = self.model.tokenizer(
            texts, padding=True, padding_side="right", truncation=True, max_length=limit, return_tensors="pt"
        )
        words = [[_SPECIAL if word is None else word for word in each.word_ids] for each in batch.encodings]
        features = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
        return {f"text_{name}": value for name, value in (features | {"words": torch.tensor(words)}).items()}


def delete_words(features: Mapping[str, Tensor], share: float, generator: torch.Generator | None) -> dict[str, Tensor]:
    """Each word goes with the chance `share`, but one always stays, and so do the special tokens."""
    words, mask = features["words"], features["attention_mask"].bool()
    draws = torch.rand(len(words), max(int(words.max()) + 1, 1), generator=generator).to(words.device)
    draws = draws.gather(1, words.clamp(min=0)).masked_fill(words == _SPECIAL, -1)
    kept = mask & ((words == _SPECIAL) | (draws >= share) | (draws == draws.amax(1, keepdim=True)))
    order = (~kept).int().argsort(dim=1, stable=True)[:, : int(kept.sum(1).max())]
    return {"input_ids": features["input_ids"].gather(1, order), "attention_mask": kept.gather(1, order).long()}


class DenoisingLoss(nn.Module):
    """The library's decoder and tying, with the vocabulary's logits computed for real tokens only."""

    def __init__(self, model: Any, share: float) -> None:
        super().__init__()
        self.model, self.share = model, share
        self.decoder = DenoisingAutoEncoderLoss(model, tie_encoder_decoder=True).decoder.float()

    def forward(self, passes: Sequence[dict[str, Tensor]], labels: None = None) -> Tensor:
        (features,) = passes
        # A validation loss is taken with the same damage each time.
        generator = None if self.model.training else torch.Generator().manual_seed(0)
        vectors = self.model(delete_words(features, self.share, generator))["sentence_embedding"]
        ids, real = features["input_ids"], features["attention_mask"][:, 1:].bool()
        self.decoder.train(self.model.training)
        with self.decoder.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][real]):
            logits = self.decoder(ids[:, :-1], encoder_hidden_states=vectors[:, None], use_cache=False).logits
        return nn.functional.cross_entropy(logits.float(), ids[:, 1:][real])
