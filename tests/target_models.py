"""A tiny model of each task, traced once and exported to any target. The gate gets a sample of its usual text."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

import taskzoo
from taskzoo import Rows, exporting
from taskzoo.testing import tiny_checkpoint, tiny_decoder
from taskzoo_export.standard import builder

SCRATCH = tempfile.TemporaryDirectory()
GPU_TARGETS = ("onnx-cuda", "tensorrt")
# Between them: rotary positions, sliding windows, token types, an offset of positions, attention outside
# transformers' interface, shared key heads and a tied head.
MODELS = {
    "embedding": lambda path: tiny_checkpoint(path, "modernbert", max_length=160),
    "ner": lambda path: tiny_checkpoint(path, "bert", "AutoModelForTokenClassification", num_labels=3),
    "qa": lambda path: tiny_checkpoint(path, "distilbert", "AutoModelForQuestionAnswering"),
    "mlm": lambda path: tiny_checkpoint(path, "roberta", "AutoModelForMaskedLM"),
    "classification": lambda path: tiny_checkpoint(path, "mpnet", "AutoModelForSequenceClassification", num_labels=1),
    "generation": lambda path: tiny_decoder(
        path, "qwen3", 320, tie_word_embeddings=True, use_sliding_window=True, sliding_window=8, max_window_layers=1
    ),
}
ENCODERS = [task for task in MODELS if task != "generation"]
_traces, _trace, _describe = {}, builder.trace, exporting._describe


@cache
def checkpoint(task):
    return MODELS[task](Path(SCRATCH.name, task))


@cache
def in_torch(task):
    return taskzoo.load(checkpoint(task), task=task, threads=1)


@cache
def exported(task, target, precision, **options):
    output = Path(tempfile.mkdtemp(dir=SCRATCH.name), "bundle")
    return export(checkpoint(task), output, task=task, target=target, precision=precision, **options)


def export(source, output, **options):
    def trace(*arguments, **keywords):
        if source not in _traces:
            _traces[source] = _trace(*arguments, **keywords)
        return _traces[source].clone()

    def describe(*arguments):
        whole = _describe(*arguments)
        return replace(whole, samples=_few(whole.samples, 14), calibration=_few(whole.calibration, 40))

    with patch.object(builder, "trace", trace), patch.object(exporting, "_describe", describe):
        return taskzoo.export(source, output, **{"threads": 1, "device": "cpu", **options})


def _few(inputs, count):
    inputs = [each for each in inputs if len(repr(each)) < 600]
    return inputs[:: max(1, len(inputs) // count)]


def mixed_rows(model, count=9, seed=0, positions=11):
    """Rows of many lengths up to the longest, in a form that the model's engine takes."""
    random, longest = np.random.default_rng(seed), model.max_length
    lengths = [longest, 1, longest - 9, *random.integers(2, longest, max(0, count - 3))][:count]
    rows = Rows.of([random.integers(5, 200, n) for n in lengths], [random.integers(0, 2, n) for n in lengths])
    return rows.at(rows.starts if model.task == "classification" else random.integers(0, sum(lengths), positions))


def assert_close(actual, expected, precision="fp32"):
    tolerance = {"fp32": 1e-4, "fp16": 0.01}[precision]
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def assert_runs_as_torch(model, precision, count=9):
    rows = mixed_rows(model, count)
    if precision == "int8":  # whose fixed scales are for text, not for random tokens
        with taskzoo.counting():
            rows = model.pipeline.encoder.texts(taskzoo.gate_texts()[1 : count + 1])
        rows = rows.at(rows.starts + (model.task == "mlm"))
        if model.task == "mlm":
            rows.tokens["input_ids"][rows.positions] = model.pipeline.encoder.tokenizer.token_to_id("<mask>")
    actual, expected = (each.pipeline.engine.run(rows) for each in (model, in_torch(model.task)))
    if precision == "int8":
        assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
    else:
        assert_close(actual, expected, precision)


def assert_decodes_as_torch(decoder, precision="fp32", steps=40):
    """Forks, cuts and steps of random groups, with sequences that reach the limit and make the cache grow."""
    exact, random = in_torch("generation").pipeline.engine, np.random.default_rng(0)
    limit, held = in_torch("generation").max_length, {}

    def step(sizes):
        tokens = {pair: random.integers(5, 200, size).tolist() for pair, size in sizes.items()}
        feeds = [[taskzoo.Feed(x[side], y, min(len(y), 3)) for x, y in tokens.items()] for side in range(2)]
        actual, expected = decoder.step(feeds[0]), exact.step(feeds[1])
        rows = range(sum(feed.logits for feed in feeds[0]))
        assert_close(np.stack(list(map(actual.whole, rows))), np.stack(list(map(expected.whole, rows))), precision)
        for pair, size in sizes.items():
            held[pair] += size

    for size in (limit - 1, 1, 63, 7):
        held[pair := (decoder.open(limit), exact.open(limit))] = 0
        step({pair: size})
    step(dict.fromkeys(held, 1))
    for _ in range(steps):
        pair = max(held, key=held.get) if random.random() < 0.5 else list(held)[random.integers(len(held))]
        length, choice = int(random.integers(held[pair] // 2 + 1, held[pair] + 1)), random.random()
        if choice < 0.5:
            held[decoder.fork(pair[0], length, limit), exact.fork(pair[1], length, limit)] = length
        elif choice < 0.6 and len(held) > 2:
            decoder.close(pair[0]), exact.close(pair[1]), held.pop(pair)
        elif choice < 0.7:
            decoder.truncate(pair[0], length), exact.truncate(pair[1], length)
            held[pair] = length
        else:
            going = [each for each in held if held[each] < limit - 5 and random.random() < 0.9]
            step({each: int(random.choice([1, 1, 1, 1, 5])) for each in going})
    for ours, theirs in held:
        decoder.close(ours), exact.close(theirs)
