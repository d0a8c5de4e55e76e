"""What the original computed for a batch, kept so that it computes it only once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from taskzoo.forward import Forward
from taskzoo_export.shrink.anatomy import Anatomy
from taskzoo_export.shrink.feeding import Feed
from taskzoo_export.shrink.watching import watching

STORED = torch.bfloat16
"""Half the memory. float16 would overflow on some models."""


class Lesson(NamedTuple):
    feed: Feed
    sums: dict[int, Tensor]
    """By layer, `Anatomy.sum_of` as (items, tokens, width). The layer's output and the network's follow from it."""

    def sum(self, index: int) -> Tensor:
        return self.sums[index].to(self.feed[0].device).float()

    def output(self, anatomy: Anatomy, index: int) -> Tensor:
        return anatomy.output_of(index, self.sum(index))

    def answer(self, anatomy: Anatomy) -> Tensor:
        return anatomy.answer(self.output(anatomy, anatomy.depth - 1), self.feed)


@torch.no_grad()
def teach(anatomy: Anatomy, feed: Feed, indexes: Sequence[int]) -> Lesson:
    with watching([part for index in indexes for part in anatomy.parts(anatomy.layers[index])]) as calls:
        Forward(anatomy.network).hidden(*feed)
    return Lesson(feed, {index: anatomy.sum_of(anatomy.layers[index], calls).to("cpu", STORED) for index in indexes})
