"""all-MiniLM-L6-v2, text in and vectors out. Data: stsb/en-dev.csv, stsb/en-train.csv and scifact/corpus.jsonl."""

from functools import partial

import numpy as np

from frame import MEMORY, STARTUP, Case, Peer, Target, Workload, agreement, sample, split
from taskzoo import TEXT, Data
from taskzoo.bench.machine import describe_machine
from taskzoo.metrics import spearman
from taskzoo_embedding.data import read_examples
from taskzoo_embedding.predict import unit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZES = {"batch_size": (1, 2, 4, 8, 16, 32, 64, 128, 256)}


def cases(data, scale):
    pairs, training = (list(read_examples(Data.of(data / f"stsb/en-{x}.csv"), "scoring")) for x in ("dev", "train"))
    sentences = list(dict.fromkeys(each.texts[side] for side in (0, 1) for each in pairs))
    short = sample(sentences, len(sentences), scale)
    abstracts = [record.values["text"] for record in Data.of(data / "scifact/corpus.jsonl").records(TEXT)]
    long = sample(abstracts, 128, scale)
    alone = sample(sentences, 300, scale)
    workload = partial(Workload, agreement=agreement.vectors)
    workloads = [
        workload("short", split(short, 3), sample(sentences, 512, scale), quality=partial(_spearman, pairs=pairs)),
        workload("long", split(long, 4), sample(abstracts, 16, scale)),
        workload("one sentence", split(alone, 25), sample(sentences, 30, scale), per_call=1),
    ]

    calibration = sample([each.texts[0] for each in training], 100)
    backends = [
        Peer("st-torch", "sentence_transformers_backend", None, {"backend": "torch"}, BATCH_SIZES),
        _backend("st-onnx", "optimum", backend="onnx"),
        _backend("st-onnx-int8", "optimum", backend="onnx", int8=True),
        # The recipe meant for AVX-512 has signed weights, which are faster on AVX2 as well.
        _backend("st-onnx-int8-signed", "optimum", backend="onnx", int8=True, recipe="avx512"),
        _backend("st-openvino", "openvino", backend="openvino"),
        _backend("st-openvino-int8", "openvino", backend="openvino", int8=True, calibration=calibration),
    ]
    settings = {**BATCH_SIZES, "parallel": ("inter", "intra")}
    ctranslate2 = Peer("ctranslate2-int8", "ctranslate2_embedding", "ctranslate2", {"max_length": 256}, settings, True)

    best = {"peers": [peer.name for peer in backends], "label": "sentence-transformers' best backend"}
    vnni = any("vnni" in feature for feature in describe_machine(1)["features"])
    targets = [
        Target("short", ratio=2.5, **best),
        Target("long", ratio=1.8, **best),
        *(Target(name, [ctranslate2.name], 2 if vnni else 1.25) for name in ("short", "long")),
        Target("one sentence", ratio=2, **best),
        Target(STARTUP, ratio=10, **best),
        Target(MEMORY, ratio=2.5, **best),
    ]
    return [Case("minilm", MODEL, workloads, [*backends, ctranslate2], targets)]


def _backend(name, environment, **config):
    settings = {"torch_threads": (1,), **BATCH_SIZES}
    return Peer(name, "sentence_transformers_backend", environment, config, settings, converts=True)


def _spearman(inputs, results, pairs):
    """Only if all the pairs' sentences were run."""
    vectors = dict(zip(inputs, unit(np.array(results)), strict=True))
    if not all(text in vectors for each in pairs for text in each.texts):
        return {}
    cosines = [vectors[each.texts[0]] @ vectors[each.texts[1]] for each in pairs]
    return {"Spearman": spearman([each.target for each in pairs], cosines)}
