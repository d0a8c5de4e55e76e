"""Cuts a model to a shape and refits it in closed form, layer by layer, to the original's hidden states."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo_export.shrink.algebra import Moments, Statistics, damped, line
from taskzoo_export.shrink.anatomy import Anatomy, Shape, watching
from taskzoo_export.shrink.feeding import tokens_in
from taskzoo_export.shrink.lessons import STORED, Lesson
from taskzoo_export.shrink.survey import Ranking

_SCALES = (0.25, 4.0)
_RIDGE = 1.5
"""Times the units for each token of the sample: the fewer tokens, the nearer the weights stay to the original's."""


@torch.no_grad()
def repaired(anatomy: Anatomy, ranking: Ranking, shape: Shape, lessons: Sequence[Lesson]) -> list[nn.Module]:
    """Each layer is fitted on the output of the repaired ones before it, and so also makes up for their errors."""
    calls = [anatomy.calls(each.feed) for each in lessons]
    hidden = [each[0].input for each in calls]
    ridge = _RIDGE * shape.width / sum(tokens_in(each.feed) for each in lessons)
    layers = []
    for index, end in zip(shape.layers, shape.ends(anatomy.depth), strict=True):
        layer = anatomy.narrowed(index, ranking.units[index, : shape.width].sort().values)
        layers.append(layer)
        down: Any = layer.get_submodule(anatomy.down)
        moments, parts = Moments(centred=down.bias is not None), []
        weights = [ranking.of_tokens(end, each.feed) for each in lessons]
        with watching(anatomy.parts(layer)) as seen:
            for lesson, given, weight in zip(lessons, calls, weights, strict=True):
                given[index].repeat(layer, hidden.pop(0))
                total, units = anatomy.sum_of(layer, seen), seen[down].input
                residual, error = total - seen[down].output, lesson.sum(end) - total
                moments.add(units.flatten(0, 1), torch.cat([error, residual], 2).flatten(0, 1), weight)
                parts.append((units.to(STORED), residual))
        scale = _refit(down, moments.result(), ridge, rescale=bool(anatomy.norm_after))
        while parts:
            units, residual = parts.pop(0)
            hidden.append(residual * scale + down(units.float()))
        if anatomy.norm_after:
            # The residual is a norm's output, so that norm can scale it if the units' inputs are scaled back.
            for parameter in layer.get_submodule(anatomy.norm_before).parameters():
                parameter.mul_(scale)
            for name in anatomy.ups:
                layer.get_parameter(f"{name}.weight").div_(scale)
            norm = layer.get_submodule(anatomy.norm_after)
            _refit_norm(norm, zip(hidden, (each.output(anatomy, end) for each in lessons), weights, strict=True))
            hidden = [norm(each) for each in hidden]
    return layers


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
