"""Measures of how far two models' answers are apart."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
        return f"{self.name} {self.value:.4g} ({bound} {self.limit:.4g})"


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
    return Measure("largest difference", _difference(list(expected), list(actual)), ROUNDING, ideal=0.0)


def _difference(a: Any, b: Any) -> float:
    if isinstance(a, np.ndarray | np.floating | float) or isinstance(b, np.ndarray | np.floating | float):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        if a.shape != b.shape or not (np.isfinite(a).all() and np.isfinite(b).all()):
            return math.inf
        return float(np.abs(a - b).max(initial=0.0) / np.abs(a).max(initial=1.0))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return _difference([a[key] for key in a], [b[key] for key in a]) if a.keys() == b.keys() else math.inf
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return max(map(_difference, a, b), default=0.0) if len(a) == len(b) else math.inf
    return 0.0 if a == b else math.inf
