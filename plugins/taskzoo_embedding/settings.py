"""The settings of a model that is only an ONNX backbone, read as sentence-transformers reads them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from taskzoo import Floats, ModelError, Rows, Source
from taskzoo.adopting import Adoption
from taskzoo.untrusted import fits
from taskzoo_embedding.pooling import MODES, pool

_FORM = {"dimensions": int, "default_dimensions": int | None, "prompts": {str: str}, "default_prompt": str | None}


def adopt(source: Source) -> Adoption:
    """A plain encoder gets mean pooling."""
    modules = source.modules
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in ([], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ModelError(
            f"{source.name} has the modules {', '.join(kinds)}. Beside another exporter's graph, taskzoo runs only "
            "Pooling and Normalize. Export the checkpoint that it was made from."
        )
    pooling = source.mapping(str(Path(modules[1]["path"], "config.json"))) if modules else {}
    modes = pooling.get("pooling_mode") or [y for x, y in MODES.items() if pooling.get(f"pooling_mode_{x}")] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    width = source.config.get("hidden_size") or source.config.get("dim")
    if not width or not set(modes) <= set(MODES.values()):
        raise ModelError(f"The config files of {source.name} lack its width or a known pooling. Export it again.")
    stated = source.mapping("config_sentence_transformers.json")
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
    if not fits(settings, _FORM):
        raise ModelError(f"The config files of {source.name} give no valid width or prompts. Export it again.")
    usual = source.mapping("sentence_bert_config.json").get("max_seq_length")
    usual = usual or source.mapping("tokenizer_config.json").get("model_max_length")
    return Adoption("token", settings, int(usual) if usual else None, partial(_head, modes, width))


def _head(modes: Sequence[str], width: int, hidden: Floats, rows: Rows) -> Floats:
    """(total tokens, width) to (rows, dimensions)."""
    if hidden.shape[1] != width:
        raise ModelError("This graph gives a head's logits, not hidden states. Load it for its own task.")
    weights = rows.tokens.get("pooled", np.ones_like(rows.places)).astype(np.float32)
    texts = zip(np.split(hidden, rows.starts[1:]), np.split(weights, rows.starts[1:]), strict=True)
    return np.concatenate([pool(np, modes, states[None], own[None]) for states, own in texts])
