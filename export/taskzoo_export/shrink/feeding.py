"""A task's inputs as batches of tensors, made by the task's own pipeline."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from taskzoo import Engine, Floats, Model, Network, Rows, equal_length_batches
from taskzoo.forward import Forward

Feed = tuple[Tensor, ...]
"""Rows of one length, in the order of `Network.inputs`."""

_POOL = 8192
"""Inputs sorted by length at once: enough to fill batches without padding."""
_CHUNK = 128


def tokens_in(feed: Feed) -> int:
    return feed[0].numel()


class _Recorder:
    """An engine that keeps the rows that it is asked to run, and answers with zeros."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._shape: tuple[int, ...] | None = None
        self.seen: list[Rows] = []

    def run(self, rows: Rows) -> Floats:
        network = self._network
        if self._shape is None:
            with torch.no_grad():
                self._shape = Forward(network)(*next(_feeds(network, rows, 1))).shape[1:]
        self.seen.append(rows)
        return np.zeros((rows.output_size(network.axis), *self._shape), np.float32)


def batches(
    network: Network, model_on: Callable[[Engine], Model], inputs: Sequence[Any], batch_tokens: int, seed: int
) -> Iterator[Feed]:
    """Every input once, in an order that depends on the seed alone. Inputs are tokenised as they are needed."""
    recorder = _Recorder(network)
    model, shuffler = model_on(recorder), random.Random(seed)
    for start in range(0, len(inputs), _POOL):
        pool = inputs[start : start + _POOL]
        recorder.seen.clear()
        for first in range(0, len(pool), _CHUNK):
            model.observe(pool[first : first + _CHUNK])
        feeds = list(_feeds(network, Rows.joined(recorder.seen), batch_tokens)) if recorder.seen else []
        shuffler.shuffle(feeds)
        yield from feeds


def take(feeds: Iterator[Feed], tokens: float, least: int = 1) -> list[Feed]:
    """The next batches, at least so many and until they hold so many tokens, or until there are no more."""
    taken = []
    for feed in feeds:
        taken.append(feed)
        if (tokens := tokens - tokens_in(feed)) <= 0 and len(taken) >= least:
            break
    return taken


def _feeds(network: Network, rows: Rows, batch_tokens: int) -> Iterator[Feed]:
    for batch in equal_length_batches(rows, network.axis, batch_tokens):
        yield tuple(torch.from_numpy(batch.feed[name]).to(network.backbone.device) for name in network.inputs)
