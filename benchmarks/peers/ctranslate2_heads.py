"""CTranslate2's int8 encoder under a BERT, DistilBERT or RoBERTa head for a `task`.

CTranslate2 has no such heads, so they run in numpy on just the tokens that need them, with the least decoding that
gives a bundle's fields. Text is cut at `max_length`; a tagger with an `overlap` reads it all, in windows.
"""

import json
from pathlib import Path

import ctranslate2_common
import numpy as np
from ctranslate2_embedding import tokenizer_of

_MLM_LAYERS = {
    "distilbert": ("vocab_transform", "vocab_layer_norm", "vocab_projector", "[MASK]"),
    "roberta": ("lm_head.dense", "lm_head.layer_norm", "lm_head", "<mask>"),
}


def convert(config, folder):
    from safetensors.numpy import load_file

    ctranslate2_common.convert(config, folder)
    family, weights = _described(config)["model_type"], load_file(Path(config["model"], "model.safetensors"))
    head = {name: x for name, x in weights.items() if not name.startswith(f"{family}.")}
    if config["task"] == "fill-mask":
        head[f"{_MLM_LAYERS[family][2]}.weight"] = weights[f"{family}.embeddings.word_embeddings.weight"]
    np.savez(folder / "head.npz", **head)


def _described(config):
    return json.loads(Path(config["model"], "config.json").read_text())


def _softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class Runner:
    def __init__(self, config):
        self._encoder, self._tokenizer = ctranslate2_common.Loaded("Encoder", config), tokenizer_of(config)
        self._head = dict(np.load(Path(config["folder"], "head.npz")))
        described = _described(config)
        self._labels, self._family = described.get("id2label"), described["model_type"]
        self._task, self._overlap = config["task"], config.get("overlap", 0)
        self._decode = getattr(self, "_" + self._task.replace("-", "_"))

    def predict(self, inputs, batch_size, parallel):
        self._encoder.use(parallel)
        if self._task == "fill-mask":
            inputs = [text.replace("[MASK]", _MLM_LAYERS[self._family][3]) for text in inputs]
        texts = [tuple(x.values()) if isinstance(x, dict) else x if isinstance(x, str) else tuple(x) for x in inputs]
        with_offsets = self._task in ("token-classification", "question-answering")
        tokens = (self._tokenizer.encode_batch if with_offsets else self._tokenizer.encode_batch_fast)(texts)
        rows = [row for each in tokens for row in self._windows(each)] if self._overlap else tokens
        return self._decode(inputs, tokens, self._encoder.in_batches(self._encode, rows, batch_size))

    def _windows(self, tokens):
        return [tokens, *(tokens.overflowing if self._overlap else ())]

    def _encode(self, batch):
        types = [each.type_ids for each in batch] if self._family == "bert" else None
        output = self._encoder.model.forward_batch([each.ids for each in batch], token_type_ids=types)
        if types and self._task == "text-classification":
            return np.array(output.pooler_output)[:, None]
        return [row[: len(each)] for row, each in zip(np.array(output.last_hidden_state), batch, strict=True)]

    def _dense(self, name, x):
        return x @ self._head[f"{name}.weight"].T + self._head[f"{name}.bias"]

    def _token_classification(self, inputs, tokens, states):
        results, states = [], iter(states)
        for text, each in zip(inputs, tokens, strict=True):
            entities, kind, previous, windows = [], "", None, self._windows(each)
            for window in windows:
                chances = _softmax(self._dense("classifier", next(states)))
                tags, scores = chances.argmax(1).tolist(), chances.max(1).tolist()
                first, last = (1 + self._overlap // 2 * (window is not edge) for edge in (windows[0], windows[-1]))
                tagged = list(zip(tags, scores, window.word_ids, window.offsets, strict=True))[first:-last]
                for tag, score, word, (start, end) in tagged:
                    if word != previous:
                        prefix, _, label = self._labels[str(tag)].partition("-")
                        if label and (prefix == "B" or label != kind):
                            entities.append({"label": label, "start": start, "score": score})
                        kind, previous = label, word
                    if kind:
                        entities[-1].update(end=end, text=text[entities[-1]["start"] : end])
            results.append(entities)
        return results

    def _question_answering(self, inputs, tokens, states):
        results = []
        for item, each, hidden in zip(inputs, tokens, states, strict=True):
            first = each.sequence_ids.index(1)
            starts, ends = _softmax(self._dense("qa_outputs", hidden[first:-1]).T)
            scores = np.tril(np.triu(starts[:, None] * ends), 29)
            best = np.unravel_index(scores.argmax(), scores.shape)
            a, b = (each.token_to_word(first + int(at)) for at in best)
            start, end = each.word_to_chars(a, 1)[0], each.word_to_chars(b, 1)[1]
            results.append(
                [{"text": item["context"][start:end], "start": start, "end": end, "score": float(scores[best])}]
            )
        return results

    def _fill_mask(self, inputs, tokens, states):
        transform, norm, projector, mask = _MLM_LAYERS[self._family]
        masked = [
            hidden[np.array(each.ids) == self._tokenizer.token_to_id(mask)]
            for each, hidden in zip(tokens, states, strict=True)
        ]
        x = self._dense(transform, np.concatenate(masked))
        x = 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x)))
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        x = x * self._head[f"{norm}.weight"] + self._head[f"{norm}.bias"]
        logits = (row for at in range(0, len(x), 512) for row in self._dense(projector, x[at : at + 512]))

        def candidates(text):
            chances = _softmax(next(logits))
            for at in sorted(np.argpartition(chances, -5)[-5:].tolist(), key=lambda at: -chances[at]):
                token = self._tokenizer.decode([at]).strip().removeprefix("##")
                yield {"token": token, "score": float(chances[at]), "text": text.replace(mask, token, 1)}

        return [[list(candidates(text)) for _ in own] for text, own in zip(inputs, masked, strict=True)]

    def _text_classification(self, inputs, tokens, states):
        x = np.stack([hidden[0] for hidden in states])
        if self._family == "distilbert":
            x = np.maximum(self._dense("pre_classifier", x), 0)
        logits = self._dense("classifier", x)
        best = zip(logits.argmax(1).tolist(), logits.max(1).tolist(), strict=True)
        return [[{"label": self._labels[str(index)], "score": score}] for index, score in best]
