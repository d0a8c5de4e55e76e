"""Continued training on plain text, with new masks at every step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from taskzoo import DataError, TrainRequest, windows
from taskzoo.finetune import examples_of, finetune, open_base, save
from taskzoo.heads import Head
from taskzoo_mlm.data import read_texts
from taskzoo_mlm.export import AUTO_CLASS, check_mask

USUAL_LENGTH = 512
_TEXTS_AT_ONCE = 1024


class MaskedLoss:
    """BERT's objective. The vocabulary head, a third of a small model's work, runs on the chosen tokens only."""

    def __init__(self, model: Any, tokenizer: Any, share: float) -> None:
        self._head, self._share = Head(model), share
        self._mask_id, self._vocabulary_size = tokenizer.mask_token_id, len(tokenizer)
        self._special_ids = torch.tensor(tokenizer.all_special_ids)

    def corrupt(self, ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """The model's input and where it is to predict, both (items, tokens). At least one token is chosen."""
        eligible = attention_mask.bool() & ~torch.isin(ids, self._special_ids.to(ids.device))
        draws = torch.rand(ids.shape, device=ids.device).masked_fill(~eligible, 2)
        chosen = (draws < self._share) | (draws == draws.min())
        # Of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay.
        fate = torch.rand(ids.shape, device=ids.device)
        replacements = torch.where(fate < 0.8, self._mask_id, torch.randint_like(ids, self._vocabulary_size))
        return torch.where(chosen & (fate < 0.9), replacements, ids), chosen

    def __call__(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        inputs, chosen = self.corrupt(batch["input_ids"], batch["attention_mask"])
        hidden = getattr(model, "module", model).base_model(**batch | {"input_ids": inputs})[0]
        return torch.nn.functional.cross_entropy(self._head(hidden[chosen]), batch["input_ids"][chosen])


def train_masked(request: TrainRequest) -> float:
    texts = read_texts(request.data)
    base = open_base(request, AUTO_CLASS, usual_length=USUAL_LENGTH)
    check_mask(request.base, base)
    encoder, options = base.encoder(), request.options
    if options.pack:  # a byte-level tokenizer adds no space of its own between two texts
        texts = [f" {text.strip()}" for text in texts]
    ids = [
        x.ids for at in range(0, len(texts), _TEXTS_AT_ONCE) for x in encoder.encode(texts[at : at + _TEXTS_AT_ONCE])
    ]
    special = set(base.tokenizer.all_special_ids)
    blocks = _blocks(ids, base.max_length - encoder.single.special_count, options.pack)
    if not (blocks := [block for block in blocks if not special.issuperset(block)]):
        raise DataError(f"{', '.join(request.data.sources)} has no token that the model knows. Give other text.")
    examples = examples_of(base, encoder.single.rows(blocks))
    loss = finetune(request, base.model, examples, MaskedLoss(base.model, base.tokenizer, options.masked_share))
    save(request, base.model, base.tokenizer)
    return loss


def _blocks(texts: Sequence[list[int]], size: int, pack: bool) -> list[list[int]]:
    """Every token once, in blocks of at most `size`."""
    if pack:
        texts = [[token for ids in texts for token in ids]]
    return [ids[part.start : part.stop] for ids in texts for part in windows(len(ids), size, 0)]
