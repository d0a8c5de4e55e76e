"""onnxruntime-genai, from its own model builder. `precision` and `options` go to the builder."""

import json
import os
import subprocess
import sys

import numpy as np
from generation_common import CHUNK, FIRST, Generating, perplexity, store_perplexity

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def convert(config, folder):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", config["precision"]]
    places = ["-i", config["model"], "-o", folder, "-c", folder / "cache"]
    options = ["--extra_options", "hf_token=false", "prune_lm_head=true", *config["options"]]
    subprocess.run([*builder, *places, *options], check=True)
    runner = Runner({**config, "folder": str(folder)})

    def log_probability(ids):
        generator, total = runner.start([ids[:FIRST]], max_length=CHUNK), 0.0
        for token in ids[FIRST:]:
            logits = generator.get_logits().ravel().astype(np.float64)
            total += logits[token] - logits.max() - np.log(np.exp(logits - logits.max()).sum())
            generator.append_tokens([token])
        return total

    store_perplexity(config, folder, lambda: perplexity(config, log_probability))


class Runner(Generating):
    def __init__(self, config):
        import onnxruntime_genai as genai

        super().__init__(config)
        settings = genai.Config(config["folder"])
        threads = {"session_options": {"intra_op_num_threads": config["threads"]}}
        settings.overlay(json.dumps({"model": {"decoder": threads}}))
        self._genai, self._model = genai, genai.Model(settings)

    def start(self, rows, **lengths):
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(batch_size=len(rows), do_sample=False, **lengths)
        generator = self._genai.Generator(self._model, parameters)
        generator.append_tokens(np.array(rows, np.int32))
        return generator

    def predict(self, inputs, max_new_tokens, min_new_tokens):
        rows = [each.ids for each in self.tokenizer.encode_batch(inputs)]
        size = len(rows[0])
        generator = self.start(rows, max_length=size + max_new_tokens, min_length=size + min_new_tokens)
        while not generator.is_done():
            generator.generate_next_token()
        return self.decoded([generator.get_sequence(row)[size:].tolist() for row in range(len(rows))])
