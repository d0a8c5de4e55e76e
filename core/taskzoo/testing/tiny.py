"""Tiny seeded models for a plugin's tests. They are made in a moment and need no network."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from taskzoo.samples import calibration_texts

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert")
_BYTE_LEVEL = ("roberta", "xlm-roberta", "modernbert")
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:{{ message.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def tiny_tokenizer(family: str = "bert", max_length: int = 64) -> Any:
    """WordPiece, or byte-level BPE for the families that use it, with the special tokens where RoBERTa has them."""
    byte_level = family in _BYTE_LEVEL
    names = (
        ("<s>", "<pad>", "</s>", "<unk>", "<mask>") if byte_level else ("[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]")
    )
    cls, pad, sep, unk, mask = names
    text = " ".join(calibration_texts())
    if byte_level:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        merges = [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
        merges += [(a, b) for a in "aeiou" for b in "nrstl"]
        tokens = [*names, *alphabet, *(a + b for a, b in merges)]
        backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.post_processor = processors.RobertaProcessing((sep, 2), (cls, 0), add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        letters = [chr(code) for code in range(33, 127)]
        words = sorted({word for word in text.split() if word.isascii() and word.isalpha() and len(word) > 1})
        tokens = [*names, *letters, *(f"##{letter}" for letter in letters), *words]
        backend = Tokenizer(models.WordPiece({token: n for n, token in enumerate(tokens)}, unk_token=unk))
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.post_processor = processors.BertProcessing((sep, 2), (cls, 0))
        backend.decoder = decoders.WordPiece()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        cls_token=cls,
        pad_token=pad,
        sep_token=sep,
        unk_token=unk,
        mask_token=mask,
        model_max_length=max_length,
        model_input_names=["input_ids", *(["token_type_ids"] if family == "bert" else []), "attention_mask"],
    )


def tiny_checkpoint(
    folder: Path, family: str = "bert", auto_class: str = "AutoModel", max_length: int = 64, **config: Any
) -> Path:
    """Save a random two-layer encoder of one of `FAMILIES`, with the head of a transformers auto class."""
    tokenizer = tiny_tokenizer(family, max_length)
    settings: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "hidden_dim" if family == "distilbert" else "intermediate_size": 128,
        "max_position_embeddings": max_length + (2 if family in ("roberta", "xlm-roberta", "mpnet") else 0),
        "pad_token_id": 1,
        "bos_token_id": 0,
        "eos_token_id": 2,
        # With the usual 0.02, every input gives nearly the same output, and no comparison could fail.
        "initializer_range": 0.1,
    }
    if family == "modernbert":
        settings.update(local_attention=8, global_attn_every_n_layers=2, cls_token_id=0, sep_token_id=2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, auto_class).from_config(
            transformers.AutoConfig.for_model(family, **settings | config)
        )
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_decoder(
    folder: Path,
    family: str = "llama",
    max_length: int = 96,
    generation: Mapping[str, Any] | None = None,
    **config: Any,
) -> Path:
    """GPT-2 as it comes, with no start token, template or padding token of its own; the others as chat models."""
    plain = family == "gpt2"
    heads: dict[str, Any] = {} if plain else {"num_key_value_heads": 2, "head_dim": 16}
    tokenizer = tiny_tokenizer("roberta", max_length)
    tiny_checkpoint(folder, family, "AutoModelForCausalLM", max_length, vocab_size=len(tokenizer), **heads | config)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A" if plain else "<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    tokenizer.chat_template = None if plain else _CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    settings = {"bos_token_id": 0, "eos_token_id": 2, **(generation or {})}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder
