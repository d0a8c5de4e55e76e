"""Chooses how each product is quantised, by the noise that it would add to the output and the time it would take."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from taskzoo_export.calibrate import Statistics
from taskzoo_export.passes import Product

GELU_FLOOR = 0.171
"""GELU is never below minus this."""

_MOST_PLANS = 9
"""Of a `ladder`, that the gate is offered."""
_BOUNDED = ("LayerNormalization", "RMSNormalization", "Attention")
"""A norm's output is bounded whatever the text, and attention only averages projections of one. Elsewhere a
fixed scale slips on text unlike the calibration's."""
_HEADROOM = 1.1
"""A fixed scale covers this much more than calibration saw."""
_SYMMETRIC_HEADROOM = 1.5
"""More, where unbounded inputs must have a fixed scale too."""
_PASS_COST = 16
"""One pass over one float, in int8 multiply-adds (measured on AVX2)."""
_FLOAT_COST = 1.5
"""What an fp32 multiply-add costs beyond an int8 one: 1 on AVX2, 3 with VNNI."""
_FREE_SHARE = 0.006
"""The share of the time spent on accuracy even if the gate would pass without it."""
_NEXT_NOISE = 0.6
"""A step this size can often be had without any product in fp32, for about a twentieth of the time."""
_SMALLEST = 1 << 12
"""Products with fewer weights stay in fp32: they cost nothing, and are usually a model's last."""


@dataclass(frozen=True)
class Scheme:
    """The input is quantised as `(x - shift) / smoothing`; the weight and the bias make up for both."""

    shift: Tensor | None
    smoothing: Tensor | None
    step: float | None
    """The fixed scale, or None for a scale per token. Neither depends on the rest of the batch."""
    zero_point: int


Schemes = Sequence[tuple[Scheme, Tensor] | None]
"""For each product that is in int8, its scheme and the mean of its input."""


@dataclass(frozen=True)
class Choice:
    scheme: Scheme | None
    """None keeps the product in fp32."""
    cost: float
    noise: float


def weight_steps(weight: Tensor) -> Tensor:
    """(inputs, outputs) to each column's scale.

    Without VNNI, x86 sums the products of inputs 2k and 2k+1 in 16 bits, with saturation. Weights are often cut
    to 7 bits for that, but it is enough that each such pair sums to at most 128: 255 * 128 < 2**15.
    """
    even = len(weight) // 2 * 2
    pairs = (weight[0:even:2] + weight[1:even:2]).abs().amax(0)
    return torch.maximum(pairs, weight.abs().amax(0)).clamp(min=1e-20) / 127


def choices(product: Product, statistics: Sequence[Statistics]) -> list[Choice]:
    """The ways to compute a product, given the statistics of each of its modules."""
    inputs, outputs = product.weight.shape
    in_float = Choice(None, _FLOAT_COST * inputs * outputs, 0.0)
    if len(statistics) < len(product.modules) or product.weight.size < _SMALLEST:
        return [in_float]
    model = _NoiseModel(product, statistics)
    found = [in_float]
    for shifted, smoothed in itertools.product((False, True), repeat=2):
        for fixed in (True, False) if product.fed_by in _BOUNDED else (False,):
            if shifted and product.fed_by == "Gelu":
                continue
            noise, scheme = model.best(shifted, smoothed, fixed)
            reductions = 0.6 if product.fed_by == "Gelu" and not smoothed else 1.6
            passes = (shifted + smoothed) * inputs + (0 if fixed else reductions * inputs + 2 * outputs)
            if math.isfinite(noise):
                found.append(Choice(scheme, _PASS_COST * passes, noise))
    return found


def symmetric_choices(product: Product, statistics: Sequence[Statistics]) -> list[Choice]:
    """As `choices`, for QuantizeLinear as TensorRT takes it: one fixed scale, and zero at 0.

    A GPU does the shift and the smoothing in the kernel before, so only the least noisy way is offered.
    """
    in_float = Choice(None, product.weight.size, 0.0)
    if len(statistics) < len(product.modules) or product.weight.size < _SMALLEST:
        return [in_float]
    model = _NoiseModel(product, statistics, symmetric=True)
    tried = (model.best(shifted=True, smoothed=smoothed, fixed=True) for smoothed in (False, True))
    noise, scheme = min(tried, key=lambda each: each[0])
    return [in_float, Choice(scheme, 0.0, noise)] if math.isfinite(noise) else [in_float]


def int8_plans(
    products: Sequence[Product], statistics: Sequence[Sequence[Statistics]], options: Sequence[Sequence[Choice]]
) -> Iterator[Schemes]:
    """The first rungs of the `ladder`, in the form that a graph is written from."""
    for plan in itertools.islice(ladder(options, sum(each.weight.size for each in products)), _MOST_PLANS):
        yield [(x.scheme, y[0].sample.mean(0)) if x.scheme else None for x, y in zip(plan, statistics, strict=True)]


def ladder(options: Sequence[Sequence[Choice]], base_cost: float) -> Iterator[list[Choice]]:
    """Plans from the fastest on, each with `_NEXT_NOISE` of the noise of the one before."""
    plan = [min(each, key=lambda choice: (choice.cost, choice.noise)) for each in options]
    free_cost = sum(choice.cost for choice in plan) + _FREE_SHARE * base_cost
    allowed_noise = math.inf
    while any(choice.scheme for choice in plan):
        upgrades = [
            ((now.noise - choice.noise) / max(choice.cost - now.cost, 1.0), index, choice)
            for index, now in enumerate(plan)
            for choice in options[index]
            if choice.noise < now.noise
        ]
        if not upgrades:
            yield plan
            return
        _, index, choice = max(upgrades, key=lambda upgrade: upgrade[0])
        noise, cost = sum(each.noise for each in plan), sum(each.cost for each in plan)
        if noise <= allowed_noise and cost + choice.cost - plan[index].cost > free_cost:
            yield list(plan)
            allowed_noise, free_cost = noise * _NEXT_NOISE, cost
        plan[index] = choice


class _NoiseModel:
    """Rounding adds noise of variance step**2 / 12 to each number; importance says how much of it is felt."""

    def __init__(self, product: Product, statistics: Sequence[Statistics], symmetric: bool = False) -> None:
        self._symmetric = symmetric
        self._gelu = product.fed_by == "Gelu"
        self._weight = torch.tensor(product.weight).contiguous()
        self._low, self._high = statistics[0].low, statistics[0].high
        self._sample = torch.cat([each.sample[: max(1, len(each.sample) // len(statistics))] for each in statistics])
        self._inputs = torch.stack([each.input_importance for each in statistics]).sum(0)
        self._outputs = torch.cat([each.output_importance for each in statistics])
        self._variance = self._sample.var(0, correction=0)
        self._weight_noise: dict[tuple[bool, float, float], float] = {}

    def best(self, shifted: bool, smoothed: bool, fixed: bool) -> tuple[float, Scheme]:
        shift = None if not shifted else (self._low + self._high) / 2 if fixed else self._sample.mean(0)
        low, high, sample = (each if shift is None else each - shift for each in (self._low, self._high, self._sample))
        reach = torch.maximum(low.abs(), high.abs())
        reach = reach.clamp(min=0.5 * float(reach.median()) + 1e-12)
        rows = self._weight.square().mean(1).sqrt()
        rows = rows.clamp(min=0.1 * float(rows.median()) + 1e-12)
        tried = []
        # SmoothQuant's trade of range between activations and weights, searched instead of fixed.
        for alpha, beta in ((0.3, 0.0), (0.5, 0.0), (0.5, 0.5), (0.7, 0.3), (0.85, 0.0)) if smoothed else ((0, 0),):
            smoothing = reach**alpha / rows**beta
            step, zero_point, mean_square_step = self._steps(
                low / smoothing, high / smoothing, sample / smoothing, fixed
            )
            key = (shifted and smoothed, alpha, beta)
            if key not in self._weight_noise:
                steps = weight_steps(self._weight * smoothing[:, None])
                self._weight_noise[key] = float(
                    (self._outputs @ steps.square()) * (self._variance / smoothing**2).sum()
                )
            noise = mean_square_step * float(self._inputs @ smoothing.square()) + self._weight_noise[key]
            tried.append((noise / 12, Scheme(shift, smoothing if smoothed else None, step, zero_point)))
        return min(tried, key=lambda each: each[0])

    def _steps(self, low: Tensor, high: Tensor, sample: Tensor, fixed: bool) -> tuple[float | None, int, float]:
        """The fixed step if there is one, the zero point, and the mean square of the steps used."""
        if fixed:
            least, most = min(float(low.min()), 0.0), max(float(high.max()), 0.0)
            if self._symmetric:
                step = max(max(most, -least) * _SYMMETRIC_HEADROOM / 127, 1e-12)
                return step, 0, step**2
            step = max((most - least) * _HEADROOM / 255, 1e-12)
            return step, round(-least * _HEADROOM / step), step**2
        if not self._gelu:
            return None, 128, float((sample.abs().amax(1) / 127).square().mean())
        tops, floor = sample.amax(1), max(-float(low.min()), 0.0)
        squares = {
            zero: float((tops / (255 - zero)).clamp(min=floor / zero).square().mean()) for zero in (4, 8, 16, 32)
        }
        zero_point = min(squares, key=squares.__getitem__)
        return None, zero_point, squares[zero_point]
