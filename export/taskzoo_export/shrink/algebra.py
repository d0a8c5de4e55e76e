"""Least squares on many tokens."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 384
_ROWS_AT_ONCE = 2048
_UNITS_AT_ONCE = 16


def gram(x: Tensor) -> Tensor:
    """`x.T @ x`, for little more than half the work."""
    result = x.new_empty(x.shape[1], x.shape[1])
    for first in range(0, x.shape[1], _BLOCK):
        block = slice(first, first + _BLOCK)
        result[block, first:] = x[:, block].T @ x[:, first:]
        result[first:, block] = result[block, first:].T.clone()
    return result


def damped(square: Tensor, share: float) -> Tensor:
    """With a share of its diagonal added, so that what the sample hardly shows is not trusted."""
    diagonal = square.diagonal()
    return square + torch.diag(share * (diagonal + diagonal.median()) / 2 + 1e-12)


class Moments:
    """Weighted means and covariances of a stream of rows `x`, and of rows `y` that go with them."""

    def __init__(self, centred: bool = True) -> None:
        self._centred = centred
        self._waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        self._sums: list[Tensor] = []

    def add(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        """(rows, m), (rows, n) and (rows,)."""
        self._waiting.append((x, y, weights))
        if sum(len(each[0]) for each in self._waiting) >= _ROWS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        x, y, weights = (torch.cat(each) for each in zip(*self._waiting, strict=True))
        self._waiting.clear()
        if not self._sums:
            # Sums are taken round a first guess of the mean, since some columns are almost constant.
            self._origins = [each.mean(0) * self._centred for each in (x, y)]
        roots = weights.sqrt()
        x, y = (each.sub_(origin).mul_(roots[:, None]) for each, origin in zip((x, y), self._origins, strict=True))
        sums = [
            weights.sum(),
            roots @ x * self._centred,
            roots @ y * self._centred,
            gram(x),
            x.T @ y,
            _with_last(y).sum(0),
        ]
        self._sums = [new.add_(old) for new, old in zip(sums, self._sums, strict=True)] if self._sums else sums

    def result(self) -> "Statistics":
        self._flush()
        x, y, xx, xy, yy = (each / self._sums[0] for each in self._sums[1:])
        means = x + self._origins[0], y + self._origins[1]
        return Statistics(*means, xx - torch.outer(x, x), xy - torch.outer(x, y), yy - _with_last(y))


class Statistics(NamedTuple):
    x: Tensor
    y: Tensor
    """Means; zeros if the moments are not centred."""
    xx: Tensor
    xy: Tensor
    yy: Tensor
    """Of each column of `y` with its counterpart in the second half of `y`."""


def _with_last(y: Tensor) -> Tensor:
    first, second = y.chunk(2, -1) if y.shape[-1] else (y, y)
    return torch.cat([first * second, second * second], -1)


def line(pairs: Iterable[tuple[Tensor, Tensor, Tensor]], centred: bool = True) -> tuple[Tensor, Tensor]:
    """For each column alone, the slope and the intercept that best give `y` from `x`, over parts (x, y, weights)."""
    sums = (
        torch.stack([w.double() @ each.double() for each in (torch.ones_like(x), x, y, x * x, x * y)])
        for x, y, w in pairs
    )
    total = reduce(torch.add, sums)
    x, y, xx, xy = total[1:] / total[0]
    x, y = x * centred, y * centred
    slope = (xy - x * y) / (xx - x * x).clamp(min=1e-12)
    return slope.float(), (y - slope * x).float()


def forward_selection(covariance: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Orders the inputs of `weight` (outputs, inputs), so that each first part of them explains the most output.

    Returns the order, and the variance of the output that each input in it explains.
    An input counts for what it adds to those before it, so of two that say the same, one comes late. This is a
    Cholesky factorisation that chooses its pivots by gain, a few at a time.
    """
    count = len(covariance)
    unexplained, variance = covariance @ weight.T, covariance.diagonal().clone()
    factor, free = torch.zeros_like(covariance), torch.ones(count, dtype=torch.bool, device=covariance.device)
    order, explained = [], []
    for done in range(0, count, _UNITS_AT_ONCE):
        gains = torch.linalg.vector_norm(unexplained, dim=1).square() / variance.clamp(min=1e-20)
        best = gains.masked_fill(~free, -1).topk(min(_UNITS_AT_ONCE, count - done)).indices
        rows = covariance[best] - factor[:done, best].T @ factor[:done]
        root = torch.linalg.cholesky(rows[:, best])
        rows = factor[done : done + len(best)] = torch.linalg.solve_triangular(root, rows, upper=False)
        outputs = torch.linalg.solve_triangular(root, unexplained[best], upper=False)
        unexplained.addmm_(rows.T, outputs, alpha=-1)
        variance -= rows.square().sum(0)
        free[best] = False
        order.append(best)
        explained.append(outputs.square().sum(1))
    return torch.cat(order), torch.cat(explained)


def backward_elimination(covariance: Tensor, weight: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """As `forward_selection`, for a few groups of `size` inputs: the one that the others best replace goes last."""
    inverse, weight = torch.cholesky_inverse(torch.linalg.cholesky(covariance.double())), weight.double()
    groups = {number: slice(number * size, (number + 1) * size) for number in range(len(covariance) // size)}
    explained = {}
    while groups:
        solved = {x: torch.linalg.solve(inverse[part, part], weight[:, part].T).T for x, part in groups.items()}
        losses = {x: float((solved[x] * weight[:, part]).sum()) for x, part in groups.items()}
        least = min(losses, key=losses.__getitem__)
        part, explained[least] = groups.pop(least), losses[least]
        weight = weight - solved[least] @ inverse[part]
        inverse = inverse - inverse[:, part] @ torch.linalg.solve(inverse[part, part], inverse[part])
    order = torch.tensor(list(explained), device=covariance.device)
    return order.flip(0), covariance.new_tensor(list(explained.values())).flip(0)
