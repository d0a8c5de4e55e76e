"""The models and the text of table.py. Neither was used in tuning taskzoo."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from frame import Peer, agreement
from taskzoo import Data
from taskzoo_mlm.masks import MASK, MASKED_SHARE, with_masks
from taskzoo_qa.data import read_examples

PASSAGE_WORDS = 150
NEW_TOKENS = 16
ENCODER_BASE = "intfloat/e5-small-v2"
"""What `train` starts from, where the task's own model would take too long."""
CONLL_TYPES = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}
RELEVANCE = {"entailment": 1.0, "neutral": 0.5, "contradiction": 0.0}


class Texts:
    def __init__(self, data: Path) -> None:
        self._data = data
        lines = [x for path in sorted(data.glob("mnli/*.tsv")) for x in path.read_text("utf-8").splitlines()[1:]]
        self.pairs = [line.split("\t") for line in lines]
        self._sentences = list(dict.fromkeys(x for _, *both in self.pairs for x in both if 4 <= len(x.split()) <= 40))

    def of(self, length: str | int, chance: random.Random, count: int) -> list[str]:
        """Different sentences ("short"), passages ("long"), or documents of `length` words."""
        if length == "short":
            return chance.sample(self._sentences, count)
        size = PASSAGE_WORDS if length == "long" else int(length)
        return [" ".join(" ".join(chance.choices(self._sentences, k=size // 4)).split()[:size]) for _ in range(count)]

    def scored(self, first: str, second: str) -> list[dict[str, Any]]:
        return [{first: a, second: b, "score": RELEVANCE[label]} for label, a, b in self.pairs]

    def sentences(self) -> list[dict[str, Any]]:
        return [{"text": text} for text in self._sentences]

    def tagged(self) -> list[dict[str, Any]]:
        text = (self._data / "wnut17/dev.conll").read_text("utf-8")
        for own, known in CONLL_TYPES.items():
            text = text.replace(f"-{own}\n", f"-{known}\n")
        blocks = [[line.split("\t") for line in block.splitlines()] for block in text.strip().split("\n\n")]
        return [{"tokens": [word for word, _ in x], "tags": [tag for _, tag in x]} for x in blocks]

    def questions(self) -> list[dict[str, Any]]:
        examples = read_examples(Data.of(self._data / "squad/train-head.json"))
        return [{**x.input, "answer_start": x.answers[0][0], "answer": x.answers[0][1]} for x in examples]


@dataclass(frozen=True)
class Case:
    task: str
    model: str
    peers: Sequence[Peer]
    agreement: Callable[[Sequence[Any], Sequence[Any]], Mapping[str, float]]
    inputs: Callable[[str | int, random.Random, int], list[Any]]
    """As `Texts.of`."""
    document_words: int
    """Of the shorter of two long documents."""
    labelled: Callable[[], list[dict[str, Any]]]
    """Records for `evaluate` and `train`."""
    unlabelled: Callable[[dict[str, Any]], list[Any]]
    """What a peer must run to score a record."""
    base: str = ENCODER_BASE
    training: Callable[[], list[dict[str, Any]]] | None = None
    """Other records for `train`."""
    options: Mapping[str, Any] = field(default_factory=dict)


def cases(data: Path) -> list[Case]:
    texts = Texts(data)

    def paired(length, chance, count):
        both = zip(texts.of("short", chance, count), texts.of(length, chance, count), strict=True)
        return [{"text": query, "text_pair": text} for query, text in both]

    def asked(length, chance, count):
        """A question with the sentence that holds its answer, its paragraph, or a document that ends in that."""
        chosen = chance.choices([x for x in questions if 600 < len(x["context"]) < 1200], k=count)
        if length == "short":
            parts = [(x["context"][: x["answer_start"]], x["context"][x["answer_start"] :]) for x in chosen]
            contexts = [before.rpartition(". ")[2] + after.partition(". ")[0] for before, after in parts]
        else:
            before = [""] * count if length == "long" else [f"{x} " for x in texts.of(length, chance, count)]
            contexts = [text + x["context"] for text, x in zip(before, chosen, strict=True)]
        return [{"question": x["question"], "context": context} for x, context in zip(chosen, contexts, strict=True)]

    def hidden(record):
        words = record["text"].split()
        places = random.Random(0).sample(range(len(words)), max(1, round(MASKED_SHARE * len(words))))
        return [" ".join(MASK if at in places else word for at, word in enumerate(words))]

    def heads(task, max_length=512, **config):
        return [_ctranslate2("heads", task=task, max_length=max_length, **config)]

    questions = texts.questions()
    llama = {"flags": [], "programs": os.environ.get("LLAMA_CPP_NATIVE", "")}
    return [
        Case(
            task="embedding",
            model="intfloat/e5-small-v2",
            peers=[_ctranslate2("embedding", max_length=512, prompt="query: ")],
            agreement=agreement.vectors,
            inputs=texts.of,
            document_words=100_000,
            labelled=lambda: texts.scored("sentence1", "sentence2"),
            unlabelled=lambda x: [x["sentence1"], x["sentence2"]],
        ),
        Case(
            task="classification",
            model="cross-encoder/ms-marco-TinyBERT-L2-v2",
            peers=heads("text-classification"),
            agreement=agreement.scores,
            inputs=paired,
            document_words=100_000,
            labelled=lambda: texts.scored("text", "text_pair"),
            unlabelled=lambda x: [{"text": x["text"], "text_pair": x["text_pair"]}],
            training=lambda: [{"text": text, "label": label} for label, _, text in texts.pairs],
        ),
        Case(
            task="ner",
            model="dslim/distilbert-NER",
            peers=heads("token-classification", 128, overlap=30),
            agreement=agreement.entities,
            inputs=texts.of,
            document_words=600,
            labelled=texts.tagged,
            unlabelled=lambda x: [" ".join(x["tokens"])],
        ),
        Case(
            task="qa",
            model="deepset/tinyroberta-squad2",
            peers=heads("question-answering", 384),
            agreement=agreement.answers,
            inputs=asked,
            document_words=600,
            labelled=lambda: questions,
            unlabelled=lambda x: [{"question": x["question"], "context": x["context"]}],
        ),
        Case(
            task="mlm",
            model="FacebookAI/roberta-base",
            peers=heads("fill-mask"),
            agreement=agreement.tokens,
            inputs=lambda *arguments: list(map(with_masks, texts.of(*arguments))),
            document_words=20_000,
            labelled=texts.sentences,
            unlabelled=hidden,
            base="google/bert_uncased_L-2_H-128_A-2",
        ),
        Case(
            task="generation",
            model="distilbert/distilgpt2",
            peers=[_ctranslate2("generation"), Peer("llama.cpp", "llama_cpp_generation", "gguf", llama, converts=True)],
            agreement=agreement.texts,
            inputs=texts.of,
            document_words=80,
            labelled=texts.sentences,
            unlabelled=lambda x: [x["text"]],
            base="distilbert/distilgpt2",
            options={"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS},
        ),
    ]


def _ctranslate2(script: str, **config: Any) -> Peer:
    sizes = {} if script == "generation" else {"batch_size": (1, 2, 4, 8, 16, 32, 64)}
    settings = {**sizes, "parallel": ("inter", "intra")}
    return Peer("CTranslate2", f"ctranslate2_{script}", "ctranslate2", config, settings, converts=True)
