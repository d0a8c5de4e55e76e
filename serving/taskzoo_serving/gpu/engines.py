"""The engines `onnxruntime-cuda` and `tensorrt`. On the CPU both run the same graph on ONNX Runtime."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from taskzoo import Axis, DeviceError, Engine, EngineRequest, Floats, Ints, ModelError, Rows, assemble
from taskzoo.padding import like_lengths, padded
from taskzoo_serving.gpu import onnxruntime_backend, tensorrt_backend
from taskzoo_serving.gpu.devices import Cuda, Host, cuda
from taskzoo_serving.gpu.layout import SHORTEST, Layout, round_up
from taskzoo_serving.gpu.onnxruntime_backend import OnnxRuntimeBackend
from taskzoo_serving.gpu.runner import Backend, Runner
from taskzoo_serving.paged_decoder import PagedDecoder
from taskzoo_serving.self_test import self_test

_SMALL_TOKENS = {"cpu": 64, "cuda": 2048}
"""A batch of up to this many tokens takes hardly longer than one row."""
_CPU_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class _Entry:
    extra: str
    backend: Callable[[Path, Layout, Cuda], Backend]
    library: Callable[[], str]

    def __call__(self, request: EngineRequest) -> Engine:
        assert isinstance(request.network, Path)
        folder, layout = request.network, Layout.read(request.network)
        if request.device == "cpu":
            host = Host()
            runner = Runner(
                layout, request.axis, host, partial(OnnxRuntimeBackend, folder, layout, host, request.threads)
            )
        else:
            # The device comes first: without one, creating TensorRT's runtime is a segmentation fault.
            device = cuda(self.extra)
            runner = Runner(layout, request.axis, device, partial(self.backend, folder, layout, device))
        if layout.causal:
            return PagedDecoder(runner, round_up)
        return PaddedEncoder(runner, layout, request.axis, request.device)

    def check(self, device: str) -> str:
        if device == "cpu":
            self_test(self, device)
            return f"the same graph on {onnxruntime_backend.library(device)}, slowly"
        library = self.library()
        try:
            self_test(self, device)
        except DeviceError as error:
            raise DeviceError(f"{library} is installed. {error}") from error
        return f"{library} on {cuda(self.extra).name}"


ONNXRUNTIME = _Entry("gpu", OnnxRuntimeBackend, onnxruntime_backend.library)
TENSORRT = _Entry("tensorrt", tensorrt_backend.TensorRtBackend, tensorrt_backend.library)


class PaddedEncoder:
    def __init__(self, runner: Runner, layout: Layout, axis: Axis, device: str) -> None:
        self._runner, self._layout, self._axis, self._device = runner, layout, axis, device
        self.overlap = 1 if device == "cpu" else 4
        """Chunks of one call that run at once, so that some are tokenised while others are on the device."""

    def run(self, rows: Rows) -> Floats:
        groups = like_lengths(rows.lengths, self._most_items, _SMALL_TOKENS[self._device])
        return assemble(rows, self._axis, (part for members in groups for part in self._parts(rows, members)))

    def _tokens(self, longest: int) -> int:
        if longest > self._layout.max_length:
            raise ModelError(f"A row of {longest} tokens is past this bundle's limit of {self._layout.max_length}.")
        return min(round_up(longest, SHORTEST), self._layout.max_length)

    def _most_items(self, longest: int) -> int:
        most = self._layout.most_items(self._tokens(longest))
        return min(most, round_up(_CPU_BATCH_TOKENS // longest, 1)) if self._device == "cpu" else most

    def _parts(self, whole: Rows, members: Ints) -> Iterator[tuple[Ints, Floats]]:
        rows, destination = whole.take(members, self._axis)
        most = self._layout.max_positions
        if self._axis == "position" and len(destination) > most and len(members) > 1:
            for half in np.array_split(members, 2):
                yield from self._parts(whole, half)
            return
        tokens = self._tokens(int(rows.lengths.max()))
        feed, index = padded(rows, min(round_up(len(rows), 1), self._layout.most_items(tokens)), tokens)
        if self._axis != "position":
            output = self._runner.run(feed)
            yield destination, output[: len(rows)] if self._axis == "item" else output[index]
            return
        for first in range(0, len(destination), most):
            chosen = index[rows.positions][first : first + most]
            # One size serves for up to a position a row.
            size = min(round_up(len(chosen), len(feed["input_ids"])), most)
            output = self._runner.run({**feed, "positions": np.pad(chosen, (0, size - len(chosen)))})
            yield destination[first : first + most], output[: len(chosen)]
