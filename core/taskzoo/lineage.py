"""How far a model is from the original of the shrunk checkpoint that it was made from."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskzoo.agreement import Measure
from taskzoo.data import Data
from taskzoo.distillation import Distillation
from taskzoo.errors import ModelError, TaskzooError
from taskzoo.evaluating import evaluate
from taskzoo.model import Model, load
from taskzoo.source import Source
from taskzoo.task import Scores

log = logging.getLogger("taskzoo")

REPORT = "shrink.json"
_BUDGETS = 1.5
"""Without labels, a shrunk model may be this many times as far from its original as an export from its source."""
_FEWEST_OWN, _BUILT_IN_SAMPLES = 3, 64


def distillation_of(model: Model) -> Distillation:
    return model.plugin.task.distillation(model.pipeline.settings)


def agreement(model: Model, expected: Sequence[Any], actual: Sequence[Any]) -> list[Measure]:
    """Of an original's observations and a smaller model's. The first measure has the floor."""
    if own := distillation_of(model).agreement:
        return own(expected, actual)
    first = model.pipeline.agreement(expected, actual)[0]
    return [replace(first, limit=round(first.ideal + _BUDGETS * (first.limit - first.ideal), 9))]


def drop(before: Scores, after: Scores) -> float:
    """The share of the main metric that was lost. A gain is negative."""
    lost = (before.value - after.value) * (1 if before.higher_is_better else -1)
    return lost / max(abs(before.value), 1e-12)


def values(measures: Sequence[Measure]) -> dict[str, float | None]:
    return {each.name: each.value if math.isfinite(each.value) else None for each in measures}


def origin_of(source: Source, destination: Path) -> dict[str, Any]:
    """Names the first of a line of shrunk models, for the report of one in `destination`."""
    if earlier := _report(source):
        origin = dict(earlier["origin"])
        path = None if origin["revision"] else source.folder / origin["model"]
    else:
        origin = {"name": source.name, "revision": source.revision, "model": source.name}
        path = None if source.revision else source.folder
    return origin | ({"model": os.path.relpath(path.resolve(), destination.resolve())} if path else {})


def whole_loss(
    source: Source, model: Model, own: Sequence[Any], built_in: Sequence[Any], labelled: Data | None, threads: int
) -> dict[str, Any] | None:
    """An export of `source` against the original from which that was shrunk, or None if it was not.

    It is measured on the user's `own` inputs if there are a few, and otherwise on some of the task's `built_in` ones.
    """
    if not (report := _report(source)):
        return None
    origin = report["origin"]
    result = {"name": origin["name"], "shrink": report["verdict"]}
    log.info("Comparing with the original, %s", origin["name"])
    own = own if len(own) >= _FEWEST_OWN else []
    inputs = own or built_in[:: max(1, len(built_in) // _BUILT_IN_SAMPLES)]
    try:
        name = origin["model"] if origin["revision"] else source.folder / origin["model"]
        original = load(name, task=model.task, threads=threads, max_length=model.max_length)
    except TaskzooError as error:
        return result | {"not_measured": str(error)}
    measures = agreement(model, original.observe(inputs), model.observe(inputs))
    result |= {"inputs": len(inputs), "text": "your" if own else "built-in", "agreement": values(measures)}
    if labelled is not None:
        before, after = (evaluate(each, labelled) for each in (original, model))
        result["metric"] = {
            "name": after.main,
            "before": before.value,
            "after": after.value,
            "drop": drop(before, after),
        }
    return result


def whole_loss_lines(whole: Mapping[str, Any]) -> list[str]:
    """`whole_loss` in sentences."""
    lines = [f"The source was shrunk from {whole['name']}. {whole['shrink']}"]
    if "not_measured" in whole:
        return [*lines, f"The whole loss from that original was not measured: {whole['not_measured']}"]
    measures = "; ".join(f"{name} {shown(value)}" for name, value in whole["agreement"].items())
    lines.append(f"This export against that original, on {whole['inputs']} inputs of {whole['text']} text: {measures}.")
    if metric := whole.get("metric"):
        lines.append(f"Shrinking and exporting together: {change(metric)}.")
    return lines


def shown(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def change(metric: Mapping[str, Any]) -> str:
    kind = "a loss" if metric["drop"] >= 0 else "a gain"
    return f"{metric['name']} {metric['before']:.4f} to {metric['after']:.4f}, {kind} of {abs(metric['drop']):.2%}"


def _report(source: Source) -> Any:
    report = source.json(REPORT)
    if report is not None and not (isinstance(report, dict) and report.keys() >= {"origin", "verdict"}):
        raise ModelError(f"{source.folder / REPORT} is not a report of `taskzoo shrink`. Remove it.")
    return report
