"""Exports every model of the zoo with the default settings, and scores the bundle.

    python benchmarks/zoo.py --data DIR

DIR holds stsb/{en-test,de-dev}.csv, wnut17/test.conll, squad/dev-v1.1.json, squad2/dev-half.json, sst2/dev.tsv,
snli/test.tsv and wikitext2/test.txt. Bundles are kept in .work/bundles/, and a later run uses them again.
"""

import csv
import json
import logging
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

import taskzoo
from frame import cache
from taskzoo.cli.common import show_table
from taskzoo.host import Host, package_of

Rows = list[dict[str, Any]]

# WNUT-17's types under CoNLL-2003's names, which the models have.
CONLL_TYPES = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}
CANDIDATES = 8


def scored_pairs(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return [{"sentence1": a, "sentence2": b, "score": float(score)} for a, b, score in csv.reader(file)]


def table(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def paragraphs(path: Path) -> Rows:
    lines = [line.strip() for line in path.read_text("utf-8").splitlines()]
    return [{"text": line} for line in lines if len(line) > 200]


def tagged(path: Path) -> Rows:
    def renamed(tag: str) -> str:
        return tag if tag == "O" else tag[:2] + CONLL_TYPES.get(tag[2:], "MISC")

    blocks = [[line.split("\t") for line in x.splitlines()] for x in path.read_text("utf-8").strip().split("\n\n")]
    return [{"tokens": [word for word, _ in x], "tags": [renamed(tag) for _, tag in x]} for x in blocks]


def _squad(path: Path) -> Iterator[tuple[list[str], str, dict[str, Any]]]:
    """Each question with its paragraph, and all the paragraphs of its article."""
    for article in json.loads(path.read_bytes())["data"]:
        contexts = [each["context"] for each in article["paragraphs"]]
        for paragraph in article["paragraphs"]:
            yield from ((contexts, paragraph["context"], each) for each in paragraph["qas"])


def questions(path: Path) -> Rows:
    return [{"question": x["question"], "context": context, "answers": x["answers"]} for _, context, x in _squad(path)]


def rankings(path: Path) -> Rows:
    """A question's own paragraph comes last, so that a tie counts against the model."""
    chance = random.Random(0)
    return [
        {"query": x["question"], "documents": [*chance.sample([c for c in others if c != own], CANDIDATES - 1), own]}
        for others, own, x in _squad(path)
    ]


def main_metric(model: taskzoo.Model, rows: Rows) -> tuple[str, float]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        scores = taskzoo.evaluate(model, path)
    return scores.main, scores.value


def reciprocal_rank(model: taskzoo.Model, rows: Rows) -> tuple[str, float]:
    orders = [[each.index for each in model.rank(row["query"], row["documents"])] for row in rows]
    return "mrr", sum(1 / (order.index(CANDIDATES - 1) + 1) for order in orders) / len(orders)


@dataclass(frozen=True)
class Exam:
    title: str
    file: str
    read: Callable[[Path], Rows]
    count: int
    score: Callable[[taskzoo.Model, Rows], tuple[str, float]] = main_metric


STSB = Exam("STSb test", "stsb/en-test.csv", scored_pairs, 500)
WIKITEXT = Exam("WikiText-2 test paragraphs", "wikitext2/test.txt", paragraphs, 40)
SQUAD = Exam("SQuAD 1.1 dev", "squad/dev-v1.1.json", questions, 200)
RERANKING = Exam(f"SQuAD 1.1 dev, {CANDIDATES} paragraphs each", SQUAD.file, rankings, 80, reciprocal_rank)
BY_TASK = {
    "classification": [Exam("SST-2 dev", "sst2/dev.tsv", table, 872)],
    "embedding": [STSB],
    "generation": [WIKITEXT],
    "mlm": [WIKITEXT],
    "ner": [Exam("WNUT-17 test", "wnut17/test.conll", tagged, 400)],
    "qa": [SQUAD],
}
BY_MODEL = {
    "minilm-multilingual": [STSB, Exam("STSb dev in German", "stsb/de-dev.csv", scored_pairs, 500)],
    "minilm-nli": [Exam("SNLI test", "snli/test.tsv", table, 500)],
    "minilm-reranker": [RERANKING],
    "tinybert-reranker": [RERANKING],
    "tinyroberta-squad2": [SQUAD, Exam("Half of SQuAD 2.0 dev", "squad2/dev-half.json", questions, 200)],
}


def examine(entry: taskzoo.ZooModel, exams: list[Exam], data: Path, again: bool) -> dict[str, Any]:
    path, _ = cache.bundle(entry.hub_id, "zoo", (), again)
    bundle = taskzoo.Bundle.open(path)
    model, scores = taskzoo.load(bundle), []
    for exam in exams:
        rows = exam.read(data / exam.file)
        with taskzoo.counting():  # some paragraphs pass a model's limit
            metric, value = exam.score(model, random.Random(0).sample(rows, exam.count))
        scores.append({"data": exam.title, "examples": exam.count, "of": len(rows), "metric": metric, "value": value})
    return {
        "name": entry.name,
        "source": bundle.manifest.source,
        "precision": bundle.manifest.precision,
        "size_bytes": bundle.size_bytes,
        "gate": bundle.manifest.gate["measures"],
        "scores": scores,
    }


def cells(result: dict[str, Any]) -> tuple[str, ...]:
    gate = result["gate"][result["precision"] == "fp32"]  # the task's first measure; fp32 has its rounding before it
    return (
        result["name"],
        f"{result['precision']}, {result['size_bytes'] / 1e6:.0f} MB",
        f"{gate['name']} {gate['value']:.4g}",
        "\n".join(f"{x['data']}: {x['examples']:,} of {x['of']:,}" for x in result["scores"]),
        "\n".join(f"{x['metric']} {x['value']:.3f}" for x in result["scores"]),
    )


@click.command(help=__doc__)
@click.option("--data", required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", multiple=True, metavar="NAME", help="A task or a short name. May repeat.")
@click.option("--export", "again", is_flag=True, help="Export again, even where there is a bundle.")
def main(data: Path, only: tuple[str, ...], again: bool) -> None:
    logging.basicConfig(format="%(message)s")
    host = Host()
    zoo = [(task, each) for task, each in host.zoo() if package_of(host.entry("task", task))[0] == "taskzoo"]
    if unknown := set(only) - {name for task, each in zoo for name in (task, each.name)}:
        raise click.BadParameter(f"{min(unknown)} is no task and no short name.", param_hint="--only")
    chosen = [(x, BY_MODEL.get(x.name, BY_TASK[task])) for task, x in zoo if not only or {task, x.name} & set(only)]
    if missing := sorted({x.file for _, exams in chosen for x in exams if not (data / x.file).is_file()}):
        raise click.BadParameter(f"{data} lacks {', '.join(missing)}.", param_hint="--data")
    folder = cache.WORK / "results" / "zoo"
    folder.mkdir(parents=True, exist_ok=True)
    results = []
    for entry, exams in chosen:
        click.echo(entry.name, err=True)
        try:
            results.append(examine(entry, exams, data, again))
        except taskzoo.TaskzooError as error:
            click.echo(f"{entry.name} failed: {error}", err=True)
        else:
            (folder / f"{entry.name}.json").write_text(json.dumps(results[-1], indent=1), "utf-8")
    show_table(("Model", "Bundle", "Against its source", "Data", "Score"), map(cells, results))
    sys.exit(len(results) < len(chosen))


if __name__ == "__main__":
    main()
