"""A text's hidden states to one vector, as sentence-transformers does it."""

from collections.abc import Sequence
from typing import Any

MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""By its flag in the library's older config, which joins their vectors in this order."""


def pool(arrays: Any, modes: Sequence[str], hidden: Any, weights: Any) -> Any:
    """(items, tokens, width) to (items, modes * width). `weights`, (items, tokens), is 1 on the tokens that count.

    `arrays` is torch for a checkpoint, and numpy for a graph that runs without it.
    """
    return arrays.concatenate([_pool(arrays, mode, hidden, weights) for mode in modes], -1)


def _pool(arrays: Any, mode: str, hidden: Any, weights: Any) -> Any:
    if mode == "max":
        return arrays.amax(arrays.where(weights[..., None] == 0, -arrays.inf, hidden), 1)
    places = arrays.arange(1, hidden.shape[1] + 1, dtype=hidden.dtype, device=hidden.device)
    if mode in ("cls", "lasttoken"):
        place = (weights if mode == "cls" else weights * places).argmax(1)
        return arrays.where(places[:, None] == place[:, None, None] + 1, hidden, 0).sum(1)
    if mode == "weightedmean":
        weights = weights * places
    total = weights.sum(1)[:, None].clip(min=1e-9)
    weights = weights / (arrays.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
    return (weights[:, None] @ hidden)[:, 0]
