"""Training speed and quality against transformers' stock Trainer: `python benchmarks/training.py --data DIR`.

DIR holds banking77/{train,test}.csv, ud-english-ewt/{dev,test}.conllu, squad/{train-head,dev-v1.1}.json and
wikitext2/{valid,test}.txt. Both sides make one pass over the same examples, with the same settings, each in a process
of its own. The clock runs from the start of the first step to the end of the last, as packing gives the two sides
other numbers of blocks.
"""

import argparse
import json
import multiprocessing
import random
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import torch
import transformers
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

import taskzoo
import taskzoo.finetune  # imported once, before the forks
from peers import transformers_training
from taskzoo.bench.machine import describe_machine, machine_line
from taskzoo.cli.common import show_table
from taskzoo.cpu import thread_count
from taskzoo.fitting.store import stored
from taskzoo.pretrained import open_pretrained
from taskzoo.source import find_source
from taskzoo_classification.data import read_examples as read_labelled
from taskzoo_ner.data import read_corpus
from taskzoo_qa.data import read_examples as read_questions
from taskzoo_qa.train import training_rows

MEMORY_LINES, FLAT = (30_000, 300_000), 1.1


def labelled(data):
    examples = read_labelled(data)
    return [{"text": text, "label": label} for text, label in zip(examples.inputs, examples.labels, strict=True)]


def tagged(data):
    return [{"tokens": x.input, "tags": [tag for *_, tag in x.spans]} for x in read_corpus(data).examples]


def questions(data):
    return [{**x.input, "answer_start": x.answers[0][0], "answer": x.answers[0][1]} for x in read_questions(data)]


def sentences(data):
    """Short enough that the stock scripts cut nothing off."""
    lines = (each.values["text"].strip() for each in data.records(taskzoo.TEXT))
    found = (text for line in lines if not line.startswith("=") for text in re.split(r"(?<= \.) ", line))
    return [{"text": text} for text in found if len(text) < 400]


@dataclass(frozen=True)
class Case:
    task: str
    read: object
    files: tuple[str, str]
    batch_size: int
    wanted: float = 1.5
    max_length: int = 128
    pack: bool = False


WIKITEXT = ("wikitext2/valid.txt", "wikitext2/test.txt")
CASES = {
    "classification": Case("classification", labelled, ("banking77/train.csv", "banking77/test.csv"), 32),
    "ner": Case("ner", tagged, ("ud-english-ewt/dev.conllu", "ud-english-ewt/test.conllu"), 16),
    "qa": Case("qa", questions, ("squad/train-head.json", "squad/dev-v1.1.json"), 16, max_length=256),
    "mlm": Case("mlm", sentences, WIKITEXT, 32, wanted=2),
    "mlm-packed": Case("mlm", sentences, WIKITEXT, 16, wanted=2, pack=True),
    "generation": Case("generation", sentences, WIKITEXT, 8),
}
SENTENCES_IN_A_BLOCK = 4


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def write(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records), "utf-8")
    return path


def contend(side, case, base, files, output, seed, options):
    """The seconds that a pass takes, and the result's scores."""
    torch.set_num_threads(options.threads)
    times = []

    def start(module, _):
        if module.training:
            times.append(time.perf_counter())
            first.remove()

    first = register_module_forward_pre_hook(start)
    register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter()))
    settings = {"max_length": case.max_length, "batch_size": case.batch_size, "seed": seed}
    settings |= {"learning_rate": options.learning_rate, **({"pack": True} if case.pack else {})}
    if side == "stock":
        transformers_training.train(case.task, base, files[0], output, **settings)
    else:
        taskzoo.train(
            case.task,
            files[0],
            output,
            base=base,
            epochs=1,
            holdout=0,
            precision="fp32",
            threads=options.threads,
            **settings,
        )
    scores = taskzoo.evaluate(output, files[1], task=case.task, threads=options.threads) if options.scored else None
    return times[-1] - times[0], scores


def race(name, options):
    case = CASES[name]
    base = find_source(options.decoder if case.task == "generation" else options.base).folder
    train, test = (case.read(taskzoo.Data.of(options.data / each)) for each in case.files)
    wanted = options.steps * case.batch_size * (SENTENCES_IN_A_BLOCK if case.pack else 1)
    train, test = (random.Random(0).sample(x, min(n, len(x))) for x, n in ((train, wanted), (test, options.scored)))
    results = {"stock": [], "taskzoo": []}
    for seed in range(options.rounds):
        for side in sorted(results, reverse=bool(seed % 2)):
            with tempfile.TemporaryDirectory() as folder:
                files = write(Path(folder, "train.jsonl"), train), write(Path(folder, "test.jsonl"), test)
                results[side].append(apart(contend, side, case, base, files, Path(folder, "out"), seed, options))
    rates = [len(train) / mean(seconds for seconds, _ in each) for each in results.values()]
    ratio = rates[1] / rates[0]
    print(f"{name}: {rates[0]:.2f} and {rates[1]:.2f} examples a second", file=sys.stderr, flush=True)
    row = [name, f"{len(train):,}", *(f"{x:.1f}" for x in rates), f"{ratio:.2f}x", f"{case.wanted:g}x"]
    row.append("met" if ratio >= case.wanted else "missed")
    if options.scored:
        row += [
            results["stock"][0][1].main,
            *(" ".join(f"{x.value:.3f}" for _, x in each) for each in results.values()),
        ]
    return row


def prepare(options):
    base = open_pretrained(find_source(options.base), "AutoModelForQuestionAnswering", 256, new_head=True)
    began = time.perf_counter()
    examples = read_questions(taskzoo.Data.of(options.data / "squad/dev-v1.1.json"))[:10_000]
    with stored(training_rows(base, examples), None) as store:
        print(f"{len(examples):,} SQuAD questions became {len(store):,} rows in {time.perf_counter() - began:.1f} s")


def peak_megabytes(lines, options):
    words = (options.data / WIKITEXT[0]).read_text("utf-8").split()
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "corpus.txt").open("w", encoding="utf-8") as file:
            file.writelines(" ".join(chance.choices(words, k=12)) + "\n" for _ in range(lines))
        settings = {"size": "tiny", "vocab_size": 2000, "max_steps": 10, "threads": options.threads}
        taskzoo.train("mlm", file.name, Path(folder, "out"), **settings)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def memory(options):
    small, large = (apart(peak_megabytes, lines, options) for lines in MEMORY_LINES)
    print(
        f"Peak memory of `train mlm` from nothing: {small:.0f} MB for {MEMORY_LINES[0]:,} lines, {large:.0f} MB for "
        f"{MEMORY_LINES[1]:,}. Wanted at most {FLAT}x: {'met' if large <= FLAT * small else 'missed'}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--case", action="append", choices=[*CASES, "prepare", "memory"], help="By default, all.")
    parser.add_argument("--base", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--decoder", default="distilbert/distilgpt2", help="The base for generation.")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=1, help="Each has a seed of its own.")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--scored", type=int, default=500, help="Examples to score each result on, or 0.")
    parser.add_argument("--threads", type=int, default=thread_count())
    options = parser.parse_args()
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    names = options.case or [*CASES, "prepare", "memory"]
    print(machine_line(describe_machine(options.threads)), flush=True)
    if rows := [race(name, options) for name in names if name in CASES]:
        header = ["", "Examples", "Stock a second", "taskzoo a second", "Measured", "Wanted", ""]
        show_table(header + ["Metric", "Stock", "taskzoo"] * bool(options.scored), rows)
    if "prepare" in names:
        apart(prepare, options)
    if "memory" in names:
        memory(options)


if __name__ == "__main__":
    main()
