"""Runs a graph in Optimum's layout: an `onnx-portable` bundle, or an encoder that Optimum itself exported."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo import Engine, EngineRequest, Floats, Ints, ModelError, Rows, assemble
from taskzoo.bundle import GRAPH
from taskzoo.padding import padded, within_tokens
from taskzoo_serving.onnxruntime_session import open_session, reporting, runtime
from taskzoo_serving.paged_decoder import Move, PagedDecoder
from taskzoo_serving.self_test import self_test

_PAST = "past_key_values."
_OUTPUTS = (("output",), ("start_logits", "end_logits"), ("logits",), ("last_hidden_state",), ("token_embeddings",))
"""The first of these that a graph has is the network's output."""
_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}
_SMALL_TOKENS = {"cpu": 32, "cuda": 1024}


class _Entry:
    def __call__(self, request: EngineRequest) -> Engine:
        assert isinstance(request.network, Path)
        graph = request.network / GRAPH if request.network.is_dir() else request.network
        session = open_session(graph, request.device, request.threads)
        if any(each.name.startswith(_PAST) for each in session.get_inputs()):
            return PagedDecoder(_PastAsInputs(session, request.device))
        return PortableEncoder(session, request)

    def check(self, device: str) -> str:
        self_test(self, device)
        return f"ONNX Runtime {runtime(device).__version__}"


ENTRY = _Entry()


class PortableEncoder:
    def __init__(self, session: Any, request: EngineRequest) -> None:
        self._session, self._axis, self._device = session, request.axis, request.device
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._inputs = {each.name: np.int32 if "int32" in each.type else np.int64 for each in inputs}
        self._required = {each.name for each in session.get_inputs()}
        given = [each.name for each in session.get_outputs()]
        self._outputs = next((list(names) for names in _OUTPUTS if set(names) <= set(given)), [])
        if not self._outputs or not {"input_ids", "attention_mask"} <= self._required:
            raise ModelError(
                f"{request.network} is not an encoder in Optimum's layout: it takes {', '.join(self._inputs)} and "
                f"gives {', '.join(given)}. Export its checkpoint with taskzoo."
            )

    def run(self, rows: Rows) -> Floats:
        return assemble(rows, self._axis, self._parts(rows))

    def _parts(self, rows: Rows) -> Iterator[tuple[Ints, Floats]]:
        for members in within_tokens(rows.lengths, _BATCH_TOKENS[self._device], _SMALL_TOKENS[self._device]):
            part, destination = rows.take(members, self._axis)
            if len(destination):
                yield destination, self._forward(part)

    def _forward(self, rows: Rows) -> Floats:
        tokens = int(rows.lengths.max())
        feed, index = padded(rows, len(rows), tokens)
        if missing := self._required - feed.keys():
            raise ModelError(f"This graph takes {', '.join(sorted(missing))}, which the task does not give.")
        with reporting("run the graph", self._device):
            found = self._session.run(
                self._outputs, {x: feed[x].astype(y) for x, y in self._inputs.items() if x in feed}
            )
        output: Floats = found[0] if len(found) == 1 else np.stack(found, -1)
        if self._axis == "item":
            return output
        if self._axis == "position":
            index = index[rows.positions]
            if self._outputs == ["logits"] and output.ndim == 2:  # a classifier's, which reads each row's first token
                return output[index // tokens]
        return output.reshape(-1, *output.shape[2:])[index]


class _PastAsInputs:
    """A `PooledGraph` whose pool is on the host, since Optimum's layout takes the past whole at every step."""

    max_batch = 16

    def __init__(self, session: Any, device: str) -> None:
        self._session, self._device = session, device
        self._pools = {
            each.name: np.zeros((0, each.shape[1], each.shape[3]), np.float32)
            for each in session.get_inputs()
            if each.name.startswith(_PAST)
        }
        self._outputs = ["logits", *(name.replace(_PAST, "present.") for name in self._pools)]

    def grow(self, places: int) -> None:
        self._pools = {x: np.pad(y, ((0, places - len(y)), (0, 0), (0, 0))) for x, y in self._pools.items()}

    def copy(self, moves: Sequence[Move]) -> None:
        for pool in self._pools.values():
            _move(pool, pool, moves)

    def run(self, feed: Mapping[str, Ints], moves: Sequence[Move]) -> Floats:
        inputs: dict[str, Any] = {name: feed[name] for name in ("input_ids", "position_ids", "attention_mask")}
        inputs |= {name: pool[feed["past"]].transpose(0, 2, 1, 3) for name, pool in self._pools.items()}
        with reporting("run the graph", self._device):
            logits, *presents = self._session.run(self._outputs, inputs)
        for pool, present in zip(self._pools.values(), presents, strict=True):
            added = present[:, :, feed["past"].shape[1] :].transpose(0, 2, 1, 3)
            _move(pool, added.reshape(-1, *pool.shape[1:]), moves)
        chosen: Floats = logits.reshape(-1, logits.shape[-1])[feed["positions"]]
        return chosen


def _move(pool: Floats, sources: Floats, moves: Sequence[Move]) -> None:
    for place, source, size in moves:
        pool[place : place + size] = sources[source : source + size]
