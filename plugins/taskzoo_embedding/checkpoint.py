"""Opening a checkpoint in sentence-transformers, with what its files leave unsaid."""

import re
from dataclasses import replace
from typing import Any

import torch
from sentence_transformers import SentenceTransformer

from taskzoo import ModelError, Source, length_limit
from taskzoo.pretrained import loading, open_pretrained

# E5 models were trained with these prompts. Only their model cards say so, and advise "query" for symmetric tasks.
_E5 = re.compile(r"(^|/)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?$", re.IGNORECASE)
_E5_PROMPTS = {"query": "query: ", "passage": "passage: ", "document": "passage: "}


def open_checkpoint(source: Source, max_length: int | None) -> Any:
    """A plain encoder gets mean pooling."""
    for module in source.json("modules.json") or []:
        if not module["type"].startswith("sentence_transformers."):
            raise ModelError(f"{source.name} has the module {module['type']}, whose code taskzoo does not run.")
    with loading(source):
        model = SentenceTransformer(
            str(source.folder), device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32}
        )
    if _E5.search(source.name) and not any(model.prompts.values()):
        model.prompts = dict(_E5_PROMPTS)
        model.default_prompt_name = "query"
    if hasattr(model[0], "auto_model"):
        # sentence-transformers fills in missing weights at random, and this refuses them.
        inner = (source.json("modules.json") or [{}])[0].get("path", "")
        limit = open_pretrained(
            replace(source, folder=source.folder / inner), "AutoModel", None, new_head=True
        ).max_length
        model.max_seq_length = length_limit(max_length, limit) if max_length else min(model.max_seq_length, limit)
    return model
