"""Perplexity, and ROUGE and BLEU where the data has references."""

import math
from typing import Any

from taskzoo import DataError, EvaluateRequest, Scores
from taskzoo.metrics import bleu, rouge
from taskzoo_generation.data import read_examples, split

_LENGTH_ALLOWED = 2
"""A text may run to this many times its reference's tokens, so that one which never ends costs little."""


def score(request: EvaluateRequest) -> Scores:
    model: Any = request.model
    examples = read_examples(request.data)
    scored = model.likelihood(examples)
    if not (tokens := sum(each.tokens for each in scored)):
        raise DataError(f"No text in {', '.join(request.data.sources)} has two tokens. Give longer texts.")
    loss = -sum(each.log_probability for each in scored) / tokens
    metrics = {"perplexity": math.exp(min(loss, 700)), "loss": loss}

    # Limits are rounded up to powers of two, so that prompts share batches.
    groups: dict[int, list[tuple[Any, str]]] = {}
    for (prompt, reference), each in zip(map(split, examples), scored, strict=True):
        if reference is not None:
            groups.setdefault(1 << max(_LENGTH_ALLOWED * each.tokens - 1, 8).bit_length(), []).append(
                (prompt, reference)
            )
    if groups:
        texts, references = [], []
        for limit, members in groups.items():
            results = model.predict([prompt for prompt, _ in members], temperature=0, max_new_tokens=limit)
            texts += [result.text.strip() for result in results]
            references += [[reference.strip()] for _, reference in members]
        metrics |= {**rouge(texts, references), "bleu": bleu(texts, references)}
    return Scores("perplexity", metrics, len(examples), higher_is_better=False)
