"""What the `train` hook is given. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from taskzoo.data import Data
from taskzoo.options import option
from taskzoo.source import Source

if TYPE_CHECKING:
    from taskzoo.fitting.run import Run

MOST = 10**6
"""Epochs, examples in a batch, and batches in a step."""


@dataclass(frozen=True)
class TrainOptions:
    """The options of every task's training. Subclass it to add options or to change defaults."""

    epochs: float = option(1.0, "Passes over the data.", minimum=1e-6, maximum=MOST)
    max_steps: int | None = option(None, "Stop after this many steps, whatever the epochs.", minimum=1)
    batch_size: int = option(32, "Examples in one batch.", minimum=1, maximum=MOST)
    learning_rate: float = option(2e-5, "The peak learning rate.", minimum=0)
    warmup: float = option(0.1, "The share of the steps over which the rate rises.", minimum=0, maximum=0.99)
    seed: int = option(0, "Seeds the split, the order, dropout and new weights.", minimum=0, maximum=2**32 - 1)
    warmup_steps: int | None = option(None, "The steps over which the rate rises, in place of --warmup.", minimum=0)
    weight_decay: float = option(0.0, "AdamW's weight decay.", minimum=0)
    accumulate: int = option(1, "Batches whose gradients make one step.", minimum=1, maximum=MOST)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "Of the arithmetic; weights stay in fp32. auto mixes where the hardware gains."
    )
    holdout: float = option(0.1, "The share of --data to score on, without --eval-data.", minimum=0, maximum=0.5)
    eval_every: int | None = option(None, "Steps between scores. By default up to 10 scores a run.", minimum=1)
    save_every: int | None = option(None, "Steps between saves for --resume. By default, 5 minutes.", minimum=1)
    patience: int | None = option(None, "Stop after this many scores without a better one.", minimum=1)
    keep: Literal["best", "last"] = option("best", "Which of the scored checkpoints is written.")
    tensorboard: bool = option(False, "Also write TensorBoard events, into the checkpoint's runs/ folder.")

    quick_scoring: ClassVar[Mapping[str, Any]] = {}
    """Options of `evaluate` that skip costly metrics. Only the first and last score of `--eval-data` are full."""


@dataclass(frozen=True)
class HeadTrainOptions(TrainOptions):
    """A head that starts at random needs more steps, and larger ones, than a model that is only adapted."""

    epochs: float = option(3.0, "Passes over the data.", minimum=1e-6, maximum=MOST)
    batch_size: int = option(16, "Examples in one batch.", minimum=1, maximum=MOST)
    learning_rate: float = option(5e-5, "The peak learning rate.", minimum=0)


@dataclass(frozen=True)
class TrainRequest:
    base: Source
    data: Data
    output: Path
    """An empty folder, to hold the checkpoint. It is moved into place only if the hook returns."""
    options: Any
    """An instance of `Task.train_options`."""
    device: str = "cpu"
    max_length: int | None = None
    eval_data: Data | None = None
    """The user's, or the part held out of `data`. It may have another shape than `data`."""
    run: Run = field(kw_only=True)
    """Scores checkpoints, keeps the best and holds what `--resume` needs. `taskzoo.modeling.fit` drives it."""
