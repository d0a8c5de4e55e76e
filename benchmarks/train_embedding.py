"""Embedding training against the stock sentence-transformers script. Reads stsb/ and snli/ from DIR.

    python benchmarks/train_embedding.py --data DIR

Both train the same model on the same rows, with the same batch size, rate and schedule. Speed is taken between the
optimiser's steps, but for the first few; the whole call, with loading and saving, is given too.
"""

import argparse
import csv
import random
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from torch.optim.optimizer import register_optimizer_step_post_hook

import taskzoo
from peers import transformers_training
from taskzoo.bench.machine import describe_machine, machine_line

TARGET = 1.5
MOST_QUALITY_LOST = 0.005
BATCH_SIZE = 32
SETTINGS = {"batch_size": BATCH_SIZE, "learning_rate": 5e-5, "seed": 0}
UNTIMED_STEPS = 2


def cosine_rows(data):
    with (data / "stsb/en-train.csv").open(encoding="utf-8", newline="") as file:
        return [{"sentence1": a, "sentence2": b, "score": float(score) / 5} for a, b, score in csv.reader(file)]


def ranking_rows(data):
    by_premise = {}
    for line in (data / "snli/dev.tsv").read_text("utf-8").splitlines()[1:]:
        label, premise, hypothesis = line.split("\t")
        by_premise.setdefault(premise, {})[label] = hypothesis
    return [
        {"anchor": premise, "positive": found["entailment"], "negative": found["contradiction"]}
        for premise, found in by_premise.items()
        if {"entailment", "contradiction"} <= found.keys()
    ]


CASES = {"cosine": cosine_rows, "ranking": ranking_rows}


def stock(file, folder, args):
    transformers_training.train("embedding", args.base, file, folder, device=args.device, **SETTINGS)


def ours(file, folder, args):
    how = {"base": args.base, "device": args.device, "threads": args.threads, "holdout": 0}
    taskzoo.train("embedding", file, folder, **how, **SETTINGS)


def timed(train, *arguments):
    """Examples a second, and the seconds of the whole call."""
    times = []

    def tick(*_):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    start = time.perf_counter()
    with register_optimizer_step_post_hook(tick), redirect_stdout(sys.stderr):
        train(*arguments)
    steady = times[UNTIMED_STEPS - 1 :]
    return BATCH_SIZE * (len(steady) - 1) / (steady[-1] - steady[0]), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--base", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    machine = torch.cuda.get_device_name() if args.device == "cuda" else machine_line(describe_machine(args.threads))
    print(f"{args.base}, {args.steps} steps of {BATCH_SIZE}, on {machine}")
    for case in args.case or CASES:
        rows = CASES[case](args.data)
        results = []
        with TemporaryDirectory() as scratch:
            file = Path(scratch, "rows.jsonl")
            Dataset.from_list(random.Random(0).sample(rows, min(len(rows), args.steps * BATCH_SIZE))).to_json(file)
            for name, train in {"sentence-transformers": stock, "taskzoo": ours}.items():
                folder = Path(scratch, name)
                speed, seconds = timed(train, file, folder, args)
                dev = args.data / "stsb/en-dev.csv"
                score = taskzoo.evaluate(folder, dev, device=args.device, threads=args.threads).value
                results.append((speed, score))
                print(f"{case:8} {name:22} {speed:7.1f} examples/s  {seconds:6.1f} s in all  STS-B dev {score:.4f}")
        (stock_speed, stock_score), (speed, score) = results
        met = speed >= TARGET * stock_speed and score >= stock_score - MOST_QUALITY_LOST
        print(
            f"{case:8} {speed / stock_speed:.2f}x: the target of {TARGET}x is {'met' if met else 'missed'}", flush=True
        )


if __name__ == "__main__":
    main()
