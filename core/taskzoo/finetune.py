"""The training loop of tasks built on a transformers model. Import this only inside `train`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from taskzoo.pretrained import Pretrained, fit, loading, open_pretrained, takes_token_types, training_arguments
from taskzoo.rows import Rows
from taskzoo.task import TrainRequest

IGNORED = -100
"""In `labels`, a token that adds nothing to the loss."""

Example = Mapping[str, Any]
"""Keywords of the model's forward: `input_ids`, other sequences as long as it, and single numbers."""

Loss = Callable[[Any, dict[str, Tensor]], Tensor]
"""From the model and a padded batch, which also has an `attention_mask`, to the batch's mean loss."""


def open_base(request: TrainRequest, auto_class: str, **settings: Any) -> Pretrained:
    """The model to train. A head that it lacks is made from the seed. `settings` go to `open_pretrained`."""
    transformers.set_seed(request.options.seed)
    return open_pretrained(request.base, auto_class, request.max_length, **{"new_head": True, **settings})


def set_labels(model: Any, labels: Iterable[str], *, keep: bool) -> dict[str, int]:
    """Make a classifier's outputs stand for `labels`, and return each label's output. The map is saved with it.

    With `keep`, a head that already knows every label, in any letter case, stays as it is.
    """
    wanted = sorted(set(labels))
    config = model.config
    known = {name.casefold(): index for index, name in config.id2label.items()}
    if keep and len({x.casefold() for x in wanted} & known.keys()) == len(wanted):
        return {label: known[label.casefold()] for label in wanted}
    backbone = set(model.base_model.modules())
    name, last = [
        (name, x) for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and x not in backbone
    ][-1]
    layer = torch.nn.Linear(last.in_features, len(wanted), bias=last.bias is not None)
    torch.nn.init.normal_(layer.weight, std=0.02)
    if layer.bias is not None:
        torch.nn.init.zeros_(layer.bias)
    model.set_submodule(name, layer)
    config.id2label = dict(enumerate(wanted))
    config.label2id = {label: index for index, label in enumerate(wanted)}
    model.num_labels = len(wanted)
    return dict(config.label2id)


def examples_of(base: Pretrained, rows: Rows, **per_row: Iterable[Any]) -> list[Example]:
    """An example for each row: its part of every array in `rows.tokens`, and its value of each keyword."""
    unused = () if takes_token_types(base.model.base_model, base.tokenizer) else ("token_type_ids",)
    columns = {name: np.split(values, rows.starts[1:]) for name, values in rows.tokens.items() if name not in unused}
    names = [*columns, *per_row]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns.values(), *per_row.values(), strict=True)]


def finetune(
    request: TrainRequest, model: Any, examples: Sequence[Example], loss: Loss | None = None, **arguments: Any
) -> float:
    """Train `model` in place and return the mean loss, by default its own. `arguments` go to TrainingArguments.

    Examples of like length share a batch, so little work goes on padding.
    """

    class Trainer(transformers.Trainer):  # type: ignore[misc]
        def compute_loss(self, model: Any, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Any:
            return model(**inputs).loss if loss is None else loss(model, inputs)

    settings = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}
    # The trainer turns the cache off in the model's config, which would then be saved that way.
    config = {"use_cache": model.config.use_cache} if hasattr(model.config, "use_cache") else {}
    trainer = Trainer(
        model,
        transformers.TrainingArguments(**training_arguments(request) | settings | arguments),
        partial(_pad, pad_id=getattr(model.config, "pad_token_id", None) or 0),
        examples,
    )
    trainer.model_accepts_loss_kwargs = False  # the loss is a mean, which the trainer must scale when it accumulates
    mean = fit(trainer)
    model.config.update(config)
    return mean


def save(request: TrainRequest, model: Any, tokenizer: Any) -> None:
    """Write a checkpoint that opens in plain transformers."""
    with loading(request.base, saving=True):
        model.save_pretrained(request.output)
        tokenizer.save_pretrained(request.output)


def _pad(examples: Sequence[Example], pad_id: int) -> dict[str, Tensor]:
    batch = {}
    for name in examples[0]:
        values = [torch.as_tensor(example[name]) for example in examples]
        if values[0].ndim:
            filler = {"input_ids": pad_id, "labels": IGNORED}.get(name, 0)
            batch[name] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=filler)
        else:
            batch[name] = torch.stack(values)
    lengths = torch.tensor([len(example["input_ids"]) for example in examples])
    batch["attention_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return batch
