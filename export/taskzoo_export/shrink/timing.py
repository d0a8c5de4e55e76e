"""The clock, and how the time that a network takes depends on its shape."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from taskzoo import Network
from taskzoo.forward import Forward
from taskzoo_export.shrink.anatomy import Anatomy
from taskzoo_export.shrink.feeding import Feed, tokens_in
from taskzoo_export.shrink.shapes import Shape

_ROUNDS = 3
_SHORTEST_S = 0.02


class Clock:
    """Seconds of work. On a CPU it stands still while other programs have the core, so a busy machine does as much."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._start = self._now()

    def _now(self) -> float:
        if not self._on_gpu:
            # This thread computes a share of each parallel product, so on an idle machine it keeps the wall's time.
            return time.thread_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def __call__(self) -> float:
        return self._now() - self._start

    def set(self, seconds: float) -> None:
        self._start = self._now() - seconds

    def race(self, networks: Sequence[Network], feeds: Sequence[Feed]) -> list[float]:
        """Each one's seconds for a token. They take turns, and each is compared with the first in the same round."""
        runs = [Forward(each) for each in networks]
        rounds = [[self._time(run, feeds) for run in runs] for _ in range(_ROUNDS)]
        first = statistics.median(each[0] for each in rounds)
        return [first * statistics.median(each[index] / each[0] for each in rounds) for index in range(len(runs))]

    @torch.no_grad()
    def _time(self, run: Forward, feeds: Sequence[Feed]) -> float:
        start, count = self(), 0
        while not count or self() - start < _SHORTEST_S:
            for feed in feeds:
                run(*feed)
                count += tokens_in(feed)
        return (self() - start) / count


def race_shapes(anatomy: Anatomy, shapes: Sequence[Shape], feeds: Sequence[Feed], clock: Clock) -> list[float]:
    """Even the original's shape is a copy, so that all have their weights in the same kind of memory."""
    return clock.race([anatomy.assemble(shape, anatomy.blank(shape)) for shape in shapes], feeds)


@dataclass(frozen=True)
class Costs:
    """Seconds for a token."""

    original: Shape
    """Without members of zeros."""
    whole: float
    """Of the original as it runs in PyTorch."""
    fixed: float
    layer: float
    """Without its heads and units."""
    head: float
    unit: float
    last_share: float = 1.0
    """Of the tokens: a bundle runs its last feed-forward block on those that the task reads."""

    @classmethod
    def measure(cls, anatomy: Anatomy, feeds: Sequence[Feed], clock: Clock) -> "Costs":
        depth, heads, width = anatomy.depth, anatomy.attention.count, anatomy.feed_forward.count
        every, few, narrow = tuple(range(depth)), max(1, heads // 3), max(1, width // 4)
        few = few if anatomy.attention.divisible else heads
        sizes = [(every, heads, width), (every, heads, narrow), (every, few, narrow), ((0,), few, narrow)]
        whole, narrower, thin, single = race_shapes(anatomy, [Shape.even(*each) for each in sizes], feeds, clock)
        # The bounds matter only for a model so small that the timings are mostly noise.
        fixed = min(max(single - (thin - single) / (depth - 1), 0), whole / 2) if depth > 1 else 0
        layer = (whole - fixed) / depth
        units = min(max((whole - narrower) / depth * width / max(width - narrow, 1), 0.1 * layer), 0.85 * layer)
        in_heads = min(max((narrower - thin) / depth * heads / max(heads - few, 1), 0.1 * layer), 0.98 * layer - units)
        inputs, share = anatomy.network.inputs, 1.0
        if "positions" in inputs:
            share = min(sum(len(each[inputs.index("positions")]) for each in feeds) / sum(map(tokens_in, feeds)), 1)
        return cls(anatomy.live(), whole, fixed, layer - units - in_heads, in_heads / heads, units / width, share)

    @property
    def depth(self) -> int:
        return len(self.original.layers)

    def of_members(self, depth: int) -> list[tuple[float, float]]:
        """For each of so many layers, a head's and a unit's."""
        return [(self.head, self.unit)] * (depth - 1) + [(self.head, self.unit * self.last_share)]

    def of(self, shape: Shape) -> float:
        layers = zip(self.of_members(len(shape.layers)), shape.heads, shape.widths, strict=True)
        return self.fixed + sum(self.layer + head * heads + unit * width for (head, unit), heads, width in layers)

    def speedup(self, shape: Shape) -> float:
        return self.of(self.original) / self.of(shape)

    def as_exported(self, shape: Shape) -> Shape:
        """The shape that takes PyTorch the work that this one takes a bundle."""
        return replace(shape, widths=(*shape.widths[:-1], max(1, round(shape.widths[-1] * self.last_share))))
