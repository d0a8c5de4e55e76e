"""Untrained checkpoints, for training from nothing. Imports torch."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from taskzoo.errors import ModelError
from taskzoo.fitting.scratch_options import ScratchOptions
from taskzoo.fitting.tokenizer import VOCAB_SIZE, learn, write_tokenizer
from taskzoo.pretrained import TRAINED_LENGTH, loading, position_limit, tokenizer_json
from taskzoo.source import Source, hub_id_of

log = logging.getLogger("taskzoo")


def tokenizer_for(options: ScratchOptions, texts: Iterable[str], needs: Sequence[str]) -> Any:
    """The tokenizer that the options name, or else one trained on `texts`. `needs` are roles, such as "pad_token"."""
    with tempfile.TemporaryDirectory() as folder:
        if options.tokenizer is None:
            write_tokenizer(learn(texts, options.vocab_size or VOCAB_SIZE), Path(folder))
        name = options.tokenizer or folder
        name = str(path) if (path := Path(name).expanduser()).exists() else hub_id_of(name)
        with loading(Source(f"the tokenizer {name}", Path(name))):
            found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if missing := [role for role in needs if getattr(found, role) is None]:
        raise ModelError(f"The tokenizer {name} has no {missing[0]}. Make one with `taskzoo tokenizer train`.")
    # In the class of no architecture, which opens its file as it is. Another would rebuild parts of it.
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tokenizer_json(found)),
        chat_template=found.chat_template,
        **{role: token for role, token in found.special_tokens_map.items() if isinstance(token, str)},
    )


def new_model(options: ScratchOptions, tokenizer: Any, auto_class: str, family: str, length: int, **config: Any) -> Any:
    """A model of a transformers `family`, with seeded random weights, to be trained on `length` tokens at once."""
    layers, heads, width = options.shape
    settings = {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "initializer_range": 0.02 * (768 / width) ** 0.5,  # the usual 0.02 is for a width of 768
        TRAINED_LENGTH: length,
        **{name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")},
    }
    transformers.set_seed(options.seed)
    model = getattr(transformers, auto_class).from_config(
        transformers.AutoConfig.for_model(family, **settings | config)
    )
    log.info("A new model of %s weights, with %s tokens", f"{model.num_parameters():,}", f"{len(tokenizer):,}")
    return model


def write(folder: Path, model: Any, tokenizer: Any) -> None:
    tokenizer.model_max_length = position_limit(model.base_model, tokenizer)
    with loading(Source("the untrained model", folder), saving=True):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
