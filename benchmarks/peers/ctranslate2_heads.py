"""CTranslate2's int8 encoder under a BERT or DistilBERT head for a `task`.

CTranslate2 has no such heads, so they run in numpy on just the tokens that need them, with the least decoding that
gives an answer: one window, and no scores for entities or spans.
"""

import json
from pathlib import Path

import ctranslate2_embedding
import numpy as np


def convert(config, folder):
    from ctranslate2.converters import TransformersConverter
    from safetensors.numpy import load_file
    from transformers import AutoTokenizer

    TransformersConverter(config["model"]).convert(str(folder), quantization="int8", force=True)
    AutoTokenizer.from_pretrained(config["model"]).backend_tokenizer.save(str(folder / "tokenizer.json"))
    weights = load_file(Path(config["model"], "model.safetensors"))
    head = {name: x for name, x in weights.items() if not name.startswith(("bert.", "distilbert."))}
    if config["task"] == "fill-mask":
        head["vocab_projector.weight"] = weights["distilbert.embeddings.word_embeddings.weight"]
    np.savez(folder / "head.npz", **head)


class Runner(ctranslate2_embedding.Runner):
    def __init__(self, config):
        super().__init__(config)
        self._head = dict(np.load(Path(config["folder"], "head.npz")))
        described = json.loads(Path(config["model"], "config.json").read_text())
        self._labels, self._has_types = described.get("id2label"), described["model_type"] == "bert"
        self._decode = getattr(self, "_" + config["task"].replace("-", "_"))

    def predict(self, inputs, batch_size, parallel):
        self._open(self._config["threads"] if parallel == "inter" else 1)
        texts = [tuple(x.values()) if isinstance(x, dict) else x if isinstance(x, str) else tuple(x) for x in inputs]
        tokens = self._tokenizer.encode_batch(texts)
        order = sorted(range(len(tokens)), key=lambda index: -len(tokens[index]))
        batches = [[tokens[index] for index in order[at : at + batch_size]] for at in range(0, len(order), batch_size)]
        states = [x for batch in (self._pool.map if len(batches) > 1 else map)(self._encode, batches) for x in batch]
        return self._decode(inputs, tokens, [states[at] for at in np.argsort(order)])

    def results(self, returned):
        return returned

    def _encode(self, batch):
        types = [each.type_ids for each in batch] if self._has_types else None
        output = self._encoder.forward_batch([each.ids for each in batch], token_type_ids=types)
        if self._has_types and self._config["task"] == "text-classification":
            return np.array(output.pooler_output)[:, None]
        return [row[: len(each)] for row, each in zip(np.array(output.last_hidden_state), batch, strict=True)]

    def _dense(self, name, x):
        return x @ self._head[f"{name}.weight"].T + self._head[f"{name}.bias"]

    def _token_classification(self, inputs, tokens, states):
        results = []
        for each, hidden in zip(tokens, states, strict=True):
            entities, kind, previous = [], "", None
            tags = self._dense("classifier", hidden).argmax(1).tolist()
            for tag, word, (start, end) in list(zip(tags, each.word_ids, each.offsets, strict=True))[1:-1]:
                if word != previous:
                    prefix, _, label = self._labels[str(tag)].partition("-")
                    if label and (prefix == "B" or label != kind):
                        entities.append({"label": label, "start": start})
                    kind, previous = label, word
                if kind:
                    entities[-1]["end"] = end
            results.append(entities)
        return results

    def _question_answering(self, inputs, tokens, states):
        results = []
        for item, each, hidden in zip(inputs, tokens, states, strict=True):
            first = each.sequence_ids.index(1)
            starts, ends = self._dense("qa_outputs", hidden[first:-1]).T
            scores = np.tril(np.triu(np.exp(starts[:, None] + ends)), 29)
            a, b = (each.token_to_word(first + int(at)) for at in np.unravel_index(scores.argmax(), scores.shape))
            start, end = each.word_to_chars(a, 1)[0], each.word_to_chars(b, 1)[1]
            results.append([{"text": item["context"][start:end], "start": start}])
        return results

    def _fill_mask(self, inputs, tokens, states):
        masked = [hidden[each.tokens.index("[MASK]")] for each, hidden in zip(tokens, states, strict=True)]
        x = self._dense("vocab_transform", np.stack(masked))
        x = 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x)))
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        x = x * self._head["vocab_layer_norm.weight"] + self._head["vocab_layer_norm.bias"]
        results = []
        for logits in self._dense("vocab_projector", x):
            best = sorted(np.argpartition(logits, -5)[-5:].tolist(), key=lambda at: -logits[at])
            results.append([[{"token": self._tokenizer.id_to_token(at).removeprefix("##")} for at in best]])
        return results

    def _text_classification(self, inputs, tokens, states):
        x = np.stack([hidden[0] for hidden in states])
        if not self._has_types:
            x = np.maximum(self._dense("pre_classifier", x), 0)
        logits = self._dense("classifier", x)
        return [[{"label": self._labels[str(row.argmax())], "score": float(row.max())}] for row in logits]
