"""Continued training on plain text, with new masks at every step."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo import Data, TextEncoder, TrainRequest
from taskzoo.finetune import Example, examples_of, finetune, open_base, save
from taskzoo.fitting import scratch
from taskzoo.fitting.quick import hidden_at
from taskzoo.fitting.scratch_options import ScratchOptions
from taskzoo.fitting.store import blocks, chunks, text_chunks
from taskzoo.heads import Head
from taskzoo.pretrained import Pretrained
from taskzoo_mlm.data import read_texts
from taskzoo_mlm.export import AUTO_CLASS, check_mask

USUAL_LENGTH, SCRATCH_LENGTH = 512, 128
_NEARLY_FULL = 0.8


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
        hidden = hidden_at(model.base_model, batch | {"input_ids": inputs}, chosen)
        return torch.nn.functional.cross_entropy(self._head(hidden), batch["input_ids"][chosen])


def train_model(request: TrainRequest) -> float:
    base, options = open_base(request, AUTO_CLASS, usual_length=USUAL_LENGTH), request.options
    check_mask(request.base, base)
    masked = MaskedLoss(base.model, base.tokenizer, options.masked_share)
    loss = finetune(request, base.model, _examples(base, request.data, options.pack), masked)
    save(request, base.model, base.tokenizer)
    return loss


def write_untrained(options: ScratchOptions, data: Data, folder: Path, max_length: int | None) -> None:
    """A RoBERTa, whose positions count on from its padding id."""
    tokenizer = scratch.tokenizer_for(options, read_texts(data), needs=("mask_token", "pad_token"))
    length = max_length or SCRATCH_LENGTH
    positions = max(length, USUAL_LENGTH) + tokenizer.pad_token_id + 1
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    settings = {"max_position_embeddings": positions, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    model = scratch.new_model(options, tokenizer, AUTO_CLASS, "roberta", length, **settings)
    _attend_nearby(model.base_model)
    scratch.write(folder, model, tokenizer)


@torch.no_grad()
def _attend_nearby(backbone: Any) -> None:
    """With random positions, a new model guesses by frequency alone until it has found which are neighbours.

    So positions start as waves, and queries as keys: a token then first attends to those near it and like it.
    """
    table = backbone.embeddings.position_embeddings.weight
    positions, width = table.shape
    angles = torch.arange(positions)[:, None] * torch.logspace(0, -2, width // 2) * torch.pi / 2
    table.copy_(torch.cat((angles.sin(), angles.cos()), 1) * 2**0.5 * backbone.config.initializer_range)
    for attention in (layer.attention.self for layer in backbone.encoder.layer):
        attention.key.weight.copy_(attention.query.weight.normal_(std=width**-0.5))


def _examples(base: Pretrained, data: Data, pack: bool) -> Iterator[Example]:
    """Every token once, in blocks that fit the limit."""
    encoder, special = base.encoder(), set(base.tokenizer.all_special_ids)
    size, texts = base.max_length - encoder.single.special_count, read_texts(data)
    apart = (each.ids for chunk in text_chunks(texts) for each in encoder.encode(chunk))
    runs = _joined(encoder, texts, size) if pack else apart
    found = (block for run in runs for block in blocks([run], size) if not special.issuperset(block))
    for chunk in chunks(found):
        yield from examples_of(base, encoder.single.rows(chunk))


def _joined(encoder: TextEncoder, texts: Iterable[str], size: int) -> Iterator[list[int]]:
    """Texts end to end, in runs that fill their blocks.

    A byte-level tokenizer has other tokens for a word with a space before it and without. A block that is nearly full
    ends with its text, so that the next one begins without a space, as an input does.
    """
    held: list[int] = []
    for chunk in text_chunks(text.strip() for text in texts):
        for text, spaced in zip(chunk, encoder.encode([f" {text}" for text in chunk]), strict=True):
            if len(held) + len(spaced) > size and len(held) >= _NEARLY_FULL * size:
                yield held
                held = []
            held += (spaced if held else encoder.encode([text])[0]).ids
            if full := len(held) // size * size:
                yield held[:full]
                held = held[full:]
    yield held
