"""Two ways to lay rows out for a GPU: packed end to end, or padded. Both also run, slowly, on the CPU."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from taskzoo import Ints, Network, Rows
from taskzoo.padding import within_tokens
from taskzoo.pretrained import position_offset
from taskzoo_serving.cuda_attention import IMPLEMENTATION, UnfitError
from taskzoo_serving.cuda_modules import copied, fuse

BUCKETS = (16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384)
"""The token counts that packed batches are filled up to. The last is the size of a batch of bulk work."""

Part = tuple[Ints, Tensor]
"""Where some output belongs on the first axis of the whole, and that output on the device."""


class Layout(ABC):
    """Runs a copy of the backbone in a given precision, and a copy of the head in fp32."""

    name: str

    def __init__(self, network: Network, device: str, dtype: torch.dtype) -> None:
        self.network, self.device = network, device
        self.backbone: Any = copied(network.backbone, device, dtype)
        self.head = copied(network.head, device)
        self._no_cache = {"use_cache": False} if getattr(self.backbone.config, "use_cache", False) else {}

    @abstractmethod
    def batches(self, rows: Rows) -> Iterator[tuple[Rows, Ints]]:
        """Some of the rows, and where their output belongs."""

    @abstractmethod
    def hidden(self, rows: Rows) -> Tensor:
        """A batch's (total tokens, width) in fp32, valid until the next call."""

    def run(self, rows: Rows, destination: Ints) -> list[Part]:
        """Start one batch, without waiting for the device."""
        hidden = self.hidden(rows)
        if self.network.axis == "item":
            return [(destination[members], output) for members, output in self._pool(rows, hidden)]
        if self.network.axis == "position":
            assert rows.positions is not None
            hidden = hidden[self._upload(rows.positions)]
        output = self.head(hidden)
        return [(destination, output)]

    def _pool(self, rows: Rows, hidden: Tensor) -> Iterator[Part]:
        """The head takes a padded batch. Rows of like length go together, so that one long row does not pad all."""
        extras = {name: self._upload(rows.tokens[name]) for name in self.network.extras}
        if len(rows) == 1:
            mask = torch.ones(1, len(hidden), dtype=torch.int64, device=self.device)
            yield np.zeros(1, np.int64), self.head(hidden[None], mask, **{x: y[None] for x, y in extras.items()})
            return
        for members in _like_lengths(rows.lengths, 2 * BUCKETS[-1]):
            index, mask = self._upload(np.stack(_padded(rows, members)))
            padded = torch.nn.functional.embedding(index, hidden)
            yield members, self.head(padded, mask, **{name: each[index] * mask for name, each in extras.items()})

    def _staging(self, *shape: int) -> Tensor:
        """PyTorch keeps pinned blocks for reuse, and hands one out again only once its copy has ended."""
        return torch.empty(shape, dtype=torch.int64, pin_memory=self.device != "cpu")

    def _upload(self, values: Ints) -> Tensor:
        staged = self._staging(*values.shape)
        staged.numpy()[...] = values
        return staged.to(self.device, non_blocking=True)


class Packed(Layout):
    """The backbone sees one long row, and attention keeps each token within its own."""

    name = "packed"

    def __init__(self, network: Network, device: str, dtype: torch.dtype) -> None:
        if not network.backbone._can_set_attn_implementation():
            raise UnfitError("it does not use transformers' attention interface")
        if "position_ids" not in inspect.signature(network.backbone.forward).parameters:
            raise UnfitError("it takes no position ids")
        super().__init__(network, device, dtype)
        self.backbone.set_attn_implementation(IMPLEMENTATION)
        self._offset = position_offset(self.backbone)
        self.replays: dict[int, Callable[[Tensor], Tensor]] = {}
        """By token count, stand-ins for `forward` that take the feed from the host."""
        self.lone_replays: dict[int, Callable[[Tensor], Tensor]] = {}
        """The same for `forward_lone`."""
        fuse(self.backbone, lambda: self.forward(self.blank(BUCKETS[0]).to(device)))

    def batches(self, rows: Rows) -> Iterator[tuple[Rows, Ints]]:
        ends = rows.starts + rows.lengths
        if ends[-1] <= BUCKETS[-1]:
            yield rows, np.arange(rows.output_size(self.network.axis))
            return
        first = 0
        while first < len(rows):
            stop = max(first + 1, int(ends.searchsorted(rows.starts[first] + BUCKETS[-1], "right")))
            yield rows.take(np.arange(first, stop), self.network.axis)
            first = stop

    def blank(self, tokens: int) -> Tensor:
        """A feed of filler, in which each token is a row: (ids, types, positions, row starts, row ends) by tokens."""
        feed = self._staging(5, tokens)
        self._fill(feed.numpy(), 0)
        return feed

    def _fill(self, feed: Ints, start: int) -> None:
        feed[:2, start:] = 0
        feed[2, start:] = self._offset
        feed[3, start:] = np.arange(start, feed.shape[1])
        feed[4, start:] = feed[3, start:] + 1

    def forward(self, feed: Tensor) -> Tensor:
        """A feed on the device to (tokens, width)."""
        types = {"token_type_ids": feed[1:2]} if self.network.token_types else {}
        hidden: Tensor = self.backbone(
            input_ids=feed[:1], position_ids=feed[2:3], row_spans=feed[3:], **types, **self._no_cache
        )[0]
        return hidden[0]

    def forward_lone(self, feed: Tensor) -> Tensor:
        """A feed of one row through an "item" head too, whose launches would else be half of the row's time."""
        output: Tensor = self.head(self.forward(feed).float()[None], (feed[3:4] == 0).long())
        return output

    def run(self, rows: Rows, destination: Ints) -> list[Part]:
        if len(rows) == 1 and (replay := self.lone_replays.get(_bucket(int(rows.lengths[0])))):
            return [(destination, replay(self._feed(rows)))]
        return super().run(rows, destination)

    def hidden(self, rows: Rows) -> Tensor:
        count, staged = len(rows.tokens["input_ids"]), self._feed(rows)
        if replay := self.replays.get(staged.shape[1]):
            return replay(staged)[:count]
        return self.forward(staged.to(self.device, non_blocking=True))[:count].float()

    def _feed(self, rows: Rows) -> Tensor:
        count = len(rows.tokens["input_ids"])
        staged = self._staging(5, _bucket(count))
        feed = staged.numpy()
        starts = rows.starts.repeat(rows.lengths)
        feed[0, :count] = rows.tokens["input_ids"]
        feed[1, :count] = rows.tokens["token_type_ids"] if self.network.token_types else 0
        feed[2, :count] = np.arange(self._offset, self._offset + count) - starts
        feed[3, :count] = starts
        feed[4, :count] = starts + rows.lengths.repeat(rows.lengths)
        self._fill(feed, count)
        return staged


class Padded(Layout):
    """Rows of like length with an attention mask, as the model's own library runs them."""

    name = "padded"

    def batches(self, rows: Rows) -> Iterator[tuple[Rows, Ints]]:
        return (rows.take(members, self.network.axis) for members in _like_lengths(rows.lengths, BUCKETS[-1]))

    def hidden(self, rows: Rows) -> Tensor:
        index, mask = _padded(rows, np.arange(len(rows)))
        ids = np.where(mask, rows.tokens["input_ids"][index], getattr(self.backbone.config, "pad_token_id", 0) or 0)
        feed = {"input_ids": self._upload(ids), "attention_mask": self._upload(mask)}
        if self.network.token_types:
            feed["token_type_ids"] = self._upload(rows.tokens["token_type_ids"][index] * mask)
        hidden: Tensor = self.backbone(**feed, **self._no_cache)[0]
        return hidden.flatten(0, 1)[self._upload(np.flatnonzero(mask))].float()


def _bucket(tokens: int) -> int:
    return next((each for each in BUCKETS if each >= tokens), tokens + -tokens % BUCKETS[0])


def _like_lengths(lengths: Ints, max_padded_tokens: int) -> Iterator[Ints]:
    """Full groups, since on a GPU a further launch costs more than padding."""
    return within_tokens(lengths, max_padded_tokens, small_tokens=max_padded_tokens)


def _padded(rows: Rows, members: Ints) -> tuple[Ints, Ints]:
    """(members, longest) twice: indexes into the total tokens, and a mask. Padding repeats a row's last token."""
    lengths = rows.lengths[members, None]
    places = np.arange(lengths.max())
    return rows.starts[members, None] + np.minimum(places, lengths - 1), (places < lengths).astype(np.int64)
