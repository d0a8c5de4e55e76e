"""Helpers for the torch side of a plugin. Import this only inside `train` and `export`."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from taskzoo.errors import ModelError, OutputError, TaskzooError, needs_extra
from taskzoo.model import length_limit
from taskzoo.source import Source
from taskzoo.text import TextEncoder

with needs_extra("export", "Opening a checkpoint"):
    import torch
    import transformers


log = logging.getLogger("taskzoo")

# transformers' stand-in for "no limit" is 1e30.
_NO_LIMIT = 10**9

TRAINED_LENGTH = "trained_length"
"""In the config of a model trained from nothing. Later positions have learnt nothing, so this is its usual limit."""


def set_up_torch(device: str, threads: int) -> None:
    """Refuse a device that PyTorch cannot use, and set its thread count."""
    if device == "cuda" and not torch.cuda.is_available():
        raise ModelError("PyTorch finds no CUDA device. Install a CUDA build and a driver, or use --device cpu.")
    torch.set_num_threads(threads)


@contextmanager
def loading(source: Source, *, saving: bool = False) -> Iterator[None]:
    """Load or save without the libraries' progress bars and reports, and give their errors a remedy."""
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
        if saving:
            raise OutputError(
                f"Cannot write the checkpoint ({cause}). Free some space, then go on with --resume."
            ) from error
        raise ModelError(
            f"Cannot load {source.name} ({type(error).__name__}: {cause}). Check that it is complete and opens "
            "in transformers; code that comes with a model runs only with --trust-remote-code."
        ) from error
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()


@dataclass(frozen=True)
class Pretrained:
    """A transformers model with a task's head, in fp32, and its tokenizer."""

    model: Any
    tokenizer: Any
    max_length: int

    def encoder(self) -> TextEncoder:
        """Tokenises as the model's pipeline will."""
        return TextEncoder(tokenizer_json(self.tokenizer), self.max_length)


def open_pretrained(
    source: Source,
    auto_class: str,
    max_length: int | None,
    *,
    usual_length: int = _NO_LIMIT,
    new_head: bool = False,
    **config: Any,
) -> Pretrained:
    """Open a checkpoint with a transformers auto class, such as "AutoModelForMaskedLM".

    transformers fills in missing weights at random. Here that is an error, except in the head if `new_head` is set.
    Without a `max_length` the limit is the model's, up to `usual_length` and to the length it was trained on.
    """
    with loading(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=source.trust_remote_code
        )
        model, report = getattr(transformers, auto_class).from_pretrained(
            source.folder,
            dtype=torch.float32,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **config,
        )
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # what transformers makes of no tokenizer files
        raise ModelError(f"{source.name} has no tokenizer files. Save its tokenizer into the same folder.")
    missing = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    # BERT keeps the first layer of its classifier, the pooler, in the backbone.
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    in_backbone = [name for name in missing if name.startswith(prefix) and "pooler." not in name]
    if in_backbone or (missing and not new_head):
        remedy = "Download or save it again." if in_backbone else "Train it for this task first."
        raise ModelError(
            f"{source.name} lacks weights that {type(model).__name__} needs, such as {(in_backbone or missing)[0]}, "
            f"or has them in another size. {remedy}"
        )
    if missing and prefix:
        log.info("%s has no head for this data, so a new one is trained", source.name)
    limit = position_limit(model.base_model, tokenizer)
    usual = min(limit, usual_length, getattr(model.config, TRAINED_LENGTH, limit))
    return Pretrained(model, tokenizer, length_limit(max_length, limit) if max_length else usual)


def labels_of(model: Any) -> list[str]:
    """The name of each of a classifier's outputs."""
    return [str(name) for _, name in sorted(model.config.id2label.items())]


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
