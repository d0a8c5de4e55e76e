"""The clock, and how the time that a network takes depends on its shape."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from taskzoo import InputError, Network
from taskzoo.forward import Forward
from taskzoo_export.shrink.anatomy import Anatomy, Shape
from taskzoo_export.shrink.feeding import Feed, tokens_in

_ROUNDS = 3
_SHORTEST_S = 0.02
_NARROWEST = 8
"""No shape has less than one in so many of the units."""
_WIDTH_SHARES = (0.75, 0.45, 0)
"""Of the original's width: round these lie the shapes that are tried."""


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


@dataclass(frozen=True)
class Costs:
    """Seconds for a token."""

    depth: int
    width: int
    """The original's."""
    fixed: float
    layer: float
    """Without its feed-forward units."""
    unit: float

    @classmethod
    def measure(cls, anatomy: Anatomy, feeds: Sequence[Feed], clock: Clock) -> "Costs":
        depth, width = anatomy.depth, anatomy.width
        every = tuple(range(depth))
        shapes = [Shape(every, width), Shape(every, max(1, width // 4)), Shape((0,), width)]
        # The whole is a copy too, so that all three have their weights in the same kind of memory.
        networks = [anatomy.assemble(shape, anatomy.blank(shape)) for shape in shapes]
        whole, narrow, single = clock.race(networks, feeds)
        # The bounds matter only for a model so small that the timings are mostly noise.
        layer = min(max(whole - single, 0.1 * whole) / (depth - 1), whole / depth) if depth > 1 else whole
        unit = min(max(whole - narrow, 0) / depth / max(width - shapes[1].width, 1), 0.9 * layer / width)
        return cls(depth, width, whole - depth * layer, layer - unit * width, unit)

    def of(self, depth: int, width: int) -> float:
        return self.fixed + depth * (self.layer + self.unit * width)

    @property
    def whole(self) -> float:
        return self.of(self.depth, self.width)

    def speedup(self, depth: int, width: int) -> float:
        return self.whole / self.of(depth, width)

    def sizes(self, speedup: float) -> list[tuple[int, int]]:
        """A few (depth, width) that are so fast, from shallow and wide to deep and narrow."""
        step = 64 if self.width >= 1024 else 8
        widths = [self.width, *range(self.width // step * step, max(self.width // _NARROWEST, 1) - 1, -step)]
        deepest: dict[int, int] = {}
        for depth in range(1, self.depth + 1):
            if width := next((each for each in widths if self.speedup(depth, each) >= speedup), None):
                deepest[width] = depth
        if not deepest:
            raise InputError(
                f"No shape is {speedup:g} times as fast on this machine: one narrow layer gives "
                f"{self.speedup(1, widths[-1]):.2f}. Ask for a smaller --speedup."
            )
        nearest = {min(deepest, key=lambda each: abs(each - share * self.width)) for share in _WIDTH_SHARES}
        return sorted((deepest[width], width) for width in nearest)
