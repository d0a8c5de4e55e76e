"""How SQuAD's official script compares two answers."""

import re
import string
from collections import Counter

from taskzoo.metrics import precision_recall_f1

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def normalise(text: str) -> str:
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_PUNCTUATION)).split())


def word_f1(gold: str, predicted: str) -> float:
    a, b = Counter(normalise(gold).split()), Counter(normalise(predicted).split())
    return precision_recall_f1((a & b).total(), b.total(), a.total())[2] if a or b else 1.0
