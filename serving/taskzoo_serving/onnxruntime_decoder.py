"""Continues sequences with a bundle's graph, on ONNX Runtime's CPU provider."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from taskzoo import Decoder, EngineRequest, Feed, Floats, HostLogits, Logits
from taskzoo_serving.huge_pages import make_huge, noting_pages
from taskzoo_serving.kv_cache import KvCache
from taskzoo_serving.onnxruntime_engine import StoredGraph, check

_PAST, _PRESENT = "past.", "present."
_MAX_CALLS = 64
_MIN_ROWS_APART = 3
"""From this many sequences a thread, a step is faster if each thread takes its own through the whole graph."""
_MAX_BYTES_APART = 600 << 20
"""That needs a second copy of the weights. A larger model's products also leave less time between them to win."""
_SHORT_JOB_S = 1.0
"""The copy, and huge pages, take longer to make than they would save in a job of this length."""


class OnnxRuntimeDecoder(Decoder):
    """Feeds of one token share a run of the graph. Attention takes longer ones a sequence at a time.

    One run has all the threads, which meet at every product and idle between them. With enough work, each thread
    makes its own runs instead.
    """

    check = staticmethod(check)

    def __init__(self, request: EngineRequest) -> None:
        super().__init__()
        self._graph, self._threads = StoredGraph(request), request.threads
        self._small_pages: set[int] = set()
        with noting_pages(self._small_pages):
            self._together = self._graph.session(self._threads)
        self._apart: Any = None
        self._may_part = self._threads > 1 and self._graph.size_bytes <= _MAX_BYTES_APART
        self._busy_s = self._partable_s = 0.0
        self._workers = ThreadPoolExecutor(max(1, self._threads - 1), "taskzoo-decoder")
        inputs = self._together.get_inputs()
        self._cache = KvCache([(each.shape[1], each.shape[3]) for each in inputs if each.name.startswith(_PAST)])
        self._calls: dict[tuple[Any, int, int, int, int], _Call] = {}
        self._bound = self._cache.arrays

    def warm_up(self) -> None:
        """Make now what a busy step would wait for."""
        if self._may_part and self._apart is None:
            with noting_pages(self._small_pages):
                self._apart = self._graph.session(1)
        make_huge(self._small_pages)

    def open(self, capacity: int) -> int:
        return self._cache.open(capacity)

    def fork(self, sequence: int, length: int, capacity: int) -> int:
        return self._cache.fork(sequence, length, capacity)

    def truncate(self, sequence: int, length: int) -> None:
        self._cache.lengths[sequence] = length

    def close(self, sequence: int) -> None:
        self._cache.close(sequence)

    def step(self, feeds: Sequence[Feed]) -> Logits:
        cache, threads = self._cache, self._threads
        if self._bound is not cache.arrays or len(self._calls) > _MAX_CALLS:
            self._bound, self._calls = cache.arrays, {}
        if self._partable_s > _SHORT_JOB_S:
            self.warm_up()
        elif self._busy_s > _SHORT_JOB_S:
            make_huge(self._small_pages)
        rows: dict[int, Floats] = {}
        if short := [feed for feed in feeds if len(feed.tokens) == 1]:
            cache.gather([feed.sequence for feed in short])
            short.sort(key=lambda feed: cache.slots[feed.sequence])
            partable = len(short) >= _MIN_ROWS_APART * threads
            parts = threads if partable and self._apart else 1
            groups = [short[len(short) * part // parts : len(short) * (part + 1) // parts] for part in range(parts)]
            self._run(groups, partable, rows)
        if long := sorted((feed for feed in feeds if len(feed.tokens) > 1), key=lambda feed: -len(feed.tokens)):
            sizes = [len(feed.tokens) for feed in long]
            self._run([[feed] for feed in long], sum(sizes[::threads]) * threads <= 1.2 * sum(sizes), rows)
        return HostLogits([row for feed in feeds for row in rows[feed.sequence][: feed.logits]])

    def _run(self, groups: Sequence[Sequence[Feed]], partable: bool, rows: dict[int, Floats]) -> None:
        """Each group is feeds of equal length, in adjacent slots and in their order."""

        def run_all(calls: Sequence[tuple[_Call, Sequence[Feed]]]) -> None:
            for call, group in calls:
                rows.update(zip((feed.sequence for feed in group), call.run(group, self._cache.lengths), strict=True))

        session = self._apart if partable and self._apart else self._together
        calls = [(self._call(session, group), group) for group in groups]
        if session is self._together:
            start = time.perf_counter()
            run_all(calls)
            seconds = time.perf_counter() - start
            self._busy_s, self._partable_s = self._busy_s + seconds, self._partable_s + partable * seconds
            return
        others = [self._workers.submit(run_all, calls[part :: self._threads]) for part in range(1, self._threads)]
        try:
            run_all(calls[:: self._threads])
        finally:
            wait(others)  # they write to the cache
        for each in others:
            each.result()

    def _call(self, session: Any, group: Sequence[Feed]) -> "_Call":
        # The graph gives at least one row of logits for each sequence.
        sequence, tokens, wanted = group[0]
        key = (session, self._cache.slots[sequence], len(group), len(tokens), max(1, wanted))
        if key not in self._calls:
            self._calls[key] = _Call(self._cache.arrays, *key)
        return self._calls[key]


class _Call:
    """The graph bound to some slots of the cache and to inputs of one shape, which each step overwrites."""

    def __init__(self, arrays: Sequence[Floats], session: Any, first: int, items: int, size: int, wanted: int) -> None:
        self._places = np.arange(size)
        self.input_ids, self.position_ids = np.zeros((2, items, size), np.int64)
        self.last_places, self.longest = np.zeros(items, np.int32), np.zeros((), np.int32)
        self.positions = np.arange(items * size, dtype=np.int64).reshape(items, size)[:, -wanted:].flatten()
        self._session, self._binding = session, session.io_binding()
        self._shape = (items, wanted, session.get_outputs()[0].shape[1])
        for name in (each.name for each in session.get_inputs()):
            number = name.removeprefix(_PAST)
            array = getattr(self, name) if number == name else arrays[int(number)][first : first + items]
            where = ("cpu", 0, array.dtype, array.shape, array.ctypes.data)
            self._binding.bind_input(name, *where)
            if number != name:  # given one buffer for both, attention only appends to it
                self._binding.bind_output(_PRESENT + number, *where)

    def run(self, feeds: Sequence[Feed], lengths: dict[int, int]) -> Floats:
        """(items, wanted, vocabulary). `lengths` are brought up to date."""
        longest = 0
        for row, (sequence, tokens, _) in enumerate(feeds):
            self.input_ids[row], self.position_ids[row] = tokens, self._places + lengths[sequence]
            lengths[sequence] += len(tokens)
            self.last_places[row], longest = lengths[sequence] - 1, max(longest, lengths[sequence])
        self.longest[()] = longest
        logits = np.empty(self._shape, np.float32)
        flat = (len(self.positions), self._shape[2])
        self._binding.bind_output("output", "cpu", 0, np.float32, flat, logits.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return logits
