"""A GPU bundle's tensors, and the shapes that they may take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from taskzoo import ModelError
from taskzoo.bundle import LAYOUT, damaged, read_json
from taskzoo.decoder import CHUNK_TOKENS
from taskzoo_serving.paged_decoder import PAGE_TOKENS

Sizes = Mapping[str, int]
"""By the name of an axis: items, tokens, positions, outputs; for a decoder also past, total and cache_rows."""

SHORTEST = 16
_ENCODER_BATCH, _DECODER_BATCH = 64, 16
_BATCH_TOKENS = 16384
_BATCH_SCORES = 1 << 23
"""Of one attention head in a batch, where attention is not fused: 32 rows of 512 tokens."""
_FIRST_TIER, _TIER_FACTOR = 128, 4
_POSITIONS = 256
"""A position's output may be as wide as a vocabulary."""
_MOST_ELEMENTS = 2**31 - 1
"""In one tensor. Kernels count them in 32 bits."""
_DTYPES = ("int64", "float16", "float32")
_TENSORS = {str: {"dtype": str, "shape": [int | str]}}
_FORM = {"inputs": _TENSORS, "outputs": _TENSORS, "max_length": int, "max_batch": int | None, "table_sizes": {str: int}}


def round_up(size: int, least: int) -> int:
    """The next of 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ... Few shapes mean few CUDA graphs."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power * 3 // 4 if power > 16 and max(size, least) <= power * 3 // 4 else power


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: list[int | str]

    def sized(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(each if isinstance(each, int) else sizes[each] for each in self.shape)

    def size_bytes(self, sizes: Sizes) -> int:
        return math.prod(self.sized(sizes)) * np.dtype(self.dtype).itemsize

    def is_over(self, axes: set[str]) -> bool:
        return self.dtype in _DTYPES and all(each > 0 if isinstance(each, int) else each in axes for each in self.shape)


def _fills(added: Tensor, cache: Tensor) -> bool:
    """Whether each token that a decoder adds is a whole number of the cache's rows."""
    match added.shape, cache.shape:
        case ["items", "tokens", int(size)], ["cache_rows", int(width)]:
            return added.dtype == cache.dtype and size % width == 0
    return False


class Profile(NamedTuple):
    """A range of shapes that one set of kernels serves, tuned for the usual one."""

    least: Sizes
    usual: Sizes
    most: Sizes

    def holds(self, sizes: Sizes) -> bool:
        return all(self.least[axis] <= sizes[axis] <= self.most[axis] for axis in self.most.keys() & sizes.keys())


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    max_length: int
    max_batch: int | None
    """The user's, which holds at every length. Without it, longer rows come in smaller batches."""
    table_sizes: dict[str, int]

    @classmethod
    def read(cls, folder: Path) -> Self:
        content = read_json(folder / LAYOUT, _FORM)
        inputs, outputs = (
            {name: Tensor(each["dtype"], each["shape"]) for name, each in content[side].items()}
            for side in ("inputs", "outputs")
        )
        layout = cls(inputs, outputs, content["max_length"], content["max_batch"], content["table_sizes"])
        if not layout._is_sound():
            raise damaged(folder / LAYOUT, "its tensors or its limits are not those of a GPU target")
        return layout

    def _is_sound(self) -> bool:
        """The runner copies to raw addresses by these sizes."""
        axes = {"items", "tokens", "positions", *(("past", "total", "cache_rows") if self.causal else ())}
        output, cache, added = self.outputs.get("output"), self.inputs.get("cache"), self.outputs.get("added")
        return (
            self.max_length > 0
            and (self.max_batch is None or self.max_batch > 0)
            and {"input_ids", *self.table_sizes} <= self.inputs.keys()
            and all(each.is_over(axes) for each in self.inputs.values())
            and all(each.is_over({*axes, "outputs"}) for each in self.outputs.values())
            and output is not None
            and output.dtype == "float32"
            and (cache is None or (added is not None and _fills(added, cache)))
        )

    @property
    def causal(self) -> bool:
        return "cache" in self.inputs

    @property
    def max_positions(self) -> int:
        return max(_POSITIONS, self.max_batch or 0)

    @property
    def max_cache_rows(self) -> int:
        return _MOST_ELEMENTS // int(self.inputs["cache"].shape[1])

    @property
    def rows_per_place(self) -> int:
        """Of the cache: a token's keys and values in every layer."""
        return int(self.outputs["added"].shape[2]) // int(self.inputs["cache"].shape[1])

    def most_items(self, tokens: int) -> int:
        if self.max_batch or self.causal:
            return self.max_batch or _DECODER_BATCH
        tier = next(each for each in self._tiers if each >= tokens)
        return max(1, min(_ENCODER_BATCH, _BATCH_TOKENS // tier, _BATCH_SCORES // tier**2))

    @cached_property
    def profiles(self) -> list[Profile]:
        """Together they hold every run. The first that holds a run is the one for it."""
        if self.causal:
            return [self._decoding(self.most_items(1), 1), self._decoding(1, CHUNK_TOKENS)]
        lone = self._encoding(1, min(2 * SHORTEST, self.max_length), self.max_length)
        return [lone, *(self._encoding(self.most_items(x), x, x) for x in self._tiers if self.most_items(x) > 1)]

    def profile_of(self, sizes: Sizes) -> int:
        for number, profile in enumerate(self.profiles):
            if profile.holds(sizes):
                return number
        raise ModelError(f"This bundle was not exported for the sizes {dict(sizes)}. Raise --max-length at export.")

    @cached_property
    def _tiers(self) -> list[int]:
        tiers = [_FIRST_TIER]
        while tiers[-1] < self.max_length:
            tiers.append(tiers[-1] * _TIER_FACTOR)
        return [*tiers[:-1], self.max_length]

    def _encoding(self, items: int, usual_tokens: int, tokens: int) -> Profile:
        return Profile(
            {"items": 1, "tokens": 1, "positions": 1},
            {"items": items, "tokens": usual_tokens, "positions": items},
            {"items": items, "tokens": tokens, "positions": self.max_positions},
        )

    def _decoding(self, items: int, tokens: int) -> Profile:
        def sizes(items: int, tokens: int, past: int, positions: int, cache_rows: int) -> Sizes:
            named = {"items": items, "tokens": tokens, "past": past, "total": past + tokens}
            return {**named, "positions": positions, "cache_rows": cache_rows}

        longest, usual_items = round_up(self.max_length + tokens, PAGE_TOKENS), (items + 1) // 2
        usual_rows = min(longest * self.rows_per_place, self.max_cache_rows)
        return Profile(
            sizes(1, 1, 1, 1, 1),
            sizes(usual_items, (tokens + 1) // 2, min(longest, CHUNK_TOKENS), usual_items, usual_rows),
            sizes(items, tokens, longest, items * tokens, self.max_cache_rows),
        )
