"""What the generation contestants share: the form of their results, and one definition of perplexity."""

import json
import math
from pathlib import Path

from tokenizers import Tokenizer

CHUNK, CHUNKS = 256, 8
FIRST = CHUNK // 2 + 1
"""As llama-perplexity does, the tokens of each chunk are scored from this place on."""


def tokenizer_of(config):
    return Tokenizer.from_file(f"{config['model']}/tokenizer.json")


def perplexity(config, log_probability):
    """Of `config["text"]`. `log_probability(ids)` adds up those of `ids[FIRST:]`."""
    ids = tokenizer_of(config).encode(config["text"]).ids
    total = sum(log_probability(ids[start : start + CHUNK]) for start in range(0, CHUNK * CHUNKS, CHUNK))
    return math.exp(-total / (CHUNKS * (CHUNK - FIRST)))


def store_perplexity(config, folder, measure):
    """Keeps `measure()`, if there is a text to score. It does not change from run to run."""
    if "text" in config:
        Path(folder, "perplexity.json").write_text(json.dumps(measure()))


class Generating:
    """The base of a runner whose `predict` gives the text and the new token ids of each prompt."""

    def __init__(self, config):
        self.config, self.tokenizer = config, tokenizer_of(config)

    def decoded(self, rows):
        return list(zip(self.tokenizer.decode_batch(rows), rows, strict=True))

    def perplexity(self):
        return json.loads(Path(self.config["folder"], "perplexity.json").read_text())

    def results(self, returned):
        scores = {"perplexity": self.perplexity()} if "text" in self.config else {}
        return [{"token_ids": list(ids), **scores} for _, ids in returned]
