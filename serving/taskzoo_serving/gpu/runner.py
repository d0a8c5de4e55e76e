"""Runs a graph on buffers that are allocated once: one copy in, one launch, one copy out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from taskzoo import Axis, DeviceError, Floats, Ints
from taskzoo_serving.gpu.devices import Device, Launch, Memory
from taskzoo_serving.gpu.layout import Layout, Sizes
from taskzoo_serving.index_check import check_index
from taskzoo_serving.paged_decoder import Move

GRAPH_TOKENS = 4096
"""In a larger run, launching the kernels one by one costs nothing beside their work."""
MAX_GRAPHS = 128
_ALIGNMENT = 256


class Backend(Protocol):
    def bind(self, sizes: Sizes, addresses: Mapping[str, int], record: bool) -> Launch:
        """What starts the graph on tensors of these sizes at these addresses; with `record`, as a CUDA graph."""


@dataclass
class _Call:
    """One shape's place in the buffers."""

    inputs: dict[str, NDArray[Any]]
    input_bytes: int
    output: Floats
    addresses: dict[str, int]
    launch: Launch | None = None
    recorded: bool = False


class Runner:
    """Safe to call from many threads. For a causal graph it is a `PooledGraph`."""

    def __init__(self, layout: Layout, axis: Axis, device: Device, open_backend: Callable[[], Backend]) -> None:
        self._layout, self._axis, self._device = layout, axis, device
        self.max_batch = layout.most_items(1)
        self._fed = {name: tensor for name, tensor in layout.inputs.items() if name != "cache"}
        self._calls: dict[tuple[int, ...], _Call] = {}
        self._cache: Memory | None = None
        self._cache_sizes: dict[str, int] = {}
        device.do(partial(self._start, open_backend))

    def __del__(self) -> None:
        things = dict(vars(self))
        vars(self).clear()
        things["_device"].discard(things)

    def run(self, feed: Mapping[str, Ints], moves: Sequence[Move] = ()) -> Floats:
        for name, size in self._layout.table_sizes.items():
            check_index(name, int(feed[name].max()), size)
        return self._device.do(partial(self._run, feed, moves))

    def grow(self, places: int) -> None:
        rows = places * self._layout.rows_per_place
        if rows > self._layout.max_cache_rows:
            raise DeviceError(f"The cache cannot grow to {places} tokens. Run fewer or shorter sequences at once.")
        self._device.do(partial(self._grow, {"cache_rows": rows}))

    def copy(self, moves: Sequence[Move]) -> None:
        assert self._cache is not None
        self._device.do(partial(self._move, self._cache, moves))

    def _start(self, open_backend: Callable[[], Backend]) -> None:
        self._backend = open_backend()
        largest = [self._with_outputs(profile.most) for profile in self._layout.profiles]
        allocate, outputs = self._device.allocate, self._layout.outputs
        self._inputs = allocate(max(self._offsets(sizes)[-1] for sizes in largest))
        self._outputs = {name: allocate(max(map(tensor.size_bytes, largest))) for name, tensor in outputs.items()}
        self._staged_inputs = allocate(self._inputs.size_bytes, on_host=True)
        self._staged_output = allocate(self._outputs["output"].size_bytes, on_host=True)

    def _run(self, feed: Mapping[str, Ints], moves: Sequence[Move]) -> Floats:
        fed = {str(x): y for name, t in self._fed.items() for x, y in zip(t.shape, feed[name].shape, strict=True)}
        key, sizes = tuple(fed.values()), self._with_outputs(fed | self._cache_sizes)
        if key not in self._calls:
            self._calls[key] = self._place(sizes)
        call, device = self._calls[key], self._device
        for name, staged in call.inputs.items():
            staged[...] = feed[name]
        device.copy(self._inputs.address, self._staged_inputs.address, call.input_bytes)
        if call.launch is None:  # only now, since recording runs the graph, which needs real inputs
            room = sum(each.recorded for each in self._calls.values()) < MAX_GRAPHS
            call.recorded = device.graphs and room and sizes["items"] * sizes["tokens"] <= GRAPH_TOKENS
            call.launch = self._backend.bind(sizes, call.addresses, call.recorded)
        call.launch()
        device.copy(self._staged_output.address, self._outputs["output"].address, call.output.nbytes)
        device.wait()
        if moves:  # these overlap with the caller's work on the logits
            self._move(self._outputs["added"], moves)
        return call.output.copy()

    def _place(self, sizes: Sizes) -> _Call:
        self._layout.profile_of(sizes)  # refuses what the buffers could not hold
        *offsets, end = self._offsets(sizes)
        staged, output = self._staged_inputs.on_host(), self._layout.outputs["output"]
        addresses = {name: memory.address for name, memory in self._outputs.items()}
        addresses |= {"cache": self._cache.address} if self._cache else {}
        inputs = {}
        for (name, tensor), offset in zip(self._fed.items(), offsets, strict=True):
            inputs[name] = np.ndarray(tensor.sized(sizes), tensor.dtype, staged, offset)
            addresses[name] = self._inputs.address + offset
        return _Call(inputs, end, np.ndarray(output.sized(sizes), np.float32, self._staged_output.on_host()), addresses)

    def _offsets(self, sizes: Sizes) -> list[int]:
        """Where each input begins, and where the last one ends."""
        offsets = [0]
        for tensor in self._fed.values():
            offsets.append(offsets[-1] + -(-tensor.size_bytes(sizes) // _ALIGNMENT) * _ALIGNMENT)
        return offsets

    def _with_outputs(self, sizes: Sizes) -> Sizes:
        if self._axis == "position":
            return {**sizes, "outputs": sizes["positions"]}
        return {**sizes, "outputs": sizes["items"] * (sizes["tokens"] if self._axis == "token" else 1)}

    def _grow(self, sizes: dict[str, int]) -> None:
        cache = self._device.allocate(self._layout.inputs["cache"].size_bytes(sizes))
        self._device.zero(cache.address, cache.size_bytes)
        if self._cache:
            self._device.copy(cache.address, self._cache.address, self._cache.size_bytes)
        self._device.wait()
        # Every launch holds the old address.
        self._calls, self._cache, self._cache_sizes = {}, cache, sizes

    def _move(self, sources: Memory, moves: Sequence[Move]) -> None:
        assert self._cache is not None
        step = self._layout.outputs["added"].size_bytes({"items": 1, "tokens": 1})
        for place, source, size in moves:
            self._device.copy(self._cache.address + place * step, sources.address + source * step, size * step)
