"""A run's options as the arguments of a transformers Trainer. Imports torch."""

from typing import Any

import torch

from taskzoo.errors import InputError
from taskzoo.train_request import TrainRequest

_NARROWEST_FOR_BF16 = 256
"""On a CPU, a narrower model spends more on converting than it saves."""


def training_arguments(request: TrainRequest) -> dict[str, Any]:
    """Keywords for transformers' TrainingArguments, or for a subclass of it."""
    options, precision = request.options, _precision(request)
    request.run.note("precision", precision)
    return {
        "output_dir": str(request.output),
        "num_train_epochs": options.epochs,
        "max_steps": options.max_steps or -1,
        "per_device_train_batch_size": options.batch_size,
        "per_device_eval_batch_size": options.batch_size,
        "gradient_accumulation_steps": options.accumulate,
        "learning_rate": options.learning_rate,
        "warmup_steps": options.warmup if options.warmup_steps is None else options.warmup_steps,
        "weight_decay": options.weight_decay,
        "optim": "adamw_torch_fused",
        "seed": options.seed,
        "use_cpu": request.device == "cpu",
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "dataloader_pin_memory": request.device == "cuda",
        "save_strategy": "no",
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "report_to": "none",
        "disable_tqdm": True,
    }


def _precision(request: TrainRequest) -> str:
    asked: str = request.options.precision
    if request.device == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        if asked == "bf16" and not native:
            raise InputError("This GPU has no bf16. Use --precision fp16.")
        return asked if asked != "auto" else "bf16" if native else "fp16"
    if asked == "fp16":
        raise InputError("Training in fp16 needs --device cuda. On a CPU, use --precision bf16 or fp32.")
    if asked != "auto":
        return asked
    config = request.base.config
    width = next((config[key] for key in ("hidden_size", "dim", "n_embd") if key in config), 0)
    return "bf16" if width >= _NARROWEST_FOR_BF16 and torch.cpu._is_avx512_bf16_supported() else "fp32"
