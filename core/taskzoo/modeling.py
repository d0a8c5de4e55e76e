"""The public names for the torch side of a plugin. Import this only inside `train`, `export` and `kit`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from taskzoo.errors import PluginError, needs_extra
from taskzoo.rows import Axis, Floats
from taskzoo.samples import calibration_texts, gate_texts
from taskzoo.task import Export, Reference
from taskzoo.train_request import TrainRequest
from taskzoo.usage import counting, truncation_notice

with needs_extra("export", "Opening a checkpoint"):
    from taskzoo.finetune import IGNORED, Loss, examples_of, finetune, open_base, save, set_labels
    from taskzoo.fitting.arguments import training_arguments
    from taskzoo.fitting.loop import fit
    from taskzoo.heads import network_of
    from taskzoo.pretrained import Pretrained, labels_of, open_pretrained, tokenizer_json
    from taskzoo.stock import Stock

__all__ = [
    "IGNORED",
    "Pretrained",
    "Stock",
    "describe",
    "examples_of",
    "finetune",
    "fit",
    "labels_of",
    "network_of",
    "open_base",
    "open_pretrained",
    "save",
    "set_labels",
    "tokenizer_json",
    "train",
    "training_arguments",
]

log = logging.getLogger("taskzoo")


def train(
    request: TrainRequest,
    base: Pretrained,
    texts: Sequence[str],
    pairs: Sequence[str] | None = None,
    *,
    loss: Loss | None = None,
    **per_row: Iterable[Any],
) -> float:
    """Train on texts, or on each with its pair, write the checkpoint, and return the mean loss.

    Each further keyword, such as `labels`, has a value for each text. It reaches `loss`, or else the model's forward.
    """
    with counting() as usage:
        rows = base.encoder().texts(texts) if pairs is None else base.encoder().pairs(texts, pairs)
    if usage.truncated:
        log.warning(truncation_notice(usage.truncated, base.max_length))
    mean = finetune(request, base.model, examples_of(base, rows, **per_row), loss)
    save(request, base.model, base.tokenizer)
    return mean


def describe(
    base: Pretrained,
    axis: Axis = "item",
    *,
    reference: Reference | None = None,
    calibration: Sequence[Any] | None = None,
    samples: Sequence[Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Export:
    """A transformers model with a head, as the `export` hook returns it.

    The defaults suit a task whose inputs are texts and whose `observe` gives each one's logits: for the axis "token",
    (tokens, outputs) with the special tokens'. An "item" head that reads only the first token is run on that token
    alone, so its pipeline calls `self.run(rows.at(rows.starts))`.
    """
    if reference is None and axis == "position":
        raise PluginError(f"A network of the axis '{axis}' needs a reference of its own. Subclass modeling.Stock.")
    return Export(
        network=network_of(base, axis),
        tokenizer_json=tokenizer_json(base.tokenizer),
        max_length=base.max_length,
        reference=reference or _TextLogits(base),
        calibration=calibration_texts() if calibration is None else calibration,
        samples=gate_texts() if samples is None else samples,
        settings=settings or {},
    )


class _TextLogits(Stock):
    def observe(self, inputs: Sequence[str]) -> list[Floats]:
        return self.logits_for(inputs)

    def predict(self, inputs: Sequence[str], batch_size: int) -> object:
        return self.logits_for(inputs, batch_size=batch_size)
