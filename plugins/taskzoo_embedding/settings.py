"""The pooling and settings of a model that is only an ONNX backbone, read as sentence-transformers reads them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from taskzoo import Floats, ModelError, Rows, Source
from taskzoo.adopting import Adoption

_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""The older config has a flag for each, and joins their vectors in this order."""


def adopt(source: Source) -> Adoption:
    """A plain encoder gets mean pooling."""
    modules = source.json("modules.json") or []
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in ([], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ModelError(
            f"{source.name} has the modules {', '.join(kinds)}. Beside another exporter's graph, taskzoo runs only "
            "Pooling and Normalize. Export the checkpoint that it was made from."
        )
    pooling = (source.json(f"{modules[1]['path']}/config.json") or {}) if modules else {}
    modes = pooling.get("pooling_mode") or [y for x, y in _MODES.items() if pooling.get(f"pooling_mode_{x}")] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    width = source.config.get("hidden_size") or source.config.get("dim")
    if not width or not set(modes) <= set(_MODES.values()):
        raise ModelError(f"The config files of {source.name} lack its width or a known pooling. Export it again.")
    stated = source.json("config_sentence_transformers.json") or {}
    prompts = {name: prompt or "" for name, prompt in (stated.get("prompts") or {}).items()}
    supplied = {} if any(prompts.values()) else source.supplied
    settings = {
        "dimensions": width * len(modes),
        "default_dimensions": stated.get("truncate_dim"),
        "normalize": "Normalize" in kinds,
        "prompts": supplied.get("prompts", prompts),
        "default_prompt": supplied.get("default_prompt", stated.get("default_prompt_name")),
        "pool_prompt": pooling.get("include_prompt", True),
    }
    usual = (source.json("sentence_bert_config.json") or {}).get("max_seq_length")
    usual = usual or (source.json("tokenizer_config.json") or {}).get("model_max_length")
    return Adoption("token", settings, usual and int(usual), partial(_head, modes, width))


def _head(modes: Sequence[str], width: int, hidden: Floats, rows: Rows) -> Floats:
    """(total tokens, width) to (rows, dimensions)."""
    if hidden.shape[1] != width:
        raise ModelError("This graph gives a head's logits, not hidden states. Load it for its own task.")
    weights = rows.tokens.get("pooled", np.ones_like(rows.places)).astype(np.float32)[:, None]
    return np.concatenate([_pool(mode, hidden, weights, rows) for mode in modes], 1)


def _pool(mode: str, hidden: Floats, weights: Floats, rows: Rows) -> Floats:
    pooled: Floats
    if mode == "max":
        pooled = np.maximum.reduceat(np.where(weights > 0, hidden, -np.inf), rows.starts)
    elif mode in ("cls", "lasttoken"):
        left_out = np.add.reduceat(weights[:, 0] == 0, rows.starts) % rows.lengths
        pooled = hidden[rows.starts + (left_out if mode == "cls" else rows.lengths - 1)]
    else:
        if mode == "weightedmean":
            weights = (weights * (rows.places[:, None] + 1)).astype(np.float32)
        total = np.maximum(np.add.reduceat(weights, rows.starts), 1e-9)
        pooled = np.add.reduceat(hidden * weights, rows.starts)
        pooled /= np.sqrt(total) if "sqrt" in mode else total
    return pooled
