"""Fine-tuning to predict the next token, of all the weights or through LoRA."""

import copy
import logging
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from tokenizers import processors
from torch import Tensor

from taskzoo import Data, DataError, InputError, TrainRequest
from taskzoo.finetune import IGNORED, Example, finetune, open_base, save, save_into
from taskzoo.fitting import scratch
from taskzoo.fitting.scratch_options import ScratchOptions
from taskzoo.fitting.store import blocks
from taskzoo.pretrained import Pretrained
from taskzoo_generation.checkpoint import AUTO_CLASS, check_cacheable, settings_of
from taskzoo_generation.data import each_example, texts_of
from taskzoo_generation.prompts import Prompts

log = logging.getLogger("taskzoo")

USUAL_LENGTH, SCRATCH_LENGTH = 1024, 256


def train_model(request: TrainRequest) -> float:
    base = open_base(request, AUTO_CLASS, usual_length=USUAL_LENGTH, new_head=False)
    model, rank = base.model, request.options.lora_rank
    check_cacheable(request.base.name, model)
    # LoRA's layers are put into the model itself, which so trains as any other.
    adapted = _with_lora(model, rank) if rank else None

    def save_merged(folder: Path) -> None:
        """From a copy, as merging and parting again would round the weights that are still being trained."""
        save_into(folder, request, copy.deepcopy(adapted).merge_and_unload() if adapted else model, base.tokenizer)

    loss = finetune(request, model, _examples(request, base), _loss, save=save_merged)
    save(request, adapted.merge_and_unload() if adapted else model, base.tokenizer)
    return loss


def write_untrained(options: ScratchOptions, data: Data, folder: Path, max_length: int | None) -> None:
    """A Llama. Its tokenizer puts a start token before a prompt, and nothing after it."""
    texts = (text for example in each_example(data) for text in texts_of(example))
    tokenizer = scratch.tokenizer_for(options, texts, needs=("eos_token",))
    start = tokenizer.bos_token or tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[start, "$A"], pair=[start, "$A", "$B"], special_tokens=[(start, tokenizer.convert_tokens_to_ids(start))]
    )
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    length, (_, _, width) = max_length or SCRATCH_LENGTH, options.shape
    # Llama's feed-forward layer has three matrices, so this width gives it the weights of the usual two.
    settings = {"max_position_embeddings": length, "intermediate_size": width // 3 * 8, "tie_word_embeddings": True}
    scratch.write(folder, scratch.new_model(options, tokenizer, AUTO_CLASS, "llama", length, **settings), tokenizer)


def examples_of(prompts: Prompts, text: Any, max_length: int) -> Iterator[Example]:
    """Labels are masked by place, never by id, so the end token is learnt even where it also pads."""
    for target in prompts.targets(text, end_text=True):
        for part in target.windows(max_length, max(1, max_length // 8)):
            labels = [token if scored else IGNORED for token, scored in zip(part.tokens, part.scored, strict=True)]
            yield {"input_ids": part.tokens, "labels": labels}


def _examples(request: TrainRequest, base: Pretrained) -> Iterator[Example]:
    prompts = Prompts(base.encoder(), settings_of(base))

    def packed(texts: Iterable[Any]) -> Iterator[Example]:
        """Each text keeps its start and end tokens, so the model still learns to begin and to stop."""
        tokens = (target.tokens for text in texts for target in prompts.targets(text, end_text=True))
        for block in blocks(tokens, base.max_length, overlap=1):
            if len(block) > 1:
                yield {"input_ids": block, "labels": [IGNORED, *block[1:]]}

    def apart(texts: Iterable[Any]) -> Iterator[Example]:
        return (example for text in texts for example in examples_of(prompts, text, base.max_length))

    try:
        for plain, texts in groupby(each_example(request.data), lambda example: isinstance(example, str)):
            yield from (packed if plain and request.options.pack else apart)(texts)
    except InputError as error:
        raise DataError(f"Cannot train {request.base.name} on {', '.join(request.data.sources)}: {error}") from None


def _loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """Logits are most of a small model's memory, so the head gets only the places whose next token is scored."""
    labels = batch.pop("labels")[:, 1:]
    scored = labels != IGNORED
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, :-1][scored][None]):
        logits = model(**batch, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.squeeze(0).float(), labels[scored])


def _with_lora(model: Any, rank: int) -> Any:
    import peft  # which takes a second

    # GPT-2's dense layers store their weights transposed.
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed)
    adapted = peft.get_peft_model(model, config)
    log.info("Training %d of %d weights", *adapted.get_nb_trainable_parameters())
    return adapted
