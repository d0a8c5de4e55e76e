"""CUDA graphs of a packed backbone: one launch a batch, in place of hundreds."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from taskzoo_serving.cuda_layouts import BUCKETS, Packed

Step = Callable[[Tensor], Tensor]

# PyTorch allows a process one capture at a time.
_CAPTURING = threading.Lock()


class _HostWatch(TorchDispatchMode):
    """Notes operators that a graph cannot hold: those that read values on the host or copy from it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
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


def host_operators(layout: Packed, forward: Step) -> list[str]:
    """What stands in the way of capture. A failed capture leaves PyTorch's allocator broken, so ask first."""
    feed = layout.blank(BUCKETS[0]).to(layout.device)
    with torch.no_grad(), _HostWatch() as watch:
        forward(feed)
    return list(dict.fromkeys(watch.found))


def capture(layout: Packed, forward: Step, buckets: Sequence[int]) -> dict[int, Step]:
    """A stand-in for `forward` at each size. They share their memory, so run one at a time, on the current stream."""
    replays: dict[int, Step] = {}
    pool, output = torch.cuda.graph_pool_handle(), None
    for tokens in reversed(buckets):  # the smaller ones then fit in the blocks of the largest
        feed = layout.blank(tokens).to(layout.device)
        # A first run loads and compiles kernels, which a capture may not do.
        shape = forward(feed).shape
        output = torch.empty(shape, device=layout.device) if output is None else output
        graph = torch.cuda.CUDAGraph()
        with _capturing(graph, pool):
            output[: shape[0]].copy_(forward(feed))
        replays[tokens] = partial(_replay, graph, feed, output)
    return replays


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """As torch.cuda.graph(), but without its wait for the whole device and its emptying of the allocator's cache."""
    with _CAPTURING, ExitStack() as undo:
        if gc.isenabled():  # freeing a dead model's graphs would break the capture
            gc.disable()
            undo.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        undo.callback(graph.capture_end)
        yield


def _replay(graph: torch.cuda.CUDAGraph, feed: Tensor, output: Tensor, staged: Tensor) -> Tensor:
    feed.copy_(staged, non_blocking=True)
    graph.replay()
    return output
