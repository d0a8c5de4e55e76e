"""A mean-pooled encoder on CTranslate2 in int8. `max_length` cuts the text, and any `prompt` goes before it."""

import numpy as np
from ctranslate2_common import Loaded, convert  # noqa: F401
from tokenizers import Tokenizer


def tokenizer_of(config):
    tokenizer = Tokenizer.from_file(f"{config['folder']}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(config["max_length"], stride=config.get("overlap", 0))
    return tokenizer


class Runner:
    def __init__(self, config):
        self._encoder, self._tokenizer = Loaded("Encoder", config), tokenizer_of(config)
        self._prompt = config.get("prompt", "")

    def predict(self, inputs, batch_size, parallel):
        self._encoder.use(parallel)
        ids = [each.ids for each in self._tokenizer.encode_batch_fast([self._prompt + text for text in inputs])]
        pooled = np.stack(self._encoder.in_batches(self._embed, ids, batch_size))
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    def results(self, returned):
        return returned.tolist()

    def _embed(self, batch):
        output = self._encoder.model.forward_batch(batch)
        return [row[: len(ids)].mean(0) for row, ids in zip(np.asarray(output.last_hidden_state), batch, strict=True)]
