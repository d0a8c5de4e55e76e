"""The quality gate: does a candidate give its source's answers?"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from taskzoo.agreement import Measure, to_rounding
from taskzoo.data import Data
from taskzoo.errors import ModelError
from taskzoo.model import Model
from taskzoo.task import EvaluateRequest, Scores
from taskzoo.usage import counting

ALONE_SAMPLES = 32
ALONE_SHARE = 0.1
"""The share of the budget by which an input alone may differ from the same input in a batch."""


@dataclass(frozen=True)
class Verdict:
    measures: list[Measure]
    items_per_s: float
    observations: list[Any]

    @property
    def passed(self) -> bool:
        return all(measure.passed for measure in self.measures)

    @property
    def failures(self) -> str:
        return "; ".join(str(measure) for measure in self.measures if not measure.passed)


def timed(model: Model, samples: Sequence[Any]) -> tuple[list[Any], float]:
    """Observations, and how many were made a second."""
    start = time.perf_counter()
    observations = model.observe(samples)
    return observations, len(samples) / (time.perf_counter() - start)


class Gate:
    """Judges the fp32 export first, then any lower precision.

    The fp32 export must equal the reference to rounding, which proves the pipeline and the trace. Its score
    on labelled data then stands for the source's.
    """

    def __init__(self, samples: Sequence[Any], expected: Sequence[Any], labelled: Data | None, max_drop: float) -> None:
        self.samples = samples
        self.expected = expected
        self._labelled = labelled
        self._max_drop = max_drop
        self._baseline: Scores | None = None

    def judge(self, model: Model, exact: bool) -> Verdict:
        try:
            model.observe(self.samples[:8])  # warms the engine up
            actual, items_per_s = timed(model, self.samples)
        except ModelError as error:
            return Verdict([Measure(f"failed runs ({error})", 1, 0, ideal=0)], 0.0, [])
        if len(actual) != len(self.expected):
            return Verdict([Measure("results missing or extra", abs(len(actual) - len(self.expected)), 0, 0)], 0.0, [])

        def compare(a: Sequence[Any], b: Sequence[Any]) -> list[Measure]:
            return [to_rounding(a, b)] if exact else model.pipeline.agreement(a, b)

        measures = compare(self.expected, actual)
        if exact and measures[0].passed:
            measures += model.pipeline.agreement(self.expected, actual)
        if all(measure.passed for measure in measures):
            measures.append(self._alone(model, actual, compare, 1.0 if exact else ALONE_SHARE))
            if self._labelled is not None:
                measures.append(self._metric(model, self._labelled))
        return Verdict(measures, items_per_s, actual)

    def _alone(
        self,
        model: Model,
        batched: Sequence[Any],
        compare: Callable[[Sequence[Any], Sequence[Any]], list[Measure]],
        share: float,
    ) -> Measure:
        step = max(1, len(batched) // ALONE_SAMPLES)
        alone = [model.observe([sample])[0] for sample in self.samples[::step]]
        spent = max(measure.spent for measure in compare(batched[::step], alone))
        return Measure("alone against batched, share of budget", spent, share, ideal=0.0)

    def _metric(self, model: Model, data: Data) -> Measure:
        with counting():
            scores: Scores = model.plugin.call("evaluate", EvaluateRequest(model, data))
        self._baseline = self._baseline or scores
        ideal = self._baseline.value
        allowed = abs(ideal) * self._max_drop * (-1 if scores.higher_is_better else 1)
        measure = Measure(scores.main, scores.value, ideal + allowed, ideal)
        # With no drop allowed, a gain must still pass.
        gained = (scores.value > ideal) == scores.higher_is_better
        return replace(measure, ideal=scores.value) if gained and not allowed else measure
