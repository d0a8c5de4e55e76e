"""Runs a bundle's graph on ONNX Runtime's CPU provider."""

import mmap
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from taskzoo import (
    Batch,
    BundleError,
    DeviceError,
    EngineRequest,
    Floats,
    Ints,
    Rows,
    assemble,
    equal_length_batches,
    needs_extra,
)
from taskzoo.bundle import GRAPH, WEIGHTS, damaged
from taskzoo_serving.onnxruntime_session import session_options

with needs_extra("cpu", "Running an ONNX bundle"):
    import onnxruntime as ort

MAX_BATCH_TOKENS = 256
"""Products are at full speed from about 100 rows, and larger batches push activations out of the cache."""
_TOKENS_BEFORE_APART = 1024
"""Workers need a second session. Whatever the model's size, it takes as long to make as it saves on this many."""
_SHARED_EFFICIENCY = 0.85
"""Of threads that share one batch, against threads that have one each."""
_TINY_BYTES, _TINY_TOKENS = 8 << 20, 64
"""Under both of these, a batch's products are over before a second thread can help."""


def check(device: str) -> str:
    if device != "cpu":
        raise DeviceError(
            "A bundle of the target 'onnx' runs on the CPU only. Use --device cpu, or export with --target onnx-cuda "
            "or --target tensorrt."
        )
    return f"ONNX Runtime {ort.__version__}"


class StoredGraph:
    """A bundle's graph and weights, from which sessions are made."""

    def __init__(self, request: EngineRequest) -> None:
        check(request.device)
        assert isinstance(request.network, Path)
        self._folder = request.network
        # Held open, so that a session made later gets these weights even if the bundle was replaced meanwhile,
        # and so that the graph cannot name any other file. Pages that no input touches are never read.
        try:
            self._graph = (self._folder / GRAPH).read_bytes()
            with (self._folder / WEIGHTS).open("rb") as file:
                self._weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise damaged(self._folder, f"its graph or its weights cannot be read ({error})") from error
        self.size_bytes = len(self._weights)

    def session(self, threads: int) -> Any:
        options = session_options(ort, threads)
        # The target has fused what is worth fusing. The runtime's own fusions cost start-up time, and one of
        # them (SkipLayerNormalization) is ten times slower than the operators that it replaces.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.prepack.enable_parallel", "1")
        # Tensors of subgraphs and attributes are not looked up in the weights below, but in the current folder.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        options.add_external_initializers_from_files_in_memory([WEIGHTS], [self._weights], [len(self._weights)])
        try:
            session = ort.InferenceSession(self._graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise BundleError(
                f"ONNX Runtime {ort.__version__} cannot load {self._folder / GRAPH} ({error}). "
                "Upgrade it, or export the bundle again."
            ) from error
        if hasattr(mmap, "MADV_DONTNEED"):
            # The session has packed its own copy of the products' weights.
            self._weights.madvise(mmap.MADV_DONTNEED)
        return session


class OnnxRuntimeEngine:
    """Gives a lone batch all the threads. Many batches run apart, on one single-threaded worker a core."""

    check = staticmethod(check)

    def __init__(self, request: EngineRequest) -> None:
        self._stored = StoredGraph(request)
        self._axis, self._threads = request.axis, request.threads
        self._sessions: dict[int, Any] = {}
        self._creating = threading.Lock()
        self._callers: set[object] = set()
        self._partable_tokens = 0
        self._workers = ThreadPoolExecutor(self._threads, "taskzoo-onnx")
        self._inputs = [each.name for each in self._session(self._threads).get_inputs()]

    def run(self, rows: Rows) -> Floats:
        caller = object()
        self._callers.add(caller)
        try:
            alone = len(self._callers) == 1
            if alone and len(rows) == 1:  # batching would add a tenth to the time of one sentence
                tiny = self._stored.size_bytes < _TINY_BYTES and rows.lengths[0] < _TINY_TOKENS
                return self._run_whole(rows, 1 if tiny else self._threads)
            batches = list(equal_length_batches(rows, self._axis, MAX_BATCH_TOKENS))
            if not alone:  # closing map's iterator cancels the batches not yet begun
                return assemble(rows, self._axis, self._workers.map(self._run, batches))
            if self._worth_parting([batch.feed["input_ids"].size for batch in batches]):
                return assemble(rows, self._axis, self._run_apart(iter(batches)))
            return assemble(rows, self._axis, (self._run(batch, self._threads) for batch in batches))
        finally:
            self._callers.remove(caller)

    def run_on_one_core(self, rows: Rows) -> Floats:
        """`run`, on the calling thread alone."""
        longest = rows.lengths.max()
        if rows.lengths.min() == longest and len(rows) * longest <= max(MAX_BATCH_TOKENS, longest):
            return self._run_whole(rows, 1)
        return assemble(rows, self._axis, map(self._run, equal_length_batches(rows, self._axis, MAX_BATCH_TOKENS)))

    def warm_up(self) -> None:
        self._session(1)

    def _worth_parting(self, sizes: Sequence[int]) -> bool:
        """`sizes` are the batches' tokens. Workers would all wait for the largest."""
        if max(sizes) * self._threads * _SHARED_EFFICIENCY > sum(sizes):
            return False
        self._partable_tokens += sum(sizes)
        return 1 in self._sessions or self._partable_tokens >= _TOKENS_BEFORE_APART

    def _run_apart(self, batches: Iterator[Batch]) -> Iterator[tuple[Ints, Floats]]:
        """The caller is one of the workers, so no thread has to be woken for each batch."""
        done: deque[tuple[Ints, Floats]] = deque()

        def stop(*_: object) -> None:
            """Leaves nothing to begin, so that Ctrl-C, or an error on any thread, ends the work at once."""
            deque(batches, 0)

        others = [self._workers.submit(done.extend, map(self._run, batches)) for _ in range(self._threads - 1)]
        try:
            for each in others:
                each.add_done_callback(stop)
            for batch in batches:
                yield self._run(batch)
                while done:
                    yield done.popleft()
        finally:
            stop()
        for each in others:
            each.result()
        yield from done

    def _run_whole(self, rows: Rows, threads: int) -> Floats:
        """Rows of equal length, as one batch."""
        feed = {name: values.reshape(len(rows), -1) for name, values in rows.tokens.items()}
        return self._forward({**feed, "positions": rows.positions}, threads)

    def _run(self, batch: Batch, threads: int = 1) -> tuple[Ints, Floats]:
        return batch.destination, self._forward(batch.feed, threads)

    def _forward(self, feed: Mapping[str, Ints | None], threads: int) -> Floats:
        output: Floats = self._session(threads).run(["output"], {name: feed[name] for name in self._inputs})[0]
        return output

    def _session(self, threads: int) -> Any:
        with self._creating:
            if threads not in self._sessions:
                self._sessions[threads] = self._stored.session(threads)
            return self._sessions[threads]
