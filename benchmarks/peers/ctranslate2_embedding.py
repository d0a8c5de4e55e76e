"""A mean-pooled encoder on CTranslate2 in int8, with batches sorted by length. `max_length` cuts the text."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tokenizers import Tokenizer


def convert(config, folder):
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(config["model"], copy_files=["tokenizer.json"])
    converter.convert(str(folder), quantization="int8", force=True)


class Runner:
    def __init__(self, config):
        # CTranslate2 imports these for its converters if it finds them. A deployment would not have them.
        sys.modules.update(torch=None, transformers=None)
        self._config, self._workers = config, None
        self._tokenizer = Tokenizer.from_file(f"{config['folder']}/tokenizer.json")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(config["max_length"])

    def predict(self, inputs, batch_size, parallel):
        """`parallel` is "intra" for all threads on one batch, or "inter" for one batch on each thread."""
        self._open(self._config["threads"] if parallel == "inter" else 1)
        ids = [each.ids for each in self._tokenizer.encode_batch_fast(inputs)]
        order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        batches = [[ids[index] for index in order[at : at + batch_size]] for at in range(0, len(ids), batch_size)]
        pooled = np.concatenate(list((self._pool.map if len(batches) > 1 else map)(self._embed, batches)))
        vectors = np.empty_like(pooled)
        vectors[order] = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        return vectors

    def results(self, returned):
        return returned.tolist()

    def _open(self, workers):
        if workers != self._workers:
            import ctranslate2

            self._workers, self._pool = workers, ThreadPoolExecutor(workers)
            self._encoder = ctranslate2.Encoder(
                self._config["folder"],
                compute_type="int8",
                inter_threads=workers,
                intra_threads=self._config["threads"] // workers,
            )

    def _embed(self, batch):
        output = self._encoder.forward_batch(batch)
        hidden = np.asarray(output.last_hidden_state)
        return np.stack([row[: len(ids)].mean(0) for row, ids in zip(hidden, batch, strict=True)])
