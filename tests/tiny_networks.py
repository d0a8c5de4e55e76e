"""Tiny networks of several families and axes, and rows for them, for the tests of the CUDA engine."""

import numpy as np
import torch
import transformers
from torch import nn

from taskzoo import Network, Rows, TextEncoder
from taskzoo.testing import tiny_tokenizer

SETTINGS = {
    "bert": {},
    "distilbert": {"hidden_dim": 64},
    "roberta": {},
    "mpnet": {},
    "albert": {"embedding_size": 16},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 6},
}
PACKABLE = [family for family in SETTINGS if family != "mpnet"]
TOKENIZER = tiny_tokenizer()
ENCODER = TextEncoder(TOKENIZER.backend_tokenizer.to_str(), 64)


class Mean(nn.Module):
    def forward(self, hidden, mask, chosen=1):
        weights = (mask * chosen)[..., None]
        return (hidden * weights).sum(1) / weights.sum(1)


def network(family="bert", axis="token"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    tokens = {"vocab_size": len(TOKENIZER), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, max_position_embeddings=66, initializer_range=0.1, **sizes, **tokens, **SETTINGS[family]
    )
    backbone = transformers.AutoModel.from_config(config).eval()
    for name, parameter in backbone.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.05)
    if axis == "item":
        return Network(backbone, Mean(), axis, family == "bert", extras=("chosen",))
    return Network(backbone, nn.Linear(48, 5), axis, family == "bert")


def random_rows(count, seed=0):
    random = np.random.default_rng(seed)
    lengths = random.choice([1, 2, 5, 17, 40, 64], count)
    rows = Rows.of([random.integers(5, 200, n) for n in lengths], [random.integers(0, 2, n) for n in lengths])
    return rows.with_tokens(chosen=1 - rows.places % 2).at(random.integers(0, lengths.sum(), 1 + count // 2))
