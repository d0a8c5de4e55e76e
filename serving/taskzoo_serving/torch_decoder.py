"""Continues sequences with a checkpoint, in PyTorch."""

import inspect
from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from taskzoo import Decoder, Feed, Floats, HostLogits, Logits, Network
from taskzoo_serving.index_check import check_index


class TorchDecoder(Decoder):
    """Eager fp32. Feeds of equal length share a batch, whose caches are padded on the left for that one step."""

    mode = "fp32"

    def __init__(self, network: Network, device: str) -> None:
        super().__init__()
        self._backbone, self._head = network.backbone.to(device).eval(), network.head.to(device).eval()
        self._device = device
        self._vocabulary: int = network.backbone.get_input_embeddings().weight.shape[0]
        # transformers 5 renamed this argument.
        known = inspect.signature(self._backbone.forward).parameters
        self._cache_argument = "cache" if "cache" in known else "past_key_values"
        self._numbers = count()
        self._caches: dict[int, list[Tensor]] = {}
        """Each layer's keys, then its values, as (tokens, heads, size). They are never changed in place."""

    def open(self, capacity: int) -> int:
        sequence = next(self._numbers)
        self._caches[sequence] = []
        return sequence

    def fork(self, sequence: int, length: int, capacity: int) -> int:
        twin = self.open(capacity)
        self._caches[twin] = [each[:length].clone() for each in self._caches[sequence]]
        return twin

    def truncate(self, sequence: int, length: int) -> None:
        self._caches[sequence] = [each[:length] for each in self._caches[sequence]]

    def close(self, sequence: int) -> None:
        del self._caches[sequence]

    def step(self, feeds: Sequence[Feed]) -> Logits:
        return HostLogits(self.logits(feeds))

    def logits(self, feeds: Sequence[Feed]) -> Floats:
        """`step`, as (rows, vocabulary)."""
        check_index("input_ids", max(max(feed.tokens) for feed in feeds), self._vocabulary)
        groups: dict[tuple[int, bool], list[Feed]] = {}
        for feed in feeds:
            groups.setdefault((len(feed.tokens), not self._caches[feed.sequence]), []).append(feed)
        with torch.inference_mode():
            hidden = {
                feed.sequence: states[len(states) - feed.logits :]
                for group in groups.values()
                for feed, states in zip(group, self._extend(group), strict=True)
            }
            logits: Tensor = self._head(torch.cat([hidden[feed.sequence] for feed in feeds]))
        return logits.cpu().numpy()

    def _extend(self, feeds: Sequence[Feed]) -> Tensor:
        """(feeds, tokens, width)"""
        pasts = [self._caches[feed.sequence] for feed in feeds]
        held = [len(past[0]) if past else 0 for past in pasts]
        padded = [pad_sequence(list(x), True, padding_side="left").transpose(1, 2) for x in zip(*pasts, strict=True)]
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(padded[::2], padded[1::2], strict=True)):
            cache.update(keys, values, layer)
        tokens = torch.tensor([feed.tokens for feed in feeds], device=self._device)
        starts = torch.tensor(held, device=self._device)[:, None]
        places = torch.arange(-max(held), tokens.shape[1], device=self._device) + starts
        hidden: Tensor = self._backbone(
            input_ids=tokens,
            attention_mask=(places >= 0).long(),
            position_ids=places[:, max(held) :],
            use_cache=True,
            **{self._cache_argument: cache},
        )[0]
        grown = [each.transpose(1, 2) for layer in cache.layers for each in (layer.keys, layer.values)]
        for row, (feed, length) in enumerate(zip(feeds, held, strict=True)):
            own = [each[row, max(held) - length :] for each in grown]
            # A view would keep the whole batch's memory for as long as this sequence is kept.
            self._caches[feed.sequence] = [each.clone() for each in own] if len(feeds) > 1 else own
        return hidden
