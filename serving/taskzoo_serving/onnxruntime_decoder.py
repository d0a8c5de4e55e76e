"""Continues sequences with a bundle's graph, on ONNX Runtime's CPU provider."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from taskzoo import Decoder, EngineRequest, Feed, Floats, HostLogits, Logits
from taskzoo_serving.huge_pages import huge_pages
from taskzoo_serving.kv_cache import KvCache
from taskzoo_serving.onnxruntime_engine import StoredGraph

_PAST, _PRESENT = "past.", "present."
_MAX_CALLS = 64


class OnnxRuntimeDecoder(Decoder):
    """Feeds of one token share a run of the graph. Attention takes longer ones a sequence at a time."""

    def __init__(self, request: EngineRequest) -> None:
        super().__init__()
        self._graph = StoredGraph(request)
        with huge_pages():
            self._session = self._graph.session(request.threads)
        inputs = self._session.get_inputs()
        self._cache = KvCache([(each.shape[1], each.shape[3]) for each in inputs if each.name.startswith(_PAST)])
        self._calls: dict[tuple[int, int, int, int], _Call] = {}
        self._bound = self._cache.arrays

    def open(self, capacity: int) -> int:
        return self._cache.open(capacity)

    def fork(self, sequence: int, length: int, capacity: int) -> int:
        return self._cache.fork(sequence, length, capacity)

    def truncate(self, sequence: int, length: int) -> None:
        self._cache.lengths[sequence] = length

    def close(self, sequence: int) -> None:
        self._cache.close(sequence)

    def step(self, feeds: Sequence[Feed]) -> Logits:
        single = [feed for feed in feeds if len(feed.tokens) == 1]
        parts: dict[int, Floats] = {}
        for group in ([single] if single else []) + [[feed] for feed in feeds if len(feed.tokens) > 1]:
            # The graph gives at least one row for each sequence.
            wanted = max(1, group[0].logits)
            logits = self._run(group, wanted)
            if len(group) == len(feeds) and all(feed.logits for feed in feeds):
                return HostLogits(logits)
            parts |= {feed.sequence: logits[n * wanted :][: feed.logits] for n, feed in enumerate(group)}
        return HostLogits(np.concatenate([parts[feed.sequence] for feed in feeds]))

    def _run(self, feeds: Sequence[Feed], wanted: int) -> Floats:
        """The last `wanted` rows of logits for each of some feeds of equal length."""
        cache, size = self._cache, len(feeds[0].tokens)
        first = cache.gather([feed.sequence for feed in feeds])
        if self._bound is not cache.arrays or len(self._calls) > _MAX_CALLS:
            self._bound, self._calls = cache.arrays, {}
        key = (first, len(feeds), size, wanted)
        if (call := self._calls.get(key)) is None:
            call = self._calls[key] = _Call(self._session, cache.arrays, *key)
        longest = 0
        for index, feed in enumerate(feeds):
            row, held = cache.slots[feed.sequence] - first, cache.lengths[feed.sequence]
            call.input_ids[row] = feed.tokens
            call.position_ids[row] = range(held, held + size)
            call.last_places[row] = held + size - 1
            call.positions[index * wanted : (index + 1) * wanted] = range((row + 1) * size - wanted, (row + 1) * size)
            longest = max(longest, held + size)
        call.longest[()] = longest
        logits = call.run()
        for feed in feeds:
            cache.lengths[feed.sequence] += size
        return logits


class _Call:
    """The graph bound to some slots of the cache and to inputs of one shape, which each step overwrites."""

    def __init__(self, session: Any, arrays: Sequence[Floats], first: int, items: int, size: int, wanted: int) -> None:
        self.input_ids, self.position_ids = np.zeros((2, items, size), np.int64)
        self.last_places, self.longest = np.zeros(items, np.int32), np.zeros((), np.int32)
        self.positions = np.zeros(items * wanted, np.int64)
        self._session, self._binding = session, session.io_binding()
        self._shape = (items * wanted, session.get_outputs()[0].shape[1])
        for name in (each.name for each in session.get_inputs()):
            number = name.removeprefix(_PAST)
            array = getattr(self, name) if number == name else arrays[int(number)][first : first + items]
            where = ("cpu", 0, array.dtype, array.shape, array.ctypes.data)
            self._binding.bind_input(name, *where)
            if number != name:  # given one buffer for both, attention only appends to it
                self._binding.bind_output(_PRESENT + number, *where)

    def run(self) -> Floats:
        logits = np.empty(self._shape, np.float32)
        self._binding.bind_output("output", "cpu", 0, np.float32, self._shape, logits.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return logits
