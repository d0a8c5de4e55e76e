"""Fine-tuning to predict the next token, of all the weights or through LoRA."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import peft
import torch
from torch import Tensor

from taskzoo import DataError, InputError, TextEncoder, TrainRequest
from taskzoo.finetune import IGNORED, Example, finetune, open_base, save
from taskzoo.pretrained import tokenizer_json
from taskzoo_generation.checkpoint import AUTO_CLASS, check_cacheable, settings_of
from taskzoo_generation.data import read_examples
from taskzoo_generation.prompts import Prompts

log = logging.getLogger("taskzoo")

USUAL_LENGTH = 1024
FULL_RATE, LORA_RATE = 5e-5, 3e-4


def train_to_continue(request: TrainRequest) -> float:
    texts, options = read_examples(request.data), request.options
    base = open_base(request, AUTO_CLASS, usual_length=USUAL_LENGTH, new_head=False)
    check_cacheable(request.base.name, base.model)
    prompts = Prompts(TextEncoder(tokenizer_json(base.tokenizer), base.max_length), settings_of(base))
    try:
        examples = [example for text in texts for example in examples_of(prompts, text, base.max_length)]
    except InputError as error:
        raise DataError(f"Cannot train {request.base.name} on {', '.join(request.data.sources)}: {error}") from None
    if not examples:
        raise DataError(f"No text in {', '.join(request.data.sources)} has two tokens. Give longer texts.")

    model = base.model
    if options.learning_rate is None:
        request = replace(
            request, options=replace(options, learning_rate=LORA_RATE if options.lora_rank else FULL_RATE)
        )
    adapted = _with_lora(model, options.lora_rank) if options.lora_rank else None
    # LoRA's layers are put into the model itself, which so trains as any other.
    loss = finetune(request, model, examples, _loss, gradient_accumulation_steps=options.accumulate)
    save(request, adapted.merge_and_unload() if adapted else model, base.tokenizer)
    return loss


def examples_of(prompts: Prompts, text: Any, max_length: int) -> Iterator[Example]:
    """Labels are masked by place, never by id, so the end token is learnt even where it also pads."""
    for target in prompts.targets(text, end_text=True):
        for part in target.windows(max_length, max(1, max_length // 8)):
            labels = [token if scored else IGNORED for token, scored in zip(part.tokens, part.scored, strict=True)]
            yield {"input_ids": part.tokens, "labels": labels}


def _loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """Logits are most of a small model's memory, so those of a prompt that every row shares in length are skipped."""
    labels = batch.pop("labels")[:, 1:]
    first = int((labels != IGNORED).any(0).nonzero()[0])
    kept = labels.shape[1] + 1 - first
    logits = model(**batch, use_cache=False, logits_to_keep=kept).logits[:, -kept:-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels[:, first:].flatten())


def _with_lora(model: Any, rank: int) -> Any:
    # GPT-2's dense layers store their weights transposed.
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed)
    adapted = peft.get_peft_model(model, config)
    log.info("Training %d of %d weights", *adapted.get_nb_trainable_parameters())
    return adapted
