"""A sentence-transformers model, described for export."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from taskzoo import Export, ExportRequest, Floats, ModelError, Network, calibration_texts, gate_texts
from taskzoo.padding import within_tokens
from taskzoo.pretrained import takes_token_types, tokenizer_json
from taskzoo_embedding.checkpoint import open_checkpoint
from taskzoo_embedding.pooling import pool
from taskzoo_embedding.predict import gate_prompt

_BATCH_TOKENS = 512
_AFTER_POOLING = ("Dense", "LayerNorm", "Dropout", "Normalize")


class _Head(nn.Module):
    """Pooling, then the model's own later modules."""

    def __init__(self, modes: Sequence[str], later: Sequence[nn.Module]) -> None:
        super().__init__()
        self.modes = modes
        self.later = nn.ModuleList(later)

    def forward(self, hidden: Tensor, mask: Tensor, pooled: Tensor | None = None) -> Tensor:
        """(items, tokens, width) to (items, dimensions). `pooled` is 0 on a prompt that pooling leaves out."""
        weights = (mask if pooled is None else mask * pooled).to(hidden.dtype)
        features: dict[str, Tensor] = {"sentence_embedding": pool(torch, self.modes, hidden, weights)}
        for module in self.later:
            features = module(features)
        return features["sentence_embedding"]


class _Reference:
    name = "sentence-transformers"

    def __init__(self, model: Any) -> None:
        self._model = model

    def observe(self, inputs: Sequence[str]) -> list[Floats]:
        model = self._model
        prompts = {name: prompt for name, prompt in model.prompts.items() if prompt}
        groups: dict[str, list[tuple[int, str]]] = {}
        for index, text in enumerate(inputs):
            name = gate_prompt(text, prompts)
            prompt = prompts.get(name or model.default_prompt_name, "")
            if prompt:  # the library would add a prompt that the text already has
                prompt = next((p for p in ([prompt] if name else prompts.values()) if text.startswith(p)), prompt)
            groups.setdefault(prompt, []).append((index, text.removeprefix(prompt)))
        vectors: dict[int, Floats] = {}
        for prompt, members in groups.items():
            # The library groups texts by their characters, which across scripts pads much.
            cut = model.tokenizer([text for _, text in members], truncation=True, max_length=model.max_seq_length)
            for chosen in within_tokens([len(ids) for ids in cut["input_ids"]], _BATCH_TOKENS):
                indexes, texts = zip(*(members[each] for each in chosen), strict=True)
                # Whole vectors, whatever the model's `truncate_dim`.
                encoded = model.encode(
                    list(texts), prompt=prompt, batch_size=len(texts), truncate_dim=2**31, show_progress_bar=False
                )
                vectors.update(zip(indexes, np.asarray(encoded, np.float32), strict=True))
        return [vectors[index] for index in range(len(inputs))]

    def predict(self, inputs: Sequence[str], batch_size: int) -> object:
        return self._model.encode(list(inputs), batch_size=batch_size, show_progress_bar=False)


def describe(request: ExportRequest) -> Export:
    model = open_checkpoint(request.source, request.max_length)
    _check_modules(request.source.name, list(model))
    transformer, pooling, *later = model
    # The pipeline normalises, after it has cut vectors to the dimensions asked for.
    normalize = bool(later) and type(later[-1]).__name__ == "Normalize"
    modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else list(pooling.pooling_mode)
    head = _Head(modes, later[:-1] if normalize else later).eval()
    backbone = transformer.auto_model
    with torch.no_grad():
        dimensions = head(torch.ones(1, 1, pooling.embedding_dimension), torch.ones(1, 1)).shape[1]
    return Export(
        network=Network(
            backbone,
            head,
            "item",
            token_types=takes_token_types(backbone, model.tokenizer),
            extras=() if pooling.include_prompt else ("pooled",),
        ),
        tokenizer_json=tokenizer_json(model.tokenizer),
        max_length=model.max_seq_length,
        reference=_Reference(model),
        calibration=calibration_texts(),
        samples=gate_texts(),
        settings={
            "dimensions": dimensions,
            "default_dimensions": model.truncate_dim,
            "normalize": normalize,
            "prompts": {name: prompt or "" for name, prompt in model.prompts.items()},
            "default_prompt": model.default_prompt_name,
            "pooling": "+".join(modes),
            "pool_prompt": pooling.include_prompt,
        },
    )


def _check_modules(name: str, modules: list[Any]) -> None:
    kinds = [type(module).__name__ for module in modules] + ["missing"] * (2 - len(modules))
    for place, kind in enumerate(kinds):
        if kind not in (("Transformer",), ("Pooling",), _AFTER_POOLING)[min(place, 2)]:
            raise ModelError(
                f"Module {place} of {name} is {kind}, which taskzoo cannot export. It takes a Transformer, "
                f"a Pooling, then any of {', '.join(_AFTER_POOLING)}."
            )
