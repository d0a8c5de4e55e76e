"""Opening a checkpoint in sentence-transformers, with what its files leave unsaid."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling

from taskzoo import ModelError, Source, length_limit
from taskzoo.pretrained import loading, open_pretrained
from taskzoo_embedding.zoo import E5

_E5 = re.compile(r"(^|/)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?$", re.IGNORECASE)


def open_checkpoint(source: Source, max_length: int | None) -> Any:
    """A plain encoder gets mean pooling."""
    for module in source.modules:
        if not (module["type"].startswith("sentence_transformers.") or source.trust_remote_code):
            raise ModelError(
                f"{source.name} has the module {module['type']}, whose code runs only with --trust-remote-code."
            )
    with loading(source):
        model = SentenceTransformer(
            str(source.folder),
            device="cpu",
            local_files_only=True,
            trust_remote_code=source.trust_remote_code,
            model_kwargs={"dtype": torch.float32},
        )
    supplied: Mapping[str, Any] = source.supplied or (E5 if _E5.search(source.name) else {})
    if "prompts" in supplied and not any(model.prompts.values()):
        model.prompts = dict(supplied["prompts"])
        model.default_prompt_name = supplied.get("default_prompt")
    if hasattr(model[0], "auto_model"):
        # sentence-transformers fills in missing weights at random, and this refuses them.
        inner = source.modules[0]["path"] if source.modules else ""
        limit = open_pretrained(
            replace(source, folder=source.folder / inner), "AutoModel", None, new_head=True
        ).max_length
        model.max_seq_length = length_limit(max_length, limit) if max_length else min(model.max_seq_length, limit)
    return model


def with_pooling(model: Any, mode: str, *, bare: bool = False) -> Any:
    """The model with another pooling. A `bare` one also loses its prompts and the modules after pooling."""
    transformer, pooling, *later = model
    if bare:
        return SentenceTransformer(modules=[transformer, Pooling(pooling.embedding_dimension, mode)], device="cpu")
    if later and pooling.pooling_output_dimension != pooling.embedding_dimension:
        raise ModelError("The base joins several poolings, and its later modules need them all. Leave out --pooling.")
    model[1] = Pooling(pooling.embedding_dimension, mode, pooling.include_prompt)
    return model
