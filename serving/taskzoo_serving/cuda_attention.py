"""Attention for rows laid end to end, given to any model through transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "taskzoo_packed"
"""It has no entry in the mask interface, so transformers builds no mask for it."""

_UNSUPPORTED = ("softcap", "position_bias", "s_aux")


class UnfitError(Exception):
    """A layout or a precision cannot give this model's answers."""


@torch.library.custom_op("taskzoo::packed_attention", mutates_args=())
def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float, back: int, ahead: int
) -> Tensor:
    """(tokens, heads, size) to the same. Keys and values may have fewer heads.

    `spans` is (2, tokens): where each token's row starts and ends. Within it, a token sees `back` tokens before
    itself and `ahead` after; -1 is no limit. This body is the definition, and CUDA tensors go to the kernel.
    """
    own = torch.arange(len(query), device=query.device)[:, None]
    seen = (spans[0, :, None] <= own.T) & (spans[1, :, None] > own.T)
    if back >= 0:
        seen &= own - back <= own.T
    if ahead >= 0:
        seen &= own + ahead >= own.T
    q, k, v = (each.transpose(0, 1)[None] for each in (query, key, value))
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return mixed[0].transpose(0, 1).contiguous()


@packed_attention.register_kernel("cuda")
def _on_cuda(*arguments: Any) -> Tensor:
    from taskzoo_serving.cuda_kernel import attend

    return attend(*arguments)


@packed_attention.register_fake
def _shape(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    row_spans: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size). `row_spans` is a keyword of the backbone's call, which its layers hand down."""
    if row_spans is None:
        raise UnfitError("its layers do not hand keywords down to attention")
    if attention_mask is not None or any(others.get(name) is not None for name in _UNSUPPORTED):
        raise UnfitError("its attention has a bias, a cap or a mask of its own")
    if value.shape[3] != query.shape[3]:
        raise UnfitError("its values and queries differ in size")
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    # transformers counts the token itself in a window.
    back = -1 if sliding_window is None else sliding_window - 1
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    return packed_attention(q, k, v, row_spans, scale, back, 0 if causal else back)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
