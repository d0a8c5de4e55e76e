"""Cuts a model to a shape and refits it in closed form, block by block, to the original's hidden states."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo_export.shrink.algebra import Moments, Statistics, damped, line
from taskzoo_export.shrink.anatomy import Anatomy
from taskzoo_export.shrink.feeding import tokens_in
from taskzoo_export.shrink.lessons import STORED, Lesson
from taskzoo_export.shrink.shapes import Block, Shape
from taskzoo_export.shrink.survey import Ranking
from taskzoo_export.shrink.watching import Call, watching

_SCALES = (0.25, 4.0)
_RIDGE = 1.5
"""Times the inputs for each token of the sample: the fewer tokens, the nearer the weights stay to the original's."""


@torch.no_grad()
def repaired(anatomy: Anatomy, ranking: Ranking, shape: Shape, lessons: Sequence[Lesson]) -> list[nn.Module]:
    """Each layer is fitted on the output of the repaired ones before it, and so also makes up for their errors."""
    calls = [anatomy.calls(each.feed) for each in lessons]
    hidden = [each[0].input for each in calls]
    layers = []
    for (index, counts), end in zip(shape.counts(), shape.ends(anatomy.depth), strict=True):
        layers.append(anatomy.narrowed(index, ranking.best(index, counts)))
        weights = [ranking.of_tokens(end, each.feed) for each in lessons]
        fitting = _Fitting(anatomy, layers[-1], lessons, [each[index] for each in calls], hidden, weights)
        fitting.attend_like(index)
        hidden = fitting.end_like(end)
    return layers


class _Fitting:
    """One layer of the smaller model, with its input and the weights of the tokens for each lesson."""

    def __init__(
        self,
        anatomy: Anatomy,
        layer: nn.Module,
        lessons: Sequence[Lesson],
        calls: Sequence[Call],
        hidden: list[Tensor],
        weights: Sequence[Tensor],
    ) -> None:
        self._anatomy, self._layer, self._lessons, self._calls = anatomy, layer, lessons, calls
        self._hidden, self._weights = hidden, weights
        self._ridge = _RIDGE / sum(tokens_in(each.feed) for each in lessons)

    def attend_like(self, index: int) -> None:
        """Fits all up to the feed-forward units to that layer of the original."""
        anatomy, original = self._anatomy, self._anatomy.layers[index]
        attention, feed_forward = anatomy.blocks
        first, out, up = (original.get_submodule(x) for x in (attention.ins[0], attention.out, feed_forward.ins[0]))
        read, sums, read_next = [], [], []
        with watching([first, out]) as seen:
            for lesson, call in zip(self._lessons, self._calls, strict=True):
                given = lesson.output(anatomy, index - 1) if index else call.input
                read_next.append(call.input_of(up, original, given).to(STORED))
                read.append(seen[first].input.to(STORED))
                sums.append((given + seen[out].output).to(STORED))
        if index:
            self._read_like(attention, read)
        own: Any = self._layer.get_submodule(attention.out)
        moments = Moments(centred=own.bias is not None)
        for x, hidden, wanted, weight in zip(self._inputs(own), self._hidden, sums, self._weights, strict=True):
            moments.add(x.flatten(0, 1), (wanted - hidden - own(x)).flatten(0, 1), weight)
        change, shift = self._solved(moments.result())
        own.weight += change.T
        if own.bias is not None:
            own.bias += shift
        self._read_like(feed_forward, read_next)

    def _inputs(self, part: nn.Module) -> Iterable[Tensor]:
        return (call.input_of(part, self._layer, x) for call, x in zip(self._calls, self._hidden, strict=True))

    def _read_like(self, block: Block, wanted: Sequence[Tensor]) -> None:
        """Folds into a block's inputs the linear map that takes what it reads nearest to what the original's read."""
        ins: list[Any] = [self._layer.get_submodule(name) for name in block.ins]
        moments = Moments(centred=all(each.bias is not None for each in ins))
        for x, y, weight in zip(self._inputs(ins[0]), wanted, self._weights, strict=True):
            moments.add(x.flatten(0, 1), (y - x).flatten(0, 1), weight)
        change, shift = self._solved(moments.result())
        for each in ins:
            if each.bias is not None:
                each.bias += each.weight @ shift
            each.weight += each.weight @ change.T

    def _solved(self, found: Statistics) -> tuple[Tensor, Tensor]:
        root = torch.linalg.cholesky(damped(found.xx, self._ridge * len(found.xx)))
        change = torch.cholesky_solve(found.xy, root)
        return change, found.y - found.x @ change

    def end_like(self, end: int) -> list[Tensor]:
        """Fits the rest to the output of that layer of the original, and returns its own."""
        anatomy, layer = self._anatomy, self._layer
        down: Any = layer.get_submodule(anatomy.feed_forward.out)
        moments, parts, hidden = Moments(centred=down.bias is not None), [], []
        with watching(anatomy.parts(layer)) as seen:
            for lesson, call, weight in zip(self._lessons, self._calls, self._weights, strict=True):
                call.repeat(layer, self._hidden.pop(0))
                total, units = anatomy.sum_of(layer, seen), seen[down].input
                residual, error = total - seen[down].output, lesson.sum(end) - total
                moments.add(units.flatten(0, 1), torch.cat([error, residual], 2).flatten(0, 1), weight)
                parts.append((units.to(STORED), residual))
        scale = _refit(down, moments.result(), self._ridge * down.in_features, rescale=bool(anatomy.norm_after))
        while parts:
            units, residual = parts.pop(0)
            hidden.append(residual * scale + down(units.float()))
        if not anatomy.norm_after:
            return hidden
        # The residual is a norm's output, so that norm can scale it if the units' inputs are scaled back.
        for parameter in layer.get_submodule(anatomy.norm_before).parameters():
            parameter.mul_(scale)
        for name in anatomy.feed_forward.ins:
            layer.get_parameter(f"{name}.weight").div_(scale)
        norm = layer.get_submodule(anatomy.norm_after)
        _refit_norm(norm, zip(hidden, (x.output(anatomy, end) for x in self._lessons), self._weights, strict=True))
        return [norm(each) for each in hidden]


def _refit(down: Any, found: Statistics, ridge: float, rescale: bool) -> Tensor:
    """Makes `residual * scale + down(units)` best make up for the error, and returns the scale."""
    root = torch.linalg.cholesky(damped(found.xx, ridge))
    right, shared = torch.linalg.solve_triangular(root, found.xy, upper=False).chunk(2, 1)
    (error, residual), (covariance, variance) = found.y.chunk(2), found.yy.chunk(2)
    scale = torch.ones_like(error)
    if rescale:
        alone = (variance - shared.square().sum(0)).clamp(min=1e-12)
        scale = (1 + (covariance - (shared * right).sum(0)) / alone).clamp(*_SCALES)
    right, missing = right - shared * (scale - 1), error - residual * (scale - 1)
    change = torch.linalg.solve_triangular(root.T, right, upper=True)
    down.weight += change.T
    if down.bias is not None:
        down.bias += missing - found.x @ change
    return scale


def _refit_norm(norm: Any, parts: Any) -> None:
    """From its inputs, the outputs wanted and the tokens' weights."""
    plain = (
        (nn.functional.layer_norm(x, norm.normalized_shape, eps=norm.eps).flatten(0, 1), y.flatten(0, 1), weights)
        for x, y, weights in parts
    )
    slope, shift = line(plain, centred=norm.bias is not None)
    norm.weight.copy_(slope)
    if norm.bias is not None:
        norm.bias.copy_(shift)
