"""Perplexity, and ROUGE and BLEU where the data has references."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from taskzoo import DataError, EvaluateRequest, MissingExtraError, Scores, option
from taskzoo.metrics import bleu, rouge
from taskzoo_generation.data import Example, read_examples, split

log = logging.getLogger("taskzoo")

_LENGTH_ALLOWED = 2
"""A text may run to this many times its reference's tokens, so that one which never ends costs little."""


@dataclass(frozen=True)
class GenerationEvaluateOptions:
    generate: bool = option(True, "Also answer each prompt, for ROUGE and BLEU. That takes most of the time.")


def score(request: EvaluateRequest) -> Scores:
    model: Any = request.model
    examples = read_examples(request.data)
    scored = model.likelihood(examples)
    if not (tokens := sum(each.tokens for each in scored)):
        raise DataError(f"No text in {', '.join(request.data.sources)} has two tokens. Give longer texts.")
    loss = -sum(each.log_probability for each in scored) / tokens
    metrics = {"perplexity": math.exp(min(loss, 700)), "loss": loss}
    if (request.options or GenerationEvaluateOptions()).generate:
        try:
            metrics |= _overlap(model, examples, [each.tokens for each in scored])
        except MissingExtraError as error:
            log.warning("ROUGE and BLEU are left out. %s", error)
    return Scores("perplexity", metrics, len(examples), higher_is_better=False)


def _overlap(model: Any, examples: Sequence[Example], lengths: Sequence[int]) -> dict[str, float]:
    # Limits are rounded up to powers of two, so that prompts share batches.
    groups: dict[int, list[tuple[Any, str]]] = {}
    for (prompt, reference), tokens in zip(map(split, examples), lengths, strict=True):
        if reference is not None:
            groups.setdefault(1 << max(_LENGTH_ALLOWED * tokens - 1, 8).bit_length(), []).append((prompt, reference))
    texts, references = [], []
    for limit, members in groups.items():
        results = model.predict([prompt for prompt, _ in members], temperature=0, max_new_tokens=limit)
        texts += [result.text.strip() for result in results]
        references += [[reference.strip()] for _, reference in members]
    return {**rouge(texts, references), "bleu": bleu(texts, references)} if texts else {}
