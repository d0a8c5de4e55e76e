"""PyTorch against ONNX Runtime against TensorRT, by task, batch size and length: python benchmarks/targets.py

A figure is the median milliseconds from token ids on the host to the network's output on the host, over interleaved
rounds. For generation it is a prompt of that length and 32 greedy tokens. Quality is the task's own measure of
agreement with its library in fp32, on the gate's text; for a compiled decoder, that of its modules uncompiled.
Bundles are exported on first use and kept in .work/targets.
"""

import argparse
import copy
import json
import logging
import re
import statistics
import time
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers

import taskzoo
from frame.cache import WORK
from taskzoo import Feed, Rows
from taskzoo.bench.machine import describe_machine, machine_line
from taskzoo.bench.report import number
from taskzoo.cli.common import show_table
from taskzoo.cpu import thread_count
from taskzoo.forward import Forward
from taskzoo.host import Host
from taskzoo.model import find
from taskzoo.pretrained import set_up_torch

NEW_TOKENS = 32
ROUNDS = 3
QUALITY_SAMPLES = 64
HALF = {"cuda": torch.float16, "cpu": torch.bfloat16}
BUNDLES = {
    "cuda": [("onnx-cuda", "fp16"), ("tensorrt", "fp32"), ("tensorrt", "fp16"), ("tensorrt", "int8")],
    "cpu": [("onnx-portable", "fp32"), ("onnx", "auto")],
}


class PyTorch:
    """The stock modules, with the library's own attention; for generation, its `generate`."""

    def __init__(self, found, export, device, dtype, compiled=False):
        self.device, self.network, self.options = device, export.network, {}
        self.forward = copy.deepcopy(Forward(export.network)).to(device, dtype)
        if export.network.causal:
            if compiled and device == "cpu":
                raise taskzoo.InputError("transformers compiles `generate` on a GPU only.")
            self.whole = transformers.AutoModelForCausalLM.from_pretrained(found.stored.folder, dtype=dtype).to(device)
            self.options = {"cache_implementation": "static"} if compiled else {}
        elif compiled:
            self.forward = torch.compile(
                self.forward, dynamic=True, mode="reduce-overhead" if device == "cuda" else None
            )

    def run(self, rows):
        axis = self.network.axis
        return taskzoo.assemble(rows, axis, map(self._run, taskzoo.equal_length_batches(rows, axis, 1 << 20)))

    @torch.inference_mode()
    def _run(self, batch):
        output = self.forward(*(torch.from_numpy(batch.feed[name]).to(self.device) for name in self.network.inputs))
        return batch.destination, output.float().cpu().numpy()

    def write(self, rows):
        ids = torch.from_numpy(rows.tokens["input_ids"]).view(len(rows), -1).to(self.device)
        sizes = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
        self.whole.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **sizes, **self.options).cpu()


def write(decoder, rows):
    prompts = rows.tokens["input_ids"].reshape(len(rows), -1).tolist()
    feeds = [Feed(decoder.open(len(each) + NEW_TOKENS), each, 1) for each in prompts]
    for _ in range(NEW_TOKENS):
        logits = decoder.step(feeds)
        feeds = [Feed(feed.sequence, logits.top(row, 1)[0].tolist(), 1) for row, feed in enumerate(feeds)]
    for feed in feeds:
        decoder.close(feed.sequence)


def bundle_engine(found, target, precision, max_length, arguments):
    device = arguments.device
    max_batch = max(arguments.batch) if device == "cuda" else None
    name = re.sub(r"[^\w.]+", "-", f"{found.stored.name} {target} {precision} {max_length} {max_batch}")
    if arguments.export or not (WORK / "targets" / name).exists():
        settings = {"target": target, "precision": precision, "max_length": max_length, "max_batch": max_batch}
        taskzoo.export(found.stored.folder, WORK / "targets" / name, task=found.plugin.name, device=device, **settings)
    return taskzoo.load(WORK / "targets" / name, device=device, threads=arguments.threads).pipeline.engine


def packed_engine(found, max_length):
    model = found.load("cuda", max_length=max_length)
    model.warm_up()
    return model.pipeline.engine


def contestants(found, export, arguments):
    """By name, what makes its engine."""
    device, half = arguments.device, HALF[arguments.device]
    stock, name = partial(PyTorch, found, export, device), str(half).removeprefix("torch.")
    makers = {
        "PyTorch float32": partial(stock, torch.float32),
        f"PyTorch {name}": partial(stock, half),
        "PyTorch compiled": partial(stock, half if device == "cuda" else torch.float32, compiled=True),
    }
    if device == "cuda" and not export.network.causal:
        makers["taskzoo's torch engine"] = partial(packed_engine, found, export.max_length)
    for target, precision in BUNDLES[device]:
        makers[f"{target} {precision}"] = partial(bundle_engine, found, target, precision, export.max_length, arguments)
    return {name: make for name, make in makers.items() if not any(word in name for word in arguments.without)}


def rows_of(encoder, network, batch, length):
    """Real tokens, with one chosen position a row."""
    ids = np.resize(encoder.encode([" ".join(taskzoo.gate_texts()[:100])])[0].ids, (batch, length))
    rows = Rows.of(ids.tolist())
    return rows.with_tokens(**{name: np.ones_like(rows.places) for name in network.extras}).at(rows.starts)


def milliseconds(call, least_s):
    times, end = [], time.perf_counter() + least_s
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def measure(task, model, arguments):
    found = find(model, task)
    describe = partial(found.plugin.call, "export")
    causal = describe(taskzoo.ExportRequest(found.stored)).network.causal
    export = describe(taskzoo.ExportRequest(found.stored, max(arguments.length) + NEW_TOKENS * causal))
    encoder = taskzoo.TextEncoder(export.tokenizer_json, export.max_length)
    samples, expected = export.samples[:: max(1, len(export.samples) // QUALITY_SAMPLES)], None
    result, calls = {"task": task, "model": found.stored.name, "contestants": {}, "not_run": {}}, {}
    for name, make in contestants(found, export, arguments).items():
        logging.getLogger("taskzoo").info("%s: starting %s", task, name)
        try:
            engine = make()
        except taskzoo.TaskzooError as error:
            result["not_run"][name] = str(error)
            continue
        model = taskzoo.Model(found.plugin, engine, encoder, export.settings)
        expected = expected or export.reference.observe(list(map(model.pipeline.check, samples)))
        measures = model.pipeline.agreement(expected, model.observe(samples))
        quality = {each.name: each.value for each in measures}
        result["contestants"][name] = {"quality": quality, "passes": all(each.passed for each in measures), "ms": {}}
        calls[name] = getattr(engine, "write", partial(write, engine)) if causal else engine.run
    for batch, length in product(arguments.batch, arguments.length):
        rows, rounds = rows_of(encoder, export.network, batch, length), defaultdict(list)
        for call in [*calls.values()] * 3:  # compiles, and records CUDA graphs
            call(rows)
        for turn in range(ROUNDS):
            for name in list(calls)[:: -1 if turn % 2 else 1]:
                rounds[name].append(milliseconds(partial(calls[name], rows), arguments.seconds))
        for name, times in rounds.items():
            result["contestants"][name]["ms"][f"{batch} x {length}"] = statistics.median(times)
    return result


def show(result):
    entries = result["contestants"]
    base = next(iter(entries.values()), {"ms": {}})["ms"]
    rows = [
        [
            name,
            *(f"{number(ms)} ({base[shape] / ms:.1f}x)" for shape, ms in entry["ms"].items()),
            "{} {:.5f}".format(*next(iter(entry["quality"].items()))) + ("" if entry["passes"] else ", FAILS the gate"),
        ]
        for name, entry in entries.items()
    ]
    show_table(["ms, batch x length", *base, "Quality"], rows, f"{result['task']}: {result['model']}")
    for name, reason in result["not_run"].items():
        print(f"{name} was not run: {reason}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK[=MODEL]", help="By default, every task's default model.")
    parser.add_argument("--device", choices=list(BUNDLES), default="cuda")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--length", type=int, nargs="+", default=[32, 128, 384])
    parser.add_argument("--without", nargs="+", default=[], metavar="WORD", help="Leave out contestants so named.")
    parser.add_argument("--seconds", type=float, default=0.3, help="The least time of one turn.")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--export", action="store_true", help="Export the bundles again.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write the figures here too.")
    arguments = parser.parse_args()
    logging.getLogger("taskzoo").addHandler(logging.StreamHandler())
    logging.getLogger("taskzoo").setLevel(logging.INFO)
    threads = thread_count(arguments.threads)
    set_up_torch(arguments.device, threads)
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "cpu"
    report = {"machine": describe_machine(threads, card), "torch": torch.__version__, "tasks": []}
    print(f"{machine_line(report['machine'])}; torch {torch.__version__}")
    for task, _, model in (each.partition("=") for each in arguments.tasks or Host().names("task")):
        report["tasks"].append(measure(task, model or None, arguments))
        show(report["tasks"][-1])
        torch.compiler.reset()
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    try:
        main()
    except taskzoo.TaskzooError as error:
        raise SystemExit(str(error)) from None
