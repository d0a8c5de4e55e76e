"""Helpers for the torch side of a plugin. Import this only inside `train` and `export`."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from taskzoo.errors import ModelError, TaskzooError, needs_extra
from taskzoo.source import Source
from taskzoo.task import TrainRequest

with needs_extra("export", "Opening a checkpoint"):
    import torch
    import transformers

# transformers' stand-in for "no limit" is 1e30.
_NO_LIMIT = 10**9


@contextmanager
def loading(source: Source) -> Iterator[None]:
    """Load without the libraries' progress bars and reports, and give their errors a remedy."""
    logs = transformers.utils.logging
    verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    except (TaskzooError, ModuleNotFoundError):
        raise
    except Exception as error:  # safetensors, tokenizers and transformers share no base class
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot load {source.name} ({type(error).__name__}: {cause}). Check that it is complete and opens "
            "in transformers; code that comes with a model is never run."
        ) from error
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()


def position_limit(backbone: Any, tokenizer: Any) -> int:
    """The most tokens that a backbone can take."""
    limit = getattr(backbone.config, "max_position_embeddings", None) or -1
    if limit < 0:
        return int(tokenizer.model_max_length) if tokenizer.model_max_length < _NO_LIMIT else 512
    return int(limit) - position_offset(backbone)


def position_offset(backbone: Any) -> int:
    """The position id of a row's first token. RoBERTa's family counts on from the padding id."""
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def takes_token_types(backbone: Any, tokenizer: Any) -> bool:
    """Whether the model's own library would feed it `token_type_ids`."""
    accepted = "token_type_ids" in inspect.signature(backbone.forward).parameters
    return accepted and "token_type_ids" in tokenizer.model_input_names


def tokenizer_json(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise ModelError(f"{type(tokenizer).__name__} has no form in the tokenizers library, which bundles need.")
    return str(backend.to_str())


def training_arguments(request: TrainRequest) -> dict[str, Any]:
    """Keywords for transformers' TrainingArguments, or for a subclass of it."""
    options = request.options
    return {
        "output_dir": str(request.output),
        "num_train_epochs": options.epochs,
        "max_steps": options.max_steps or -1,
        "per_device_train_batch_size": options.batch_size,
        "learning_rate": options.learning_rate,
        "warmup_steps": options.warmup,
        "seed": options.seed,
        "use_cpu": request.device == "cpu",
        "bf16": request.device == "cuda" and torch.cuda.is_bf16_supported(),
        "dataloader_pin_memory": request.device == "cuda",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": not sys.stderr.isatty(),
    }


def fit(trainer: Any) -> float:
    """Run a transformers Trainer, keeping its prints off standard output, and return the mean loss."""
    with redirect_stdout(sys.stderr):
        loss = float(trainer.train().training_loss)
    if not all(parameter.isfinite().all() for parameter in trainer.model.parameters()):
        raise ModelError("Training diverged: some weights are NaN or infinite. Lower --learning-rate.")
    return loss
