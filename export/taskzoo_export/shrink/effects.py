"""Measures what the original's output loses without some of its layers, heads or units."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from taskzoo_export.shrink.algebra import line
from taskzoo_export.shrink.anatomy import Anatomy
from taskzoo_export.shrink.lessons import Lesson
from taskzoo_export.shrink.losses import Loss
from taskzoo_export.shrink.shapes import Block
from taskzoo_export.shrink.survey import Members, Ranking

_TRIED_SHARES = (0.4, 0.17)
"""Of a block's heads, and of its units: so many are kept to measure it."""


class Effects:
    def __init__(self, anatomy: Anatomy, ranking: Ranking, lessons: Sequence[Lesson], loss: Loss) -> None:
        self._anatomy, self._ranking, self._lessons, self._loss = anatomy, ranking, lessons, loss
        self._skipping = cache(self._error_of_skipping)

    def _run(self, first: int, hidden: Tensor | None, lesson: Lesson) -> Tensor:
        """The original's layers from one on, with another input or, for the first, with its own."""
        calls = self._anatomy.calls(lesson.feed)
        hidden = calls[0].input if hidden is None else hidden
        for call, layer in zip(calls[first:], self._anatomy.layers[first:], strict=True):
            hidden = call.repeat(layer, hidden)
        return hidden

    def errors(self, members: Sequence[Sequence[Members]]) -> list[list[Tensor]]:
        """By layer and block, the error at the last layer for each count of members that are kept, from 0.

        The survey gives each curve's form, and one trial its height. The last layer's hidden states are measured
        instead of the answers, because on a small sample a few answers would decide alone.
        """
        return [
            [self._scaled(index, *each) for each in zip(self._anatomy.blocks, seen, _TRIED_SHARES, strict=True)]
            for index, seen in enumerate(members)
        ]

    @torch.no_grad()
    def _scaled(self, index: int, block: Block, seen: Members, share: float) -> Tensor:
        anatomy, count = self._anatomy, max(1, round(share * len(block.live(self._anatomy.layers[index]))))
        if not block.divisible or not seen.missing[count] > 0:
            return seen.missing
        out: Any = anatomy.layers[index].get_submodule(block.out)
        kept, last, total = block.columns(seen.order[:count]), anatomy.depth - 1, 0.0
        rows = seen.covariance[kept]
        weight = torch.cholesky_solve(rows @ out.weight.T, torch.linalg.cholesky(rows[:, kept]))
        shift = out(seen.mean) - seen.mean[kept] @ weight
        with out.register_forward_hook(lambda _, x, __: x[0][..., kept] @ weight + shift):
            for lesson in self._lessons:
                hidden = self._run(index, lesson.output(anatomy, index - 1) if index else None, lesson)
                total += float(self._ranking.felt(last, hidden - lesson.output(anatomy, last), lesson.feed))
        return seen.missing / seen.missing[count] * total

    @torch.no_grad()
    def _error_of_skipping(self, kept: int, last: int) -> float:
        """If the layers after `kept`, up to and with `last`, are replaced by a scale and a shift of each channel."""
        if kept == last:
            return 0.0
        anatomy, total = self._anatomy, 0.0
        sides = [[each.output(anatomy, index) for each in self._lessons] for index in (kept, last)]
        weights = [self._ranking.of_tokens(last, each.feed) for each in self._lessons]
        slope, shift = line((x.flatten(0, 1), y.flatten(0, 1), w) for x, y, w in zip(*sides, weights, strict=True))
        for lesson, start in zip(self._lessons, sides[0], strict=True):
            hidden = self._run(last + 1, start * slope + shift, lesson)
            total += float(self._loss(anatomy.answer(hidden, lesson.feed), lesson.answer(anatomy), len(hidden)))
        return total

    def best_layers(self, count: int) -> tuple[int, ...]:
        """The layers to keep, so that those between them are missed least. The first is always kept.

        Gaps are widened or opened one layer at a time, so only a few of all possible ones are measured.
        """
        depth, lost = self._anatomy.depth, self._skipping
        kept = list(range(depth))
        while len(kept) > count:
            bounds = [*kept, depth]
            rises = {
                middle: lost(first, stop - 1) - lost(first, middle - 1) - lost(middle, stop - 1)
                for first, middle, stop in zip(bounds, bounds[1:], bounds[2:], strict=False)
            }
            kept.remove(min(rises, key=rises.__getitem__))
        return tuple(kept)
