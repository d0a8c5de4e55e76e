"""Measures of how far two models' answers are apart."""

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, starmap
from typing import Any

import numpy as np

ROUNDING = 1e-3
"""The most that fp32 arithmetic in another order moves a number, relative to the largest in its array or to 1."""


@dataclass(frozen=True)
class Measure:
    """One measure of agreement. The distance from `ideal` to `limit` is the gate's budget."""

    name: str
    value: float
    limit: float
    ideal: float = 1.0

    @property
    def spent(self) -> float:
        """The share of the budget used: 0 is ideal, and above 1 fails."""
        if not math.isfinite(self.value):
            return math.inf
        if self.limit == self.ideal:
            return 0.0 if self.value == self.ideal else math.inf
        return max(0.0, (self.value - self.ideal) / (self.limit - self.ideal))

    @property
    def passed(self) -> bool:
        return self.spent <= 1 + 1e-9

    def __str__(self) -> str:
        bound = "at least" if self.limit < self.ideal else "at most"
        hidden_miss = not self.passed and f"{self.value:.4g}" == f"{self.limit:.4g}"
        return f"{self.name} {self.value:.{10 if hidden_miss else 4}g} ({bound} {self.limit:.4g})"


def plain(value: Any) -> Any:
    """Results as JSON holds them: dataclasses become objects, and arrays lists."""
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value


def to_rounding(expected: Sequence[Any], actual: Sequence[Any]) -> Measure:
    """Whether two runs gave the same observations, but for the rounding of floats."""
    largest = max(starmap(_difference, _parts(list(expected), list(actual))), default=0.0)
    return Measure("largest difference", largest, ROUNDING, ideal=0.0)


def furthest_apart(expected: Sequence[Any], actual: Sequence[Any]) -> tuple[int, str, str]:
    """The index of the observations that differ most, and each side's part in that, for a message."""
    parts = ((index, *pair) for index, each in enumerate(zip(expected, actual, strict=True)) for pair in _parts(*each))
    index, a, b = max(parts, key=lambda part: _difference(*part[1:]))
    return index, _shown(a), _shown(b)


def _parts(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs from inside two observations, as deep as their forms agree."""
    if isinstance(a, Mapping) and isinstance(b, Mapping) and a.keys() == b.keys():
        yield from chain.from_iterable(_parts(a[key], b[key]) for key in a)
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
        yield from chain.from_iterable(map(_parts, a, b))
    else:
        yield a, b


def _difference(a: Any, b: Any) -> float:
    if isinstance(a, np.ndarray | np.floating | float) or isinstance(b, np.ndarray | np.floating | float):
        try:
            a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        except (OverflowError, TypeError, ValueError):  # the other is not numbers
            return math.inf
        if a.shape != b.shape or not (np.isfinite(a).all() and np.isfinite(b).all()):
            return math.inf
        return float(np.abs(a - b).max(initial=0.0) / np.abs(a).max(initial=1.0))
    return 0.0 if not isinstance(a, Mapping | list | tuple) and a == b else math.inf


def _shown(part: Any) -> str:
    if isinstance(part, np.ndarray):
        return f"an array of {part.shape} that begins {part.ravel()[:3]}"
    return f"{len(part)} values, {reprlib.repr(part)}" if isinstance(part, list | tuple) else reprlib.repr(part)
