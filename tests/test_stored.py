"""Bundles that an earlier release wrote keep opening, and keep their answers."""

import json
from pathlib import Path

import pytest

import taskzoo
from taskzoo.agreement import to_rounding

STORED = Path(__file__).parent / "stored"
TASKS = ("classification", "embedding", "generation", "mlm", "ner", "qa")


def as_recorded(actual, recorded):
    """Without the fields that results have gained since."""
    if isinstance(recorded, dict):
        return {key: as_recorded(actual[key], value) for key, value in recorded.items()}
    if isinstance(recorded, list):
        return [as_recorded(*pair) for pair in zip(actual, recorded, strict=True)]
    return actual


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_bundle_verifies(task):
    manifest = taskzoo.Bundle.open(STORED / task).manifest
    precision = "int8" if task in ("embedding", "generation") else "fp32"
    assert (manifest.format_version, manifest.task, manifest.precision) == (1, task, precision)
    measures = taskzoo.verify(STORED / task)
    assert measures and all(each.passed for each in measures), measures


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_bundle_predicts_as_it_did(task):
    case = json.loads((STORED / "answers.json").read_bytes())[task]
    results = taskzoo.plain(taskzoo.load(STORED / task).predict(case["inputs"], **case["options"]))
    difference = to_rounding(case["results"], as_recorded(results, case["results"]))
    assert difference.value <= taskzoo.Bundle.open(STORED / task).probes().tolerance
