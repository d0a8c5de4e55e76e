"""A network to an ONNX graph, with no code per architecture."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from taskzoo import ModelError, Network
from taskzoo.forward import Forward

OPSET = 23
_IMPLEMENTATION = "taskzoo_onnx"
_PADDED = "taskzoo_onnx_padded"
_CAUSAL = "taskzoo_onnx_causal"
HIDDEN = "last_hidden_state"
WINDOW = "taskzoo_window"
"""On a causal network's Attention: how many tokens each one sees, or 0 for all. No runtime knows this attribute."""
_EXAMPLE = (3, 7)
"""Items and tokens of the traced batch. Sizes of 1, or two equal sizes, would be taken for constants."""


def trace(network: Network, max_length: int, padded: bool = False) -> ir.Model:
    """The graph takes `Network.inputs` as `equal_length_batches` lays them out, and gives `output`.

    A causal network's also takes `position_ids`, (items, tokens), so that a cache can be added to it. Any other
    that is `padded` also takes `attention_mask`, and with the axis "item" also gives `HIDDEN`.
    """
    module: Forward
    if network.causal:
        module, implementation, more = _Placed(network), _CAUSAL, ["position_ids"]
    elif padded:
        module, implementation, more = _Masked(network), _PADDED, ["attention_mask"]
    else:
        module, implementation, more = Forward(network), _IMPLEMENTATION, []
    items, tokens = _EXAMPLE[0], min(_EXAMPLE[1], max_length)
    dim = torch.export.Dim.DYNAMIC
    examples, shapes = [], []
    names = [*network.inputs, *more]
    for name in names:
        chosen = name == "positions"
        examples.append(torch.arange(5) if chosen else torch.full((items, tokens), int(name == "attention_mask")))
        shapes.append({0: dim} if chosen else {0: dim, 1: dim})
    try:
        with _onnx_attention(network.backbone, implementation), _quiet():
            program = torch.onnx.export(
                module,
                tuple(examples),
                input_names=names,
                output_names=["output", *([HIDDEN] if padded and network.axis == "item" else [])],
                dynamic_shapes=(tuple(shapes),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"PyTorch cannot trace {type(network.backbone).__name__} ({cause}). The checkpoint itself still runs."
        ) from error
    assert program is not None
    model: ir.Model = program.model
    return model


class _Placed(Forward):
    def forward(self, *tensors: Tensor) -> Tensor:
        input_ids, positions, position_ids = tensors
        hidden = self.backbone(input_ids=input_ids, position_ids=position_ids, use_cache=False)[0]
        output: Tensor = self.head(hidden.flatten(0, 1).index_select(0, positions))
        return output


class _Masked(Forward):
    def forward(self, *tensors: Tensor) -> Any:
        *given, mask = tensors
        feed = dict(zip(self._network.inputs, given, strict=True))
        inputs = {name: feed[name] for name in ("input_ids", "token_type_ids") if name in feed}
        no_cache = {"use_cache": False} if getattr(self.backbone.config, "use_cache", False) else {}
        hidden = self.backbone(**inputs, attention_mask=mask, **no_cache)[0]
        if self._network.axis != "item":
            return self.finish(hidden, *given)
        return self.head(hidden, mask, **{name: feed[name] for name in self._network.extras}), hidden


def _causal_attention(*arguments: Any, sliding_window: int | None = None, **keywords: Any) -> tuple[Tensor, None]:
    """Like flash attention, this gets no mask from transformers, but the size of a sliding window."""
    keywords["more"] = {WINDOW: sliding_window or 0}
    return _attention(*arguments, **keywords)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    more: dict[str, int] | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Emits one Attention operator, on (items, tokens, width), which spares the transposes to and from heads."""
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    mask = attention_mask
    if position_bias is not None:
        mask = position_bias if mask is None else position_bias.masked_fill(~mask, -torch.inf)
    items, heads, tokens, size = query.shape
    output = torch.onnx.ops.symbolic(
        "Attention",
        [*(each.transpose(1, 2).flatten(2) for each in (query, key, value)), *([] if mask is None else [mask])],
        {
            "q_num_heads": heads,
            "kv_num_heads": key.shape[1],
            "scale": float(size**-0.5 if scaling is None else scaling),
            "softcap": float(softcap or 0),
            "is_causal": int(causal and attention_mask is None),
            **(more or {}),
        },
        dtype=query.dtype,
        shape=(items, tokens, heads * value.shape[-1]),
        version=OPSET,
    )
    return output.unflatten(2, (heads, -1)), None


def _mask(mask_function: Any, **arguments: Any) -> Tensor | None:
    """Batches have no padding, so only a pattern such as a sliding window needs a mask."""
    if mask_function in (masking_utils.bidirectional_mask_function, masking_utils.causal_mask_function):
        return None
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask: Tensor = masking_utils.sdpa_mask(mask_function=mask_function, **arguments)
    return mask


def _padding_mask(mask_function: Any, attention_mask: Tensor, **arguments: Any) -> Tensor:
    """(items, 1, tokens, tokens), since fused kernels do not broadcast a mask over the queries."""
    items, tokens = attention_mask.shape
    mask = attention_mask.bool()[:, None, None].expand(items, 1, tokens, tokens)
    if mask_function is masking_utils.bidirectional_mask_function:
        return mask
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    pattern: Tensor = masking_utils.sdpa_mask(mask_function=mask_function, **arguments)
    # Padding whose window holds no real token would see nothing, and its NaN would reach real tokens a layer later.
    places = torch.arange(tokens)
    return (mask & pattern) | (places[:, None] == places)


AttentionInterface.register(_PADDED, _attention)
AttentionMaskInterface.register(_PADDED, _padding_mask)
AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionInterface.register(_CAUSAL, _causal_attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)


@contextmanager
def _onnx_attention(backbone: Any, implementation: str = _IMPLEMENTATION) -> Iterator[None]:
    """A model that does not use transformers' attention interface is traced as plain operators."""
    before = backbone.config._attn_implementation
    if backbone._can_set_attn_implementation():
        backbone.set_attn_implementation(implementation)
    try:
        yield
    finally:
        if backbone.config._attn_implementation != before:
            backbone.set_attn_implementation(before)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notices are about its own internals. The gate is what judges the trace."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
