"""`taskzoo serve` beside other servers, over loopback: `python benchmarks/serve.py SUITE --data DIR`.

The data and the converted models are those of run.py's suite of the same name. For generation, llama.cpp's programs
must be on PATH, or in the folder that LLAMA_CPP_NATIVE names.
"""

import base64
import json
import os
import runpy
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import orjson
import uvloop

import taskzoo
from frame import Case, cache, sample
from frame.loopback import HOST, Timing, closed_loop, mixed_texts, post, running, taskzoo_server
from frame.running import prepare_peer
from taskzoo.bench.machine import describe_machine, machine_line
from taskzoo.cli import common
from taskzoo.cpu import thread_count
from taskzoo.writers import json_bytes
from taskzoo_embedding.predict import unit

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
OURS, IN_PROCESS = "taskzoo", "taskzoo in process"
CLIENTS = (1, 8, 64)
NEW_TOKENS = 32


@dataclass(frozen=True)
class Variant:
    """A server at one setting."""

    server: str
    setting: str
    ports: Sequence[int]
    path: str
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    variants: Sequence[Variant]
    inputs: list[str]
    body: Callable[[str], dict[str, Any]]
    options: Mapping[str, Any]
    """Of the same call in process."""
    quality: Callable[[Sequence[bytes], Sequence[Any]], dict[str, float]]
    """Of the replies, given the results in process."""
    sizes: Mapping[int, tuple[int, int]]
    """For each number of clients: the requests of a setting's trial, and those of a round."""
    rounds: int

    def time(self, variant: Variant, inputs: Sequence[str], clients: int) -> Timing:
        requests = [post(variant.path, {**self.body(each), **variant.fields}) for each in inputs]
        return uvloop.run(closed_loop(variant.ports, requests, clients))


def _peer_config(case: Case, name: str, threads: int) -> dict[str, Any]:
    return dict(prepare_peer(case, next(peer for peer in case.peers if peer.name == name), threads).config)


def _with_int8_graph(config: Mapping[str, Any], name: str) -> Path:
    """A copy of the source model, which an older sentence-transformers opens and Infinity may write to."""
    folder = cache.WORK / "models" / "served" / name
    if not folder.is_dir():
        shutil.copytree(config["model"], folder, ignore=shutil.ignore_patterns("onnx", "openvino"))
        (folder / "onnx").mkdir()
        shutil.copy(next(Path(config["folder"]).rglob("*.onnx")), folder / "onnx" / "model_quantized.onnx")
    return folder


def _infinity(stack: ExitStack, config: Mapping[str, Any], threads: int) -> list[Variant]:
    """One process holds the model once for each setting, since a start takes far longer than a trial."""
    folder, python = _with_int8_graph(config, "infinity"), cache.environment("infinity")
    sizes = {"optimum": (1, 2, 4, 8, 32), "ctranslate2": (1, 4, 32), "torch": (4, 32)}
    names = {f"{engine}-{size}": (engine, size) for engine in sizes for size in sizes[engine]}
    flags: list[object] = ["--host", HOST, "--log-level", "error", "--device", "cpu", "--pooling-method", "mean"]
    flags += ["--no-model-warmup", "--no-bettertransformer"]
    for name, (engine, size) in names.items():
        flags += ["--model-id", folder, "--served-model-name", name, "--engine", engine, "--batch-size", size]
    # Its CTranslate2 engine is converted in fp32 unless it finds a conversion, so it is given the int8 one.
    home = folder.parent / "home"
    for converter in Path(python).parent.parent.rglob("ctranslate2-*.dist-info"):
        converted = home / "hub" / converter.stem.replace("-", "_") / folder.name
        shutil.copytree(config["ctranslate2"], converted, dirs_exist_ok=True)
    quiet = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": str(home), "INFINITY_HOME": str(home)}
    command = [Path(python).with_name("infinity_emb"), "v2", *flags]
    environment = {**quiet, "OMP_NUM_THREADS": str(threads)}
    port = stack.enter_context(running(lambda port: [*command, "--port", port], environment=environment)).port
    return [
        Variant("Infinity", f"{engine}, batches of {size}", [port], "/embeddings", {"model": name})
        for name, (engine, size) in names.items()
    ]


def _fastapi(stack: ExitStack, config: Mapping[str, Any], processes: int, threads: int) -> Variant:
    """Each process has a port and an even share of the clients, which uvicorn's own workers would not get."""
    command = [cache.environment("infinity"), "-m", "uvicorn", "sentence_transformers_fastapi:app", "--host", HOST]
    command += ["--app-dir", cache.ROOT / "peers", "--no-access-log"]
    own = {"folder": str(_with_int8_graph(config, "fastapi")), "threads": threads, "torch_threads": 1}
    environment = {"PEER_CONFIG": json.dumps({**config, **own})}
    servers = (running(lambda port: [*command, "--port", port], environment=environment) for _ in range(processes))
    ports = [stack.enter_context(server).port for server in servers]
    return Variant("sentence-transformers", f"ONNX int8, {processes} × {threads} threads", ports, "/v1/embeddings")


def embedding(stack: ExitStack, case: Case, data: Path, model: taskzoo.Model, port: int, threads: int) -> Suite:
    config = _peer_config(case, "st-onnx-int8-signed", threads)
    converted = _peer_config(case, "ctranslate2-int8", threads)["folder"]
    variants = [
        Variant(OURS, "", [port], "/v1/embeddings"),
        _fastapi(stack, config, threads, 1),
        _fastapi(stack, config, 1, threads),
        *_infinity(stack, {**config, "ctranslate2": converted}, threads),
    ]

    def quality(replies: Sequence[bytes], expected: Sequence[Any]) -> dict[str, float]:
        coded = (orjson.loads(reply)["data"][0]["embedding"] for reply in replies)
        vectors = np.stack([np.frombuffer(base64.b64decode(each), np.float32) for each in coded])
        return {"cosine to in process": float((unit(vectors) * unit(np.stack(expected))).sum(1).mean())}

    texts = mixed_texts(data, model.pipeline.encoder, 4000)
    sizes = {1: (40, 150), 8: (60, 300), 64: (130, 640)}
    return Suite(variants, texts, lambda text: {"input": text, "encoding_format": "base64"}, {}, quality, sizes, 3)


def generation(stack: ExitStack, case: Case, data: Path, model: taskzoo.Model, port: int, threads: int) -> Suite:
    native = os.environ.get("LLAMA_CPP_NATIVE", "")
    config = _peer_config(case, "llama.cpp-q8_0" + "-native" * bool(native), threads)
    variants = [Variant(OURS, "", [port], "/v1/completions", {"min_new_tokens": NEW_TOKENS})]
    for slots, kv in ((8, "--kv-unified"), (32, "--kv-unified"), (32, "--no-kv-unified")):
        command = [Path(native, "llama-server"), "-m", Path(config["folder"], "q8_0.gguf"), "--host", HOST]
        command += ["-t", threads, "-np", slots, "-c", 256 * slots, kv, "--cache-ram", 0, "--threads-http", 72]
        server = stack.enter_context(running(lambda port, command=command: [*command, "--port", port]))
        fields = {"ignore_eos": True, "cache_prompt": False, "samplers": ["top_k"], "top_k": 1}
        variants.append(Variant("llama-server", f"Q8_0, {slots} slots, {kv}", [server.port], "/v1/completions", fields))

    lines = [line.strip() for line in (data / "wikitext2/test.txt").read_text("utf-8").splitlines() if len(line) > 700]
    tokenizer, lengths = model.pipeline.encoder.tokenizer, (16, 32, 16, 64, 32, 128)
    prompts = [
        tokenizer.decode(tokenizer.encode(line).ids[: lengths[number % len(lengths)]])
        for number, line in enumerate(sample(lines, 600))
    ]

    def quality(replies: Sequence[bytes], expected: Sequence[Any]) -> dict[str, float]:
        bodies = list(map(orjson.loads, replies))
        same = [a["choices"][0]["text"][:16] == b.text[:16] for a, b in zip(bodies, expected, strict=True)]
        tokens = [each["usage"]["completion_tokens"] for each in bodies]
        return {"same start as in process": float(np.mean(same)), "new tokens": float(np.mean(tokens))}

    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "temperature": 0}
    body = {"max_tokens": NEW_TOKENS, "temperature": 0}
    sizes = {1: (2, 6), 8: (8, 18), 64: (32, 66)}
    return Suite(variants, prompts, lambda prompt: {"prompt": prompt, **body}, options, quality, sizes, 2)


def _in_process(predict: Callable[[Sequence[str]], Any], inputs: Sequence[str], clients: int) -> Timing:
    """A lone client's counterpart is a call for each input. That of several is one call for all."""
    timing = Timing(0, [], [])
    for part in [[each] for each in inputs] if clients == 1 else [inputs]:
        start = time.perf_counter()
        timing.replies += list(predict(part))
        timing.latencies.append(time.perf_counter() - start)
    timing.seconds = sum(timing.latencies)
    return timing


def _race(suite: Suite, model: taskzoo.Model, clients: int, inputs: list[str]) -> list[dict[str, Any]]:
    """Each server at the setting that wins its trial, in rounds that take turns. It uses up `inputs`."""
    trial_size, size = suite.sizes[clients]
    trial, best = [inputs.pop() for _ in range(trial_size)], {}
    for variant in suite.variants:
        seconds = suite.time(variant, trial, clients).seconds
        click.echo(f"{clients} clients, {variant.server} {variant.setting}: {trial_size / seconds:.1f}/s", err=True)
        if variant.server not in best or seconds < best[variant.server][0]:
            best[variant.server] = seconds, variant
    runs = {IN_PROCESS: partial(_in_process, partial(model.predict, **suite.options))}
    runs |= {name: partial(suite.time, variant) for name, (_, variant) in best.items()}
    timings: dict[str, list[Timing]] = {name: [] for name in runs}
    for number in range(suite.rounds):
        part = [inputs.pop() for _ in range(size)]
        for name in list(runs)[:: -1 if number % 2 else 1]:
            time.sleep(0.1)  # the threads of the one before may still spin
            timings[name].append(runs[name](part, clients))
    replies = {name: [reply for each in rounds for reply in each.replies] for name, rounds in timings.items()}
    rows = []
    for name, rounds in timings.items():
        latencies = np.array([seconds for each in rounds for seconds in each.latencies]) * 1000
        row = {"clients": clients, "server": name, "setting": best[name][1].setting if name in best else ""}
        row["per_s"] = size * len(rounds) / sum(each.seconds for each in rounds)
        if name in best or clients == 1:
            row |= {"p50_ms": np.median(latencies), "p99_ms": np.percentile(latencies, 99)}
        rows.append({**row, **(suite.quality(replies[name], replies[IN_PROCESS]) if name in best else {})})
    return rows


def _targets(rows: Sequence[Mapping[str, Any]]) -> list[tuple[str, str, str]]:
    targets = []
    for clients in CLIENTS:
        level = {row["server"]: row for row in rows if row["clients"] == clients}
        ours, inside = level.pop(OURS), level.pop(IN_PROCESS)
        if level:
            peer = max(level.values(), key=lambda row: row["per_s"])
            ratio, tail = ours["per_s"] / peer["per_s"], ours["p99_ms"] / peer["p99_ms"]
            name = f"{clients} clients: 2x the best peer, at no worse p99"
            targets.append((name, f"{ratio:.2f}x {peer['server']}, at {tail:.2f} of its p99", ratio >= 2 and tail <= 1))
        if clients == 1:
            added = ours["p50_ms"] - inside["p50_ms"]
            targets.append(("At most 1 ms added to a lone request", f"{added:.2f} ms", added <= 1))
        elif clients == max(CLIENTS):
            share = ours["per_s"] / inside["per_s"]
            targets.append((f"{clients} clients: 80% of the throughput in process", f"{share:.0%}", share >= 0.8))
    return [(name, measured, "met" if met else "missed") for name, measured, met in targets]


@click.command()
@click.argument("name", metavar="SUITE", type=click.Choice(["embedding", "generation"]))
@click.option("--data", required=True, type=FOLDER, help="The folder of data sets.")
@click.option("--bundle", type=FOLDER, help="Serve this bundle instead of the default export.")
@click.option("--prepare", is_flag=True, help="Start and warm every server, and stop.")
@common.threads_flag
def main(name: str, data: Path, bundle: Path | None, prepare: bool, threads: int | None) -> None:
    """Time each server with 1, 8 and 64 clients, and judge the targets."""
    threads = thread_count(threads)
    with ExitStack() as stack:
        case = runpy.run_path(str(cache.ROOT / "suites" / f"{name}.py"))["cases"](data.resolve(), 0.01)[0]
        bundle = bundle or cache.bundle(case.model, OURS, (), False)[0]
        model = taskzoo.load(bundle, threads=threads)
        model.warm_up()
        port = stack.enter_context(taskzoo_server(bundle, threads)).port
        suite = (embedding if name == "embedding" else generation)(stack, case, data, model, port, threads)
        inputs = list(suite.inputs)
        warm_up = [inputs.pop() for _ in range(suite.sizes[1][0] // 2)]
        model.predict(warm_up, **suite.options)
        for variant in suite.variants:
            suite.time(variant, warm_up, 4)
        if prepare:
            return
        rows = [row for clients in CLIENTS for row in _race(suite, model, clients, inputs)]
    machine, targets = describe_machine(threads), _targets(rows)
    header = list(max(rows, key=len))
    cells = [[f"{x:.4g}" if isinstance(x := row.get(key, ""), float) else str(x) for key in header] for row in rows]
    common.show_table(header, cells, f"{case.model} on {machine_line(machine)}")
    common.show_table(("Target", "Measured", "Result"), targets)
    path = cache.WORK / "results" / f"serve-{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json_bytes({"machine": machine, "rows": rows, "targets": targets}))


if __name__ == "__main__":
    main()
