"""CUDA graphs of a packed backbone: one launch a batch, in place of hundreds."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from taskzoo_serving.cuda_layouts import BUCKETS, Packed

# PyTorch allows a process one capture at a time.
_CAPTURING = threading.Lock()


class _HostWatch(TorchDispatchMode):
    """Notes operators that a graph cannot hold: those that read values on the host or copy from it."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        flat = [x for each in (*args, result) for x in (each if isinstance(each, list | tuple) else [each])]
        tensors = [each for each in flat if isinstance(each, Tensor)]
        if func is torch.ops.aten.index.Tensor:  # tagged as dynamic, which it is only with a mask
            reads = any(each.dtype == torch.bool for each in tensors[1:-1])
        else:
            reads = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if reads or len({each.device for each in tensors if each.dim()}) > 1:
            self.found.append(str(func))
        return result


def host_operators(layout: Packed) -> list[str]:
    """What stands in the way of capture. A failed capture leaves PyTorch's allocator broken, so ask first."""
    feed = layout.blank(BUCKETS[0]).to(layout.device)
    with torch.no_grad(), _HostWatch() as watch:
        layout.forward(feed)
    return list(dict.fromkeys(watch.found))


def capture(layout: Packed) -> dict[int, Callable[[Tensor], Tensor]]:
    """`Packed.replays` for every bucket. They share their memory, so run one at a time, on the current stream."""
    replays: dict[int, Callable[[Tensor], Tensor]] = {}
    pool, hidden = torch.cuda.graph_pool_handle(), None
    for tokens in reversed(BUCKETS):  # the smaller ones then fit in the blocks of the largest
        feed = layout.blank(tokens).to(layout.device)
        # A first run loads and compiles kernels, which a capture may not do.
        shape = layout.forward(feed).shape
        hidden = torch.empty(shape, device=layout.device) if hidden is None else hidden
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING:
            # torch.cuda.graph() would also collect garbage and empty the allocator's cache, for every bucket.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                hidden[:tokens].copy_(layout.forward(feed))
            finally:
                graph.capture_end()
        replays[tokens] = partial(_replay, graph, feed, hidden)
    return replays


def _replay(graph: torch.cuda.CUDAGraph, feed: Tensor, hidden: Tensor, staged: Tensor) -> Tensor:
    feed.copy_(staged, non_blocking=True)
    graph.replay()
    return hidden
