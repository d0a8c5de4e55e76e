"""The training loop of tasks built on a transformers model. Import this only inside `train`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor

from taskzoo.errors import DataError
from taskzoo.fitting import processes
from taskzoo.fitting.arguments import training_arguments
from taskzoo.fitting.loop import fit_in_place
from taskzoo.fitting.quick import can_unpad
from taskzoo.fitting.store import Store, by_length, shuffled, stored
from taskzoo.pretrained import TRAINED_LENGTH, Pretrained, loading, open_pretrained, takes_token_types
from taskzoo.rows import Rows
from taskzoo.train_request import TrainRequest

T = TypeVar("T")

_VALIDATED = 128
"""Examples for the validation loss, which is only plotted. The scores come from all the evaluation data."""

IGNORED = -100
"""In `labels`, a token that adds nothing to the loss."""

Example = Mapping[str, Any]
"""Keywords of the model's forward: `input_ids`, other sequences as long as it, and single numbers."""

Loss = Callable[[Any, dict[str, Tensor]], Tensor]
"""From the model and a padded batch, which also has an `attention_mask`, to the batch's mean loss."""


def open_base(request: TrainRequest, auto_class: str, **settings: Any) -> Pretrained:
    """The model to train. A head that it lacks is made from the seed. `settings` go to `open_pretrained`."""
    transformers.set_seed(request.options.seed)
    base = open_pretrained(request.base, auto_class, request.max_length, **{"new_head": True, **settings})
    if base.max_length > getattr(base.model.config, TRAINED_LENGTH, base.max_length):
        setattr(base.model.config, TRAINED_LENGTH, base.max_length)
    return base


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


def validation_sample(items: Sequence[T]) -> list[T]:
    """Enough for a validation loss, spread evenly, as files are often sorted by label."""
    return list(items[:: max(1, -(-len(items) // _VALIDATED))])


def finetune(
    request: TrainRequest,
    model: Any,
    examples: Iterable[Example],
    loss: Loss | None = None,
    *,
    validation: Sequence[Example] = (),
    save: Callable[[Path], object] | None = None,
) -> float:
    """Train `model`, leave its best weights in it, and return the mean loss, by default its own.

    `examples` are read once and kept on disk, so they may come from a generator. `validation` gives the validation
    loss. `save` writes a checkpoint for scoring: by default the model, with the base's tokenizer.
    """
    settings = training_arguments(request) | {"remove_unused_columns": False}
    tokenizer = cache(partial(_tokenizer_of, request))
    with stored(examples, request.run.folder) as store:
        if not len(store):
            raise DataError(
                f"{', '.join(request.data.sources)} has nothing to learn from. Give more, or longer, texts."
            )
        trainer = _Trainer(
            _WithLoss(model, loss),
            transformers.TrainingArguments(**settings),
            partial(_pad, pad_id=getattr(model.config, "pad_token_id", None) or 0),
            store,
            validation or None,
        )
        trainer.can_return_loss = True
        request.run.note("training_rows", len(store))
        request.run.note("training_tokens", store.tokens)
        return fit_in_place(request, trainer, save or (lambda folder: save_into(folder, request, model, tokenizer())))


def save(request: TrainRequest, model: Any, tokenizer: Any) -> None:
    """Write the run's checkpoint, which opens in plain transformers."""
    if not processes.rank():
        save_into(request.output, request, model, tokenizer)


def save_into(folder: Path, request: TrainRequest, model: Any, tokenizer: Any) -> None:
    with loading(request.base, saving=True):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


class _WithLoss(torch.nn.Module):
    """Mixed precision and the exchange of gradients wrap a module's forward, so the loss must lie inside one."""

    def __init__(self, model: Any, loss: Loss | None) -> None:
        super().__init__()
        self.model = model
        self._loss: Loss = loss or (lambda model, batch: model(**batch).loss)

    def forward(self, num_items_in_batch: Tensor | None = None, **batch: Tensor) -> dict[str, Tensor]:
        """Where there are labels, a batch counts by its share of all those in the step."""
        share = (
            1 if num_items_in_batch is None else (batch["labels"] != IGNORED).sum() / num_items_in_batch.clamp(min=1)
        )
        return {"loss": self._loss(self.model, batch) * share}


class _Trainer(transformers.Trainer):  # type: ignore[misc]
    def _get_train_sampler(self, store: Store) -> "_Order":
        return _Order(self, store)


class _Order:
    """Each epoch's order, from the seed alone. Where padding costs work, examples of like length share a batch."""

    def __init__(self, trainer: Any, store: Store) -> None:
        self._trainer, self._store = trainer, store
        self._grouped = not can_unpad(trainer.model.model.base_model)

    def __len__(self) -> int:
        return len(self._store)

    def __iter__(self) -> Iterator[int]:
        arguments = self._trainer.args
        seed = arguments.seed, int(self._trainer.state.epoch or 0)
        order = shuffled(len(self), *seed)
        return by_length(order, self._store.length, arguments.train_batch_size, *seed) if self._grouped else order


def _tokenizer_of(request: TrainRequest) -> Any:
    with loading(request.base):
        source = request.base
        return transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)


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
