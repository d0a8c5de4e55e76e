"""The same training in less time on a CPU: no work on padding, and cheaper dropout. Imports torch."""

import ctypes
import logging
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from taskzoo.pretrained import position_offset

log = logging.getLogger("taskzoo")

_ATTENTION = "taskzoo_unpadded"
_SCORES_AT_ONCE = 2**15
"""Of one head. With twelve heads, a group's attention scores stay in a core's cache."""
_PLAIN = {"input_ids", "attention_mask", "token_type_ids", "return_dict"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_read: ContextVar[Tensor | None] = ContextVar("taskzoo_read", default=None)


@contextmanager
def quickened(module: nn.Module) -> Iterator[None]:
    """Inside the block, the transformers backbones in `module` skip padding, and give zeros in its place."""
    with ExitStack() as stack:
        for backbone in {x.base_model for x in module.modules() if isinstance(x, transformers.PreTrainedModel)}:
            if can_unpad(backbone):
                stack.enter_context(_replaced(backbone, partial(_unpadded, backbone, backbone.forward)))
        for each in module.modules():
            if type(each) is nn.Dropout:
                stack.enter_context(_replaced(each, partial(_module_dropout, each)))
        stack.enter_context(_memory_kept())
        yield


def hidden_at(backbone: Any, batch: Mapping[str, Tensor], chosen: Tensor) -> Tensor:
    """(chosen tokens, width): the last hidden states where `chosen`, which is (items, tokens), is set.

    Once the last layer has attended, no token affects another, so a quickened backbone skips the others' products.
    """
    token = _read.set(chosen)
    try:
        hidden: Tensor = backbone(**batch)[0]
    finally:
        _read.reset(token)
    return hidden[chosen]


def can_unpad(backbone: Any) -> bool:
    """Whether a backbone gives the same numbers for rows laid end to end. It is tried, not looked up."""
    config = backbone.config
    sliding = getattr(config, "sliding_window", None) or "sliding_attention" in (
        getattr(config, "layer_types", None) or ()
    )
    if backbone.device.type != "cpu" or sliding or getattr(config, "add_cross_attention", False):
        return False
    mask = (torch.arange(5) < torch.tensor([[3], [5], [4]])).long()
    batch = {"input_ids": torch.arange(5, 20).view(3, 5), "attention_mask": mask}
    training = {each: each.training for each in backbone.modules()}
    try:
        with torch.no_grad():
            expected = backbone.eval()(**batch)[0]
            quick = partial(_unpadded, backbone, backbone.forward)
            trials = (mask.bool(), (mask * batch["input_ids"] % 2).bool())
            return all(torch.allclose(hidden_at(quick, batch, x), expected[x], 1e-3, 1e-3) for x in trials)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        log.debug("%s is trained with its padding: %s", type(backbone).__name__, error)
        return False
    finally:
        for each, flag in training.items():
            each.training = flag


def dropout(values: Tensor, share: float) -> Tensor:
    """PyTorch draws a double for each value, on one core. This draws 16 bits, seeded from PyTorch's generator."""
    if values.device.type != "cpu" or not 0 < share < 0.99:
        return nn.functional.dropout(values, share)
    size, dropped = values.numel(), round(share * 2**16)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(size // 4 + 1).view(np.uint16)[:size]
    scales = np.multiply(bits >= dropped, np.float32(2**16 / (2**16 - dropped)), dtype=np.float32)
    return (values * torch.from_numpy(scales).view(values.shape)).to(values.dtype)


@dataclass(frozen=True)
class _Groups:
    """For attention alone, rows of like length are padded to a group's longest."""

    padded: Tensor
    """(all groups' places,): the token at each. A padding place repeats its row's last."""
    tokens: Tensor
    """(tokens,): the place of each."""
    masks: list[Tensor]
    """For each group, (rows, 1, 1, length) to add to its scores."""

    @classmethod
    def of(cls, lengths: Tensor) -> "_Groups":
        starts, order = lengths.cumsum(0) - lengths, lengths.argsort(descending=True, stable=True)
        indexes, real, masks = [], [], []
        while len(order):
            longest = int(lengths[order[0]])
            rows, order = order.tensor_split([max(1, _SCORES_AT_ONCE // longest**2)])
            places, sizes = torch.arange(longest), lengths[rows, None]
            indexes.append((starts[rows, None] + places.minimum(sizes - 1)).flatten())
            real.append((places < sizes).flatten())
            masks.append(torch.where(places < sizes, 0.0, -torch.inf)[:, None, None])
        padded, kept = torch.cat(indexes), torch.cat(real).nonzero()[:, 0]
        return cls(padded, kept[padded[kept].argsort()], masks)

    def split(self, states: Tensor) -> list[Tensor]:
        """(1, heads, tokens, width) to each group's (rows, heads, length, width)."""
        shapes = [(mask.shape[0], mask.shape[-1]) for mask in self.masks]
        parts = states.squeeze(0).transpose(0, 1).index_select(0, self.padded).split([a * b for a, b in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _: None,
    *,
    row_groups: _Groups,
    attended: Callable[[], None],
    **settings: Any,
) -> tuple[Tensor, None]:
    if any(settings.get(name) is not None for name in ("softcap", "s_aux", "position_bias", "sliding_window")):
        raise ValueError("its attention is not plain")
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    query = query * (settings.get("scaling") or query.shape[-1] ** -0.5)
    outputs = []
    for q, k, v, mask in zip(*map(row_groups.split, (query, key, value)), row_groups.masks, strict=True):
        scores = q @ k.mT
        if module.is_causal:  # which hides the padding too, as it comes last
            scores = scores.add_(torch.full(scores.shape[-2:], -torch.inf).triu_(1))
        elif len(mask) > 1:
            scores = scores.add_(mask)
        weights = dropout(scores.softmax(-1), settings.get("dropout", 0.0))
        outputs.append((weights @ v).transpose(1, 2).flatten(0, 1))
    attended()
    return torch.cat(outputs).index_select(0, row_groups.tokens)[None], None


transformers.AttentionInterface.register(_ATTENTION, _attend)


def _unpadded(backbone: Any, forward: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """A call with a batch padded on the right, and nothing else, runs as one row. Any other goes through as it is."""
    given = {name: x for name, x in keywords.items() if x is not None and (x is not False or name == "return_dict")}
    given |= dict(zip(("input_ids",), args, strict=False))
    mask = given.get("attention_mask")
    if len(args) > 1 or not {"input_ids", "attention_mask"} <= given.keys() <= _PLAIN or mask is None or mask.ndim != 2:
        return forward(*args, **keywords)
    lengths, width = mask.sum(1).long(), mask.shape[1]
    if not (lengths.all() and mask.bool().equal(torch.arange(width) < lengths[:, None])):
        return forward(*args, **keywords)
    real = mask.flatten().nonzero()[:, 0]
    flat = {name: given[name].flatten()[real][None] for name in ("input_ids", "token_type_ids") if name in given}
    config, usual = backbone.config, backbone.config._attn_implementation
    chosen, layers = _read.get(), count(1)

    def attended() -> None:
        if chosen is not None and next(layers) == config.num_hidden_layers:
            places = chosen.flatten()[real].nonzero()[:, 0]
            for each in backbone.modules():
                if type(each) is nn.Linear:
                    stack.enter_context(_replaced(each, partial(_only_at, each.forward, places, len(real))))

    with ExitStack() as stack:
        stack.callback(setattr, config, "_attn_implementation", usual)
        config._attn_implementation = _ATTENTION
        output = forward(
            **flat,
            position_ids=(real % width + position_offset(backbone))[None],
            row_groups=_Groups.of(lengths),
            attended=attended,
            **({"use_cache": False} if hasattr(config, "use_cache") else {}),
        )
    hidden = output.last_hidden_state.squeeze(0)
    if len(hidden) < mask.numel():
        hidden = hidden.new_zeros(mask.numel(), hidden.shape[1]).index_copy_(0, real, hidden)
    output.last_hidden_state = hidden.unflatten(0, mask.shape)
    if getattr(output, "pooler_output", None) is not None:
        output.pooler_output = backbone.pooler(output.last_hidden_state)
    return output if given.get("return_dict", True) else output.to_tuple()


def _only_at(linear: Callable[[Tensor], Tensor], places: Tensor, tokens: int, values: Tensor) -> Tensor:
    """Of (1, tokens, width), the product at some places and zeros elsewhere. A pooler's input goes through whole."""
    if values.shape[:-1] != (1, tokens):
        return linear(values)
    some = linear(values.index_select(1, places))
    return some.new_zeros(1, tokens, some.shape[-1]).index_copy_(1, places, some)


def _module_dropout(module: nn.Dropout, values: Tensor) -> Tensor:
    return dropout(values, module.p) if module.training else values


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        if own is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = own


@contextmanager
def _memory_kept() -> Iterator[None]:
    """glibc hands each large tensor back to the system, and the next step pays a fault for every page of it."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:  # to where glibc's own tuning ends up, as any call turns that off
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
