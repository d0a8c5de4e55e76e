"""Measures the shrunk checkpoint, as it opens from disk, against the original, and decides whether it passes."""

import logging
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import taskzoo
from taskzoo import Data, Engine, EngineRequest, Export, InputError, Measure, Model, Network, Scores, TextEncoder
from taskzoo.lineage import agreement, change, drop, shown, values
from taskzoo.shrinking import ShrinkRequest
from taskzoo_export.shrink.feeding import Feed, take
from taskzoo_export.shrink.planning import Plan, Work
from taskzoo_export.shrink.texts import Texts
from taskzoo_export.shrink.timing import race_shapes

log = logging.getLogger("taskzoo")

_HELD_OUT, _OTHER, _TIMED = 0.03, 0.012, 0.003
"""The share of the time that one pass of the original over each sample takes."""
_FEWEST, _MOST_TIMED_TOKENS = 24, 8192
_NEAR = 0.9
"""A speed-up within this share of the one asked for is within the noise of timing."""


def model_on(request: ShrinkRequest, described: Export, engine: Engine) -> Model:
    encoder = TextEncoder(described.tokenizer_json, described.max_length)
    return Model(request.found.plugin, engine, encoder, described.settings)


def model_of(request: ShrinkRequest, described: Export, network: Network) -> Model:
    """In eager fp32."""
    asked = EngineRequest(network, network.axis, described.max_length, request.device, request.threads)
    return model_on(request, described, request.found.host.load("engine", "torch")(asked))


def judging_seconds(work: Work, plan: Plan) -> float:
    """About what `Judge.report` takes, without scoring labelled data."""
    shares = [1 / plan.costs.speedup(shape) for shape in plan.curve]
    pair = 2  # from disk, the result runs with its zeros
    return work.seconds * (_HELD_OUT * (pair + sum(shares)) + (_OTHER + 6 * _TIMED) * pair + 0.01)


class Judge:
    def __init__(self, work: Work, described: Export, texts: Texts) -> None:
        """Scores the original at once, so that labels which do not fit it are found before any time is spent."""
        self._work, self._described, self._texts = work, described, texts
        self._original = model_of(work.request, described, described.network)
        seen = self._original.observe(texts.held_out[:3])
        first = agreement(self._original, seen, seen)[0]
        self._floor = first.limit if work.request.floor is None else work.request.floor
        if (self._floor - first.ideal) * (first.limit - first.ideal) < 0:
            raise InputError(
                f"--floor {self._floor:g} can never be met: {first.name} is {first.ideal:g} at best. "
                f"The default is {first.limit:g}."
            )
        labelled = (texts.labelled, texts.other_labelled)
        stored = work.store.load("scores") or [self._score("the original", self._original, x) for x in labelled]
        self._before: list[Any] = stored

    def remember(self) -> None:
        self._work.store.save("scores", self._before)

    def _score(self, name: str, model: Model, data: Data | None) -> dict[str, Any] | None:
        """The clock stands still, since the size of labelled data is the user's choice."""
        if data is None:
            return None
        log.info("Scoring %s on %s", name, ", ".join(data.sources))
        now, scores = self._work.clock(), taskzoo.evaluate(model, data)
        self._work.clock.set(now)
        return asdict(scores) | {"metrics": {key: float(value) for key, value in scores.metrics.items()}}

    def _metric(self, name: str, model: Model, other: bool = False) -> dict[str, Any] | None:
        scored = self._score(name, model, self._texts.other_labelled if other else self._texts.labelled)
        if scored is None:
            return None
        before, after = Scores(**self._before[other]), Scores(**scored)
        figures = {"before": before.value, "after": after.value, "drop": drop(before, after)}
        return {"name": after.main, "examples": after.examples, **figures}

    def _observe(self, inputs: Sequence[Any], share: float) -> tuple[Sequence[Any], list[Any]]:
        """As many of the inputs as the original does in a share of the time, and its observations."""
        clock, seconds = self._work.clock, share * self._work.seconds
        start, seen = clock(), self._original.observe(inputs[:_FEWEST])
        while (more := min(int(len(seen) * (seconds / max(clock() - start, 1e-9) - 1)), 4 * len(seen))) > 0:
            if len(seen) == len(inputs):
                break
            seen += self._original.observe(inputs[len(seen) : len(seen) + more])
        return inputs[: len(seen)], seen

    def report(self, plan: Plan, reopened: Export, feeds: Iterator[Feed]) -> dict[str, Any]:
        """`feeds` are of the held-out text."""
        work, request = self._work, self._work.request
        shrunk = model_of(request, reopened, reopened.network)
        built_in = random.Random(0).sample(list(reopened.samples), len(reopened.samples))
        log.info("Comparing with the original on held-out text")
        inputs, expected = self._observe(self._texts.held_out, _HELD_OUT)

        def measured(model: Model) -> list[Measure]:
            first, *rest = agreement(model, expected, model.observe(inputs))
            return [replace(first, limit=self._floor), *rest]

        timed = take(feeds, min(_TIMED * work.seconds / plan.costs.whole, _MOST_TIMED_TOKENS))
        exported = [plan.costs.as_exported(each) for each in (plan.costs.original, plan.shape)]
        before, after = race_shapes(work.anatomy, exported, timed, work.clock)
        stock = work.clock.race([self._described.network, reopened.network], timed)
        timings = {"speedup": before / after, "before": 1 / before, "after": 1 / after}
        measures, metric = measured(shrunk), self._metric("the shrunk model", shrunk)
        others, far = self._observe(self._texts.other or built_in, _OTHER)
        final = self._point(plan, -1, "distilled", measures[0], metric) | {"speedup": before / after}
        curve = [final]
        # From the fastest down. Labels are scored only to find what a failed run could have had.
        for number, shape in reversed(list(enumerate(plan.curve))):
            layers = list(plan.student(work, shape, work.store.load(f"curve-{number}")).layers)
            model = model_of(request, self._described, work.anatomy.assemble(shape, layers))
            wanted = shape != plan.shape and not any(each["passed"] for each in curve)
            scored = self._metric(str(shape), model) if wanted else None
            curve.insert(0, self._point(plan, number, "cut", measured(model)[0], scored))
        curve[-2]["speedup"] = final["speedup"]
        report = {
            "passed": final["passed"],
            "speed": {"asked": request.speedup, **timings, "stock": stock[0] / stock[1]},
            "held_out": {"inputs": len(inputs), "agreement": values(measures), "metric": metric},
            "other_domain": {
                "text": "your" if self._texts.other else "built-in",
                "inputs": len(others),
                "agreement": values(agreement(shrunk, far, shrunk.observe(others))),
                "metric": self._metric("the shrunk model", shrunk, other=True),
            },
            "limits": {"max_drop": request.max_drop, "floor": self._floor, "ideal": measures[0].ideal},
            "curve": curve,
        }
        allowed = None if final["passed"] else allowed_speedup(curve, report["limits"])
        return report | {"allowed": allowed, "verdict": _verdict(report)}

    def _point(self, plan: Plan, number: int, stage: str, measure: Measure, metric: Any) -> dict[str, Any]:
        """`passed` is None where labels decide and were not scored."""
        shape, passed = plan.curve[number], None
        if self._texts.labelled is None:
            passed = measure.passed
        elif metric:
            passed = metric["drop"] <= self._work.request.max_drop + 1e-12
        return {
            **asdict(shape),
            "stage": stage,
            "speedup": plan.costs.speedup(shape),
            "agreement": values([measure])[measure.name],
            "drop": metric and metric["drop"],
            "passed": passed,
        }


def allowed_speedup(curve: Sequence[Any], limits: Any) -> dict[str, float]:
    """The fastest point that passed, and where a line from it to a faster one meets the limit.

    Loss grows faster than speed, so the line lies on the safe side.
    """
    labelled = curve[-1]["drop"] is not None

    def lost(point: Any) -> float:
        if labelled or point["agreement"] is None:
            return float(point["drop"]) if labelled else math.inf
        return float(abs(point["agreement"] - limits["ideal"]))

    limit = limits["max_drop"] if labelled else abs(limits["floor"] - limits["ideal"])
    speedup, loss = max([(1.0, 0.0), *((x["speedup"], lost(x)) for x in curve if x["passed"])])
    failed = [x for x in curve if x["passed"] is False and x["speedup"] > speedup]
    crossings = [speedup + (x["speedup"] - speedup) * (limit - loss) / (lost(x) - loss) for x in failed]
    return {"measured": speedup, "estimated": max([speedup, *crossings])}


def _verdict(report: Any) -> str:
    held, limits, speed = report["held_out"], report["limits"], report["speed"]
    if held["metric"]:
        quality = f"{change(held['metric'])} (at most {limits['max_drop']:.2%} may be lost)"
    else:
        name, value = next(iter(held["agreement"].items()))
        bound = "at least" if limits["floor"] < limits["ideal"] else "at most"
        quality = f"{name} against the original {shown(value)} (it must be {bound} {limits['floor']:g})"
    short = speed["asked"] and speed["speedup"] < _NEAR * speed["asked"]
    pace = f"{speed['speedup']:.2f} times the speed" + (f", short of the {speed['asked']:g} asked for" if short else "")
    return f"Shrinking {'passed' if report['passed'] else 'failed'} at {pace}: {quality}."
