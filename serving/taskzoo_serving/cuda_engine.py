"""Runs a checkpoint's encoder on a GPU, in the fastest way that gives its fp32 answers."""

import logging
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext

import numpy as np
import torch

from taskzoo import Engine, Floats, Ints, Network, Rows, TextEncoder, assemble
from taskzoo_serving.cuda_choice import choose, probe_rows, reason, require_close
from taskzoo_serving.cuda_graphs import capture, host_operators
from taskzoo_serving.cuda_layouts import BUCKETS, Layout, Packed
from taskzoo_serving.cuda_modules import compile_layers
from taskzoo_serving.index_check import check_index

log = logging.getLogger("taskzoo")

_LONE_BUCKETS = [tokens for tokens in BUCKETS if tokens <= 512]
_BATCHES_IN_FLIGHT = 3
"""For each caller: enough that the device never waits for the host, and few enough to bound pinned memory."""


class _Queue:
    """Feeds one layout from many threads. They take turns to start a batch, and each waits only for its own."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.stream = torch.cuda.Stream()
        # The weights were copied on the caller's stream.
        self.stream.wait_stream(torch.cuda.current_stream())
        self._turn = threading.Lock()
        # Bulk calls that took turns batch by batch would all end together, and leave the device idle while they all
        # tokenise again. So they go one after another; a call of one batch slips in between.
        self._bulk = threading.Lock()

    def run(self, rows: Rows) -> Floats:
        with closing(self._parts(rows)) as parts:
            return assemble(rows, self.layout.network.axis, parts)

    def _parts(self, rows: Rows) -> Generator[tuple[Ints, Floats], None, None]:
        flying: deque[Iterator[tuple[Ints, Floats]]] = deque()
        with self._bulk if len(rows.tokens["input_ids"]) > BUCKETS[-1] else nullcontext():
            for batch, destination in self.layout.batches(rows):
                if len(flying) == _BATCHES_IN_FLIGHT:
                    yield from flying.popleft()
                if len(destination):
                    flying.append(self._start(batch, destination))
        while flying:
            yield from flying.popleft()

    def _start(self, batch: Rows, destination: Ints) -> Iterator[tuple[Ints, Floats]]:
        with self._turn, self.stream, torch.no_grad():
            parts = [(place, x.to("cpu", non_blocking=True)) for place, x in self.layout.run(batch, destination)]
            done = self.stream.record_event()

        def finish() -> Iterator[tuple[Ints, Floats]]:
            done.synchronize()
            yield from ((place, output.numpy()) for place, output in parts)

        return finish()


def _capturable(layout: Packed) -> tuple[bool, bool]:
    """Whether graphs can hold the backbone, and whether also the head, for a lone row."""
    if blocking := host_operators(layout, layout.forward):
        log.warning("The model runs without CUDA graphs, since it calls %s.", ", ".join(blocking))
        return False, False
    pools = layout.network.axis == "item" and not layout.network.extras
    return True, pools and not host_operators(layout, layout.forward_lone)


class CudaEngine:
    overlap = 4
    """Chunks of one call that run at once, so that some are tokenised while others are on the device."""

    def __init__(self, network: Network, encoder: TextEncoder, fp32: Engine) -> None:
        self._network, self._fp32 = network, fp32
        config = network.backbone.config
        self._table_sizes = {"input_ids": network.backbone.get_input_embeddings().weight.shape[0]}
        if network.token_types and getattr(config, "type_vocab_size", None):
            self._table_sizes["token_type_ids"] = config.type_vocab_size
        self._probe = probe_rows(network, encoder)
        self._check_ids(self._probe)
        self._expected = fp32.run(self._probe)
        self._warming = threading.Lock()
        self._warm = False
        self.mode, self._queue = choose(network, "cuda", self._checked)

    def run(self, rows: Rows) -> Floats:
        self._check_ids(rows)
        if self._queue is None:
            return self._fp32.run(rows)
        output = self._queue.run(rows)
        if np.isfinite(output).all():
            return output
        log.warning("Some input overflowed as %s, so %d rows are run again in fp32.", self.mode, len(rows))
        return self._fp32.run(rows)

    def warm_up(self) -> None:
        """Fuse the layers with torch.compile. Other threads go on with the unfused ones meanwhile."""
        with self._warming:
            if self._warm or self._queue is None or not isinstance(self._queue.layout, Packed):
                return
            self._warm = True
            try:
                with torch.no_grad():
                    layout = Packed(self._network, "cuda", self._queue.layout.backbone.dtype)
                    compile_layers(layout.backbone)
                    self._queue = self._checked(layout, like=self._queue.layout)
                self.mode += ", compiled"
            except Exception as error:  # the compiler's errors share no base class
                log.debug("Compiling failed", exc_info=True)
                log.warning("The model stays uncompiled, since %s.", reason(error))

    def _checked(self, layout: Layout, like: Packed | None = None) -> _Queue:
        """`like` is the same model uncompiled, which has already shown what can be captured."""
        queue = _Queue(layout)
        if isinstance(layout, Packed):
            with torch.cuda.stream(queue.stream):
                if like is None:
                    # Judged before the graphs too, since a full bucket may be more than a model's tables can take.
                    require_close(self._expected, queue.run(self._probe))
                whole, lone = _capturable(layout) if like is None else (bool(like.replays), bool(like.lone_replays))
                if whole:
                    layout.replays = capture(layout, layout.forward, BUCKETS)
                if lone:
                    layout.lone_replays = capture(layout, layout.forward_lone, _LONE_BUCKETS)
                    alone = (self._probe.take(np.array([row]), "item")[0] for row in range(len(self._probe)))
                    require_close(self._expected, np.concatenate(list(map(queue.run, alone))))
        require_close(self._expected, queue.run(self._probe))
        return queue

    def _check_ids(self, rows: Rows) -> None:
        for name, size in self._table_sizes.items():
            check_index(name, int(rows.tokens[name].max()), size)
