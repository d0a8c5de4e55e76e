"""Shrinks four models, exports them, and scores each bundle against its original in fp32.

    python benchmarks/shrink.py --data DIR [--case NAME] [--minutes 30]

Data: stsb/en-{train,test}.csv, scifact/, sst2/{train-part,dev}.tsv, squad/{train-head,dev-v1.1}.json,
wikitext2/{valid,test}.txt and ud-english-ewt/{dev,test}.conllu. No scored split plays a part in any choice.
Steps that are done are not repeated, and a stopped shrink resumes. `run.py --bundle` races a bundle against the peers.
"""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import click

import taskzoo
from frame import cache, sample
from taskzoo import Data
from taskzoo.cli import common
from taskzoo.lineage import REPORT, agreement
from taskzoo.shrinking import ShrinkError, shrink
from taskzoo_classification.data import read_examples as read_labelled
from taskzoo_qa.data import read_examples as read_questions

WORK = cache.WORK / "shrink"


@dataclass(frozen=True)
class Case:
    model: str
    speedup: float
    """What the shrink must add to the export's own lead, for twice the fastest peer."""
    data: Callable[[Path], Path]
    scored: Callable[[Path, float], dict[str, Path]]
    """Labelled data gives the task's metric, and plain text the agreement with the original."""
    others: dict[str, str] = field(default_factory=dict)
    """Data for the command's own report."""


def written(name, lines):
    WORK.mkdir(parents=True, exist_ok=True)
    (WORK / name).write_text("\n".join(lines), "utf-8")
    return WORK / name


def reviews(data):
    """SST-2's training rows are the phrases of its sentences. The longest with each ending is a whole sentence."""
    rows = sorted(read_labelled(Data.of(data / "sst2/train-part.tsv")).inputs, key=len)
    endings = {tuple(row.split()[-4:]): row for row in rows if row.rstrip().endswith(".") and len(row.split()) > 5}
    return written("reviews.txt", endings.values())


def web(data, split):
    lines = (line for _, line in Data.of(data / f"ud-english-ewt/{split}.conllu").lines())
    return list(dict.fromkeys(line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")))


def wiki(data, split):
    text = re.sub(r" @(.)@ ", r"\1", (data / f"wikitext2/{split}.txt").read_text("utf-8"))
    paragraphs = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith(" =")]
    return [sentence for each in paragraphs for sentence in re.split(r"(?<= \.) ", each)]


def tagger_text(data):
    unseen = {*web(data, "test"), *wiki(data, "test")}
    sentences = web(data, "dev") + sample(wiki(data, "valid"), 3000)
    return written("sentences.txt", [each for each in sentences if each not in unseen])


def tagger_tests(data, scale):
    return {
        "WikiText test": written("wiki-test.txt", sample(wiki(data, "test"), 3000, scale)),
        "EWT test": written("web-test.txt", sample(web(data, "test"), 6000, scale)),
    }


def questions(data, scale):
    chosen = sample(read_questions(Data.of(data / "squad/dev-v1.1.json")), 10_570, scale)
    answers = [{"text": [text for _, text in x.answers], "answer_start": [at for at, _ in x.answers]} for x in chosen]
    rows = [json.dumps({**each.input, "answers": gold}) for each, gold in zip(chosen, answers, strict=True)]
    return {"SQuAD dev": written("questions.jsonl", rows)}


CASES = {
    "minilm": Case(
        "sentence-transformers/all-MiniLM-L6-v2",
        1.8,
        lambda data: data / "stsb/en-train.csv",
        lambda data, scale: {"STS-B test": data / "stsb/en-test.csv"},
        {"eval_data": "stsb/en-test.csv", "other_data": "scifact/corpus.jsonl"},
    ),
    "classification": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        1.7,
        reviews,
        lambda data, scale: {"SST-2 dev": data / "sst2/dev.tsv"},
        {"eval_data": "sst2/dev.tsv"},
    ),
    "ner": Case("dslim/bert-base-NER", 1.8, tagger_text, tagger_tests),
    "qa": Case(
        "distilbert/distilbert-base-cased-distilled-squad", 2, lambda data: data / "squad/train-head.json", questions
    ),
}


def checkpoint(name, data, minutes, threads):
    """A shrink that fails its own gate is measured too."""
    case, output = CASES[name], WORK / name
    if output.exists():
        return output
    others = {key: data / path for key, path in case.others.items()}
    settings = {"speedup": case.speedup, "minutes": minutes, "threads": threads, "resume": True}
    try:
        return shrink(case.model, output, data=case.data(data), **settings, **others).path
    except ShrinkError as error:
        click.echo(error, err=True)
        return error.result.path


def scores(case, report, bundle, files, threads):
    original, shrunk = (taskzoo.load(each, threads=threads) for each in (case.model, bundle))
    for name, path in files.items():
        samples = shrunk.plugin.task.samples(Data.of(path))
        if samples.labelled:
            known, after = report["held_out"]["metric"], taskzoo.evaluate(shrunk, path)
            before = known["before"] if known else taskzoo.evaluate(original, path).value
            yield name, after.examples, after.main, before, after.value
        else:
            measure = agreement(shrunk, *(each.observe(samples.inputs) for each in (original, shrunk)))[0]
            yield name, len(samples.inputs), measure.name, measure.ideal, measure.value


@click.command()
@click.option("--data", required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--case", "names", multiple=True, type=click.Choice(list(CASES)), default=list(CASES))
@click.option("--minutes", type=float, default=30, help="For each shrink.")
@click.option("--scale", type=float, default=1.0, help="Below 1, the tagger and the reader are scored on samples.")
@common.threads_flag
def main(data, names, minutes, scale, threads):
    log = logging.getLogger("taskzoo")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    for name in names:
        case, bundle = CASES[name], WORK / f"{name}-bundle"
        folder = checkpoint(name, data, minutes, threads)
        report = json.loads((folder / REPORT).read_bytes())
        click.echo(f"{name}: {report['verdict']}")
        if not bundle.exists():
            taskzoo.export(folder, bundle, threads=threads)
        found = scores(case, report, bundle, case.scored(data, scale), threads)
        rows = [(*map(str, head), f"{a:.4f}", f"{b:.4f}", f"{b / a:.2%}") for *head, a, b in found]
        common.show_table(("Data", "Examples", "Measure", "Original, fp32", "Shrunk bundle", "Kept"), rows, str(bundle))


if __name__ == "__main__":
    main()
