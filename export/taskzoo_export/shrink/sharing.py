"""Shares a budget of time among the blocks of some layers, so that the least is lost."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from taskzoo import InputError
from taskzoo_export.shrink.shapes import Block, Shape
from taskzoo_export.shrink.timing import Costs

_DEPTHS = 3
_STEPS = 48
"""About so many widths are possible for a block, each a multiple of 8, which the products are fastest on."""
_HALVINGS = 60


def counts_of(block: Block) -> list[int]:
    """The numbers of members that a block may be left with, from the fewest."""
    if not block.divisible:
        return [block.count]
    step = 1 if block.size > 1 else 8 * math.ceil(block.count / _STEPS / 8)
    return [*range(step, block.count, step), block.count]


def depths(costs: Costs, blocks: Sequence[Block], speedup: float) -> list[int]:
    """A few numbers of layers that can be so fast, from the deepest, and none that is so fast with whole layers."""
    ends = [[counts_of(block)[end] for block in blocks] for end in (0, -1)]
    stacks = [tuple(range(depth + 1)) for depth in range(costs.depth)]
    thin, whole = ([costs.speedup(Shape.even(layers, *counts)) for layers in stacks] for counts in ends)
    most, least = (sum(each >= speedup for each in found) for found in (thin, whole))
    if not most:
        raise InputError(
            f"No shape is {speedup:g} times as fast on this machine: one narrow layer gives {thin[0]:.2f}. "
            "Ask for a smaller --speedup."
        )
    return sorted({most - (most - least) * step // _DEPTHS for step in range(_DEPTHS)}, reverse=True)


def shared(
    costs: Costs, blocks: Sequence[Block], errors: Sequence[Sequence[Tensor]], layers: tuple[int, ...], speedup: float
) -> Shape:
    """`errors` is as `Effects.errors` gives it. Time has one price, in error, for all blocks: the lowest that fits."""
    counts = [torch.tensor(counts_of(block)) for block in blocks]

    def at(price: float) -> Shape:
        chosen = [
            [
                int(allowed[(curve.cpu().double()[allowed] + price * seconds * allowed.double()).argmin()])
                for allowed, curve, seconds in zip(counts, errors[index], prices, strict=True)
            ]
            for index, prices in zip(layers, costs.of_members(len(layers)), strict=True)
        ]
        return Shape(layers, *zip(*chosen, strict=True))

    low, high = -60.0, 60.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if costs.speedup(at(math.exp(middle))) >= speedup else (middle, high)
    return at(math.exp(high))
