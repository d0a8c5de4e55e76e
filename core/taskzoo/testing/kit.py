"""The problem that the contract suite sets a task, and material to make one from."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from taskzoo.agreement import plain
from taskzoo.model import Model
from taskzoo.usage import counting

QUICKLY = {"max_steps": 60, "batch_size": 8, "learning_rate": 3e-3}
"""Training options with which a tiny model learns a few dozen examples by heart."""
TRIPS = list(product(("Ola", "Kim Berg", "Zed"), ("left", "saw"), ("Oslo", "San Remo", "Quito")))
"""Who, did what, where: the words of the built-in tasks' kits."""


@dataclass(frozen=True)
class Kit:
    """A problem so small that a tiny model learns it in a second."""

    task: str
    base: Path
    """The checkpoint that training starts from; see `tiny_checkpoint`."""
    data: Path
    """Labelled data, to train on and then to score on."""
    inputs: Sequence[Any]
    """JSON values for `predict`: a few, some of equal length and some not."""
    goal: float
    """The main metric must reach this after training, and must be out of an untrained model's reach."""
    train_options: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """Of `predict`. They must leave nothing to chance."""

    def results(self, model: Model, inputs: Sequence[Any] | None = None) -> list[Any]:
        with counting():  # long inputs may be cut
            return list(plain(model.predict(self.inputs if inputs is None else inputs, **self.options)))


def write_jsonl(path: Path, records: Iterable[Any]) -> Path:
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), "utf-8")
    return path
