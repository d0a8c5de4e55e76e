"""A causal language model, described for export."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo import Export, ExportRequest, Floats, ModelError, Network, calibration_texts, gate_texts
from taskzoo.padding import within_tokens
from taskzoo.pretrained import Pretrained, open_pretrained, tokenizer_json
from taskzoo_generation.checkpoint import AUTO_CLASS, check_cacheable, settings_of
from taskzoo_generation.predict import OBSERVED_TOKENS
from taskzoo_generation.prompts import Prompt
from taskzoo_generation.sampling import MAX_NEW_TOKENS

_LONG_CHARS = 1500
_BATCH_TOKENS = 384


class _Head(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.words = model.get_output_embeddings()
        self.cap = getattr(model.config, "final_logit_softcapping", None)

    def forward(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.words(hidden)
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


class _Reference:
    name = "transformers"

    def __init__(self, base: Pretrained) -> None:
        self._model, self._tokenizer, self._max_length = base.model, base.tokenizer, base.max_length

    def observe(self, inputs: Sequence[Prompt]) -> list[Floats]:
        rows = [self._ids(prompt)[: self._max_length] for prompt in inputs]
        found = {}
        for members in within_tokens([len(row) for row in rows], _BATCH_TOKENS):
            batch = self._padded([rows[index] for index in members])
            places = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
            with torch.inference_mode():
                logits = self._model(**batch, position_ids=places, use_cache=False, logits_to_keep=OBSERVED_TOKENS)[0]
            for index, own in zip(members, logits, strict=True):
                found[index] = own[-min(OBSERVED_TOKENS, len(rows[index])) :].log_softmax(-1).cpu().numpy()
        return [found[index] for index in range(len(rows))]

    def predict(self, inputs: Sequence[Prompt], batch_size: int) -> list[str]:
        texts: list[str] = []
        for first in range(0, len(inputs), batch_size):
            batch = self._padded([self._ids(prompt) for prompt in inputs[first : first + batch_size]])
            size = batch["input_ids"].shape[1]
            if most := min(self._model.generation_config.max_new_tokens or MAX_NEW_TOKENS, self._max_length - size):
                ids = self._model.generate(**batch, max_new_tokens=most, pad_token_id=self._tokenizer.eos_token_id)
                texts += self._tokenizer.batch_decode(ids[:, size:], skip_special_tokens=True)
        return texts

    def _padded(self, rows: Sequence[list[int]]) -> dict[str, Tensor]:
        size = max(map(len, rows))
        ids = [[0] * (size - len(row)) + row for row in rows]
        mask = [[0] * (size - len(row)) + [1] * len(row) for row in rows]
        return {
            "input_ids": torch.tensor(ids, device=self._model.device),
            "attention_mask": torch.tensor(mask, device=self._model.device),
        }

    def _ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return list(self._tokenizer(prompt, verbose=False)["input_ids"]) or [self._tokenizer.bos_token_id]
        return list(self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False))


def describe(request: ExportRequest) -> Export:
    base = open_pretrained(request.source, AUTO_CLASS, request.max_length)
    check_cacheable(request.source.name, base.model)
    network = Network(base.model.base_model, _Head(base.model).eval(), "position", causal=True)
    _check_head(request.source.name, base.model, network)
    settings = settings_of(base)
    chats = bool(settings["chat_template"])
    return Export(
        network=network,
        tokenizer_json=tokenizer_json(base.tokenizer),
        max_length=base.max_length,
        reference=_Reference(base),
        calibration=_inputs(calibration_texts(), 2, chats),
        samples=_inputs(gate_texts(), 3, chats),
        settings=settings,
    )


def _inputs(texts: Sequence[str], stride: int, chats: bool) -> list[Prompt]:
    """Every `stride`th text and one long one, since each gives many predictions; some as chats."""
    short = [text for text in texts if len(text) <= _LONG_CHARS]
    inputs: list[Prompt] = [*short[::stride], max(texts, key=len)[: 2 * _LONG_CHARS]]
    for first, reply, second in zip(
        *(short[start :: 12 * stride] for start in (1, 1 + stride, 1 + 2 * stride)), strict=False
    ):
        turns = zip(("user", "assistant", "user"), (first, reply, second), strict=True)
        inputs += [[{"role": role, "content": text[:200]} for role, text in turns]] if chats else []
    return inputs


def _check_head(name: str, model: Any, network: Network) -> None:
    """A checkpoint runs without the gate, so a head that does more than `_Head` must be caught here."""
    ids = torch.arange(2)[None]
    with torch.inference_mode():
        expected = model(ids, use_cache=False).logits
        actual = network.head(network.backbone(ids, use_cache=False)[0])
    if expected.isfinite().all() and not torch.allclose(expected, actual, atol=1e-3, rtol=1e-3):
        raise ModelError(f"{name} changes its logits after its last layer in a way that taskzoo does not know.")
