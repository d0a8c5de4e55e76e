"""Embedding on a GPU, text in to vectors out: python benchmarks/gpu.py --data DIR

Reads stsb/en-{train,dev,test}.csv and scifact/corpus.jsonl from DIR. Contestants load and compile side by side, each
group in a process of its own, and are then timed in turn while the others sleep.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

import taskzoo
from taskzoo.gate import Gate
from taskzoo.model import find

BATCH_SIZES = {"sentences": (128, 256, 512, 1024), "abstracts": (32, 64, 128, 256)}
ABSTRACTS = 2048
LONE_INPUTS = 100
ROUNDS = 3
THROUGHPUT_TARGET = 2
LATENCY_TARGET = 5

_group = None


def timed(call):
    """Every contestant returns an array on the host, so the device has finished when the clock stops."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def scored_pairs(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def read_workloads(data):
    pairs = [pair for split in ("train", "dev", "test") for pair in scored_pairs(data / "stsb" / f"en-{split}.csv")]
    sentences = list(dict.fromkeys(text for pair in pairs for text in pair[:2]))
    with (data / "scifact" / "corpus.jsonl").open(encoding="utf-8-sig") as file:
        abstracts = [f"{each['title']} {each['text']}" for each in map(json.loads, file)]
    draw = random.Random(0).sample
    return {"sentences": draw(sentences, len(sentences)), "abstracts": draw(abstracts, min(ABSTRACTS, len(abstracts)))}


class Ours:
    def __init__(self, path, workloads):
        self.path, self.workloads, self.calls, self.warm_up_s = path, workloads, {}, {}
        self.models = {}
        for name in ("taskzoo", "taskzoo, warm_up()"):
            start = time.perf_counter()
            model = self.models[name] = taskzoo.load(path, device="cuda")
            if name != "taskzoo":
                model.warm_up()
            model.predict(["One sentence."])
            self.warm_up_s[name] = time.perf_counter() - start
            self.calls[name] = lambda texts, _, model=model: model.predict(texts)
            for texts in workloads.values():
                model.predict(texts)

    def sizes(self, workload):
        return (None,)

    def quality(self):
        """The gate's measures against sentence-transformers in fp32, on its own text and some of the timed text."""
        found = find(self.path)
        export = found.plugin.call("export", taskzoo.ExportRequest(found.stored))
        export.network.backbone.cuda()
        export.network.head.cuda()
        samples = [*export.samples, *(text for texts in self.workloads.values() for text in texts[:200])]
        gate = Gate(samples, export.reference.observe(samples), None, 0)
        verdicts = {name: gate.judge(model, exact=False) for name, model in self.models.items()}
        return {
            f"{name} ({self.models[name].pipeline.engine.mode})": ("passes: " if verdict.passed else "FAILS: ")
            + ", ".join(f"{measure.name} {measure.value:.6f}" for measure in verdict.measures)
            for name, verdict in verdicts.items()
        }

    def limits(self):
        """Inputs a second for each stage alone, and for the matrix products at the rate of one large product."""
        square = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
        flops = (
            10 * 2 * 8192**3 / min(timed(lambda: [square @ square for _ in range(10)][-1][0, 0].item()) for _ in "ab")
        )
        config = transformers.AutoConfig.from_pretrained(find(self.path).stored.folder)
        width, limits = config.hidden_size, {}
        for workload, texts in self.workloads.items():
            tokenise = partial(self.models["taskzoo"].pipeline.encoder.texts, texts)
            rows = tokenise()
            per_layer = rows.lengths.sum() * (8 * width + 4 * config.intermediate_size) + 4 * (rows.lengths**2).sum()
            stages = {f"engine of {x}": partial(y.pipeline.engine.run, rows) for x, y in self.models.items()}
            limits[workload] = {
                "mean tokens": rows.lengths.mean(),
                f"products at {flops / 1e12:.0f} TFLOP/s": len(texts)
                * flops
                / (per_layer * width * config.num_hidden_layers),
                **{x: len(texts) / min(timed(y) for _ in "abc") for x, y in {"tokenising": tokenise, **stages}.items()},
            }
        return limits


class Peers:
    def __init__(self, path, workloads, compiled=False):
        start = time.perf_counter()
        self.model = SentenceTransformer(path, device="cuda", model_kwargs={"dtype": torch.float16})
        self.backbone = self.model[0].auto_model
        if compiled:
            self.backbone.forward = torch.compile(self.backbone.forward, dynamic=True)
        suffix = " fp16, compiled" if compiled else " fp16"
        self.calls = {f"sentence-transformers{suffix}": self.encode, f"transformers{suffix}": self.loop}
        self.encode(workloads["sentences"][:64], 64)
        self.warm_up_s = {f"sentence-transformers{suffix}": time.perf_counter() - start}
        # cuDNN plans its attention for each new shape, so every shape to be timed is seen first.
        for workload, texts in workloads.items():
            for call in self.calls.values():
                for size in self.sizes(workload):
                    call(texts, size)

    def sizes(self, workload):
        return BATCH_SIZES[workload]

    def encode(self, texts, batch_size):
        return self.model.encode(texts, batch_size=batch_size, show_progress_bar=False)

    @torch.inference_mode()
    def loop(self, texts, batch_size):
        """A careful hand-written loop: sorted by length, through numpy, and with one copy back at the end."""
        order, parts = np.argsort([-len(text) for text in texts], kind="stable"), []
        cut = {"padding": True, "truncation": True, "max_length": self.model.max_seq_length, "return_tensors": "np"}
        for first in range(0, len(texts), batch_size):
            batch = self.model.tokenizer([texts[index] for index in order[first : first + batch_size]], **cut)
            feed = {name: torch.from_numpy(values).cuda() for name, values in batch.items()}
            mask = feed["attention_mask"][..., None]
            parts.append(torch.nn.functional.normalize((self.backbone(**feed)[0] * mask).sum(1) / mask.sum(1)))
        return torch.cat(parts).float().cpu().numpy()[np.argsort(order)]


def start(kind, path, workloads):
    global _group
    warnings.simplefilter("ignore", taskzoo.TruncationWarning)
    transformers.utils.logging.disable_progress_bar()
    torch.ones(1, device="cuda")
    _group = kind(path, workloads)
    _group.workloads = workloads
    return _group.warm_up_s


def ask(method):
    return getattr(_group, method)()


def sweep(workload):
    texts = _group.workloads[workload]
    return {
        name: min(_group.sizes(workload), key=lambda size: timed(partial(call, texts, size)))
        for name, call in _group.calls.items()
    }


def bulk(workload, sizes):
    texts = _group.workloads[workload]
    return {name: len(texts) / timed(partial(call, texts, sizes[name])) for name, call in _group.calls.items()}


def lone():
    texts = _group.workloads["sentences"][:LONE_INPUTS]
    return {
        name: 1000 * statistics.median(timed(partial(call, [text], 1)) for text in texts)
        for name, call in _group.calls.items()
    }


def gather(groups, *call):
    return {name: value for group in groups for name, value in group.submit(*call).result().items()}


def medians(groups, *call):
    rounds = [gather(groups, *call) for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def report(title, figures, ratio, target):
    print(f"\n{title}")
    for name, value in figures.items():
        verdict = f"{ratio(value):6.2f}x  target {target}x {'met' if ratio(value) >= target else 'MISSED'}"
        print(f"  {name:<50}{value:>10,.{3 if value < 100 else 0}f}  {verdict if name.startswith('taskzoo') else ''}")


def race(title, groups):
    for name, verdict in gather(groups[:1], ask, "quality").items():
        print(f"\n{title}, {name} {verdict}")
    limits = gather(groups[:1], ask, "limits")
    for workload in BATCH_SIZES:
        sizes = gather(groups, sweep, workload)
        rates = medians(groups, bulk, workload, sizes)
        best = max(rate for name, rate in rates.items() if sizes[name])
        named = {name + (f", batch {sizes[name]}" if sizes[name] else ""): rate for name, rate in rates.items()}
        report(f"{title}, {workload} a second", named, lambda rate, best=best: rate / best, THROUGHPUT_TARGET)
        print("  limits: " + "; ".join(f"{name} {value:,.0f}" for name, value in limits[workload].items()))
    gather(groups[:2], lone)
    times = medians(groups[:2], lone)
    eager = min(value for name, value in times.items() if not name.startswith("taskzoo"))
    report(f"{title}, ms for one sentence", times, lambda value: eager / value, LATENCY_TARGET)


def train(path, data, scratch):
    """Seconds from files to a saved checkpoint for one epoch of STS-B in bf16, and its Spearman on the dev set."""
    from datasets import Dataset
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

    file = data / "stsb" / "en-train.csv"

    def ours(output, steps):
        taskzoo.train("embedding", file, output, base=path, device="cuda", max_steps=steps)

    @redirect_stdout(sys.stderr)
    def stock(output, steps):
        firsts, seconds, scores = zip(*scored_pairs(file), strict=True)
        columns = {"first": firsts, "second": seconds, "score": [float(score) / 5 for score in scores]}
        model = SentenceTransformer(path, device="cuda", model_kwargs={"dtype": torch.float32})
        same = {"num_train_epochs": 1, "per_device_train_batch_size": 32, "learning_rate": 2e-5, "warmup_steps": 0.1}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
        arguments = SentenceTransformerTrainingArguments(
            output, max_steps=steps or -1, bf16=True, seed=0, **same, **quiet
        )
        SentenceTransformerTrainer(
            model, arguments, Dataset.from_dict(columns), loss=CosineSimilarityLoss(model)
        ).train()
        model.save(output, create_model_card=False)

    lines = []
    # The first, untimed, meets every shape of batch.
    stock(str(scratch / "warm"), None)
    for name, run in {"taskzoo": ours, "sentence-transformers": stock}.items():
        seconds = timed(partial(run, str(scratch / name), None))
        score = taskzoo.evaluate(scratch / name, data / "stsb" / "en-dev.csv", device="cuda").value
        lines.append(f"  {name:<50}{seconds:>10.1f} s  Spearman {score:.4f}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="A BERT with mean pooling.")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device.")
    workloads = read_workloads(arguments.data)
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}")
    print(", ".join(f"{len(texts):,} {name}" for name, texts in workloads.items()))
    with tempfile.TemporaryDirectory() as scratch:
        # Empty caches, so that the warm-up times are those of a first run.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor", TRITON_CACHE_DIR=f"{scratch}/triton")
        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, model_max_length=512)
        tokenizer.save_pretrained(f"{scratch}/base")
        transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer))).save_pretrained(f"{scratch}/base")
        models = {Path(arguments.model).name: arguments.model, "BERT-base (random weights)": f"{scratch}/base"}
        process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        kinds = (Ours, Peers, partial(Peers, compiled=True))
        groups = {title: [process() for _ in kinds] for title in models}
        starts = [
            (title, group.submit(start, kind, path, workloads))
            for title, path in models.items()
            for group, kind in zip(groups[title], kinds, strict=True)
        ]
        print("\nSeconds from load to first vector, with all contestants starting at once")
        for title, started in starts:
            for name, seconds in started.result().items():
                print(f"  {title + ', ' + name:<70}{seconds:>6.1f}")
        for title in models:
            race(title, groups[title])
        trained = groups[next(iter(models))][1].submit(train, arguments.model, arguments.data, Path(scratch)).result()
        print(f"\n{next(iter(models))}, one epoch of STS-B in bf16\n{trained}")


if __name__ == "__main__":
    main()
