"""Masks in text, and the choice of what to mask."""

import re
import zlib
from functools import cache

import numpy as np

from taskzoo.words import word_spans

MASK = "[MASK]"
MASKED_SHARE = 0.15


@cache
def mask_pattern(own: str = MASK) -> re.Pattern[str]:
    """Both usual spellings, and a model's own."""
    return re.compile("|".join(map(re.escape, (own, MASK, "<mask>"))))


def generator_for(text: str, seed: int = 0) -> np.random.Generator:
    """Seeded by the text, so that its masks do not depend on its neighbours."""
    return np.random.default_rng([seed, zlib.crc32(text.encode())])


def with_masks(text: str) -> str:
    """A text with one word masked, or up to four if it is long. A text that has a mask stays as it is."""
    if mask_pattern().search(text):
        return text
    spans = [(start, end) for start, end in word_spans(text) if text[start].isalnum()] or [(len(text), len(text))]
    chosen = generator_for(text).choice(len(spans), min(1 + len(spans) // 50, 4), replace=False)
    for start, end in sorted((spans[index] for index in chosen), reverse=True):
        text = text[:start] + MASK + text[end:]
    return text
