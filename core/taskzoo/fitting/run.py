"""What is known of a run while it goes on: its losses and scores, and which checkpoint is best."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from taskzoo.task import Scores


@dataclass(frozen=True)
class Check:
    """The model after some steps."""

    step: int
    validation_loss: float | None
    scores: Scores | None
    digest: str = ""
    """Of the files that were scored."""


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    """Of each step."""
    checks: list[Check] = field(default_factory=list)
    seconds: float = 0.0
    """Spent on steps, without scoring and saving."""

    @property
    def best(self) -> Check | None:
        """By the main metric. Of equals, the one trained longer."""
        scored = [(merit(each.scores), each.step, each) for each in self.checks if each.scores]
        return max(scored)[2] if scored else None

    @property
    def checks_without_gain(self) -> int:
        merits = [merit(each.scores) for each in self.checks if each.scores]
        return len(merits) - 1 - merits.index(max(merits)) if merits else 0

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)), "utf-8")

    @classmethod
    def read(cls, path: Path) -> "History":
        stored = json.loads(path.read_bytes())
        checks = [Check(**each | {"scores": scores_from(each["scores"])}) for each in stored["checks"]]
        return cls(stored["losses"], checks, stored["seconds"])


@dataclass
class Run:
    folder: Path
    """For the hook's own files. It lasts until the run has finished, through any `--resume`."""
    state: Path
    """Where the loop saves what `--resume` needs."""
    score: Callable[[Path], Scores | None] | None = None
    """Scores a checkpoint on the evaluation data, if there is any."""
    eval_examples: int = 0
    history: History = field(default_factory=History)
    kept: Check | None = None
    """Whose weights the loop left in the model."""
    notes: dict[str, Any] = field(default_factory=dict)

    def note(self, name: str, value: Any) -> None:
        """Record a JSON value for metrics.json and the model card."""
        self.notes[name] = value


def merit(scores: Scores) -> float:
    """Higher is better."""
    return scores.value if scores.higher_is_better else -scores.value


def scores_from(stored: dict[str, Any] | None) -> Scores | None:
    return None if stored is None else Scores(**stored)
