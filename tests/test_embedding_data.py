"""The shapes of embedding data, and how each is scored."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import taskzoo
from taskzoo import Data, DataError, EvaluateRequest, InputError
from taskzoo.fitting.holdout import Census
from taskzoo_embedding.data import Kind, read_examples, read_samples
from taskzoo_embedding.evaluate import EmbeddingEvaluateOptions
from taskzoo_embedding.evaluate import score as score_embeddings

ONE, TWO = "The cat sat on the mat.", "A dog ran off down the road."
GLUE = {"label.names": "entailment/neutral/contradiction"}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)), "utf-8")
    return name


def read(content, columns=None):
    return [tuple(each) for each in read_examples(Data.of(write("x.csv", content), columns), "any")]


class Table:
    """A model whose vector for a text is random, or is the one given."""

    def __init__(self, known=None, prompts=None):
        self.vectors, self._prompts, self.calls = dict(known or {}), prompts or {}, []
        self._rng = np.random.default_rng(0)

    def prompts(self):
        return self._prompts

    def predict(self, texts, normalize=False, prompt_name=None, dimensions=None):
        self.calls.append(prompt_name)
        rows = np.float32([self.vectors.setdefault(text, self._rng.normal(size=4)) for text in texts])[:, :dimensions]
        return rows / np.linalg.norm(rows, axis=1, keepdims=True) if normalize else rows


def score(model, data, **options):
    return score_embeddings(EvaluateRequest(model, Data.of(data), EmbeddingEvaluateOptions(**options)))


@pytest.mark.parametrize(
    ("content", "kind", "texts", "target"),
    [
        ("Sentence1,Sentence2,Score\na,b,2", Kind.SCORED, "ab", 2),
        ("sentence1,sentence2,label,idx\na,b,3.8,0", Kind.SCORED, "ab", 3.8),
        ("text,text_pair,label\na,b,similar", Kind.NLI, "ab", 1),
        ("query,passage,score\na,b,0", Kind.SCORED, "ab", 0),
        ("question1,question2,is_duplicate\na,b,1", Kind.SCORED, "ab", 1),
        (f"{ONE},{TWO},5\n{TWO},{ONE},0", Kind.SCORED, (ONE, TWO), 5),
        ("gold_label,premise,hypothesis\nContradiction,a,b", Kind.NLI, "ab", 0),
        ("question,sentence,label\na,b,not_entailment", Kind.NLI, "ab", 0),
        (f"{ONE},{TWO},neutral\n{TWO},{ONE},neutral", Kind.NLI, (ONE, TWO), 0.5),
        ("negative,anchor,positive\nc,a,b", Kind.POSITIVE, "abc", None),
        ("id,question,answer\n7,a,b", Kind.POSITIVE, "ab", None),
        ("sentence1,sentence2\na,b", Kind.POSITIVE, "ab", None),
        (f"{ONE},{TWO}", Kind.POSITIVE, (ONE, TWO), None),
        ("text,category\na,Card", Kind.CLASSES, "a", "card"),
        ("id,text\n7,a", Kind.TEXTS, "a", None),
    ],
)
def test_shapes(content, kind, texts, target):
    assert read(content)[0] == (kind, tuple(texts), target)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("premise,hypothesis,label\na,b,0\na,c,2", r"\[0, 2\].*classes or scores.*score=label.*label.names="),
        ("sentence1,sentence2,label\na,b,0\na,c,1", "classes or scores"),
        (f"{ONE},{TWO},0\n{TWO},{ONE},2", "classes or scores.*score=3"),
        ("sentence1,sentence2,verdict\na,b,contradiction", "found the columns.*verdict"),
        ("premise,hypothesis\na,b", "found the columns"),
        ("premise,hypothesis,label\na,b,entailment\na,b,maybe", "line 3: the label 'maybe'"),
        (f"neutral,{ONE},{TWO}\nneutral,{TWO},{ONE}", "column '1' may hold labels"),
        ("query,passage,clicked\na,b,1\na,c,0\nd,e,1", "column 'clicked' may hold labels"),
    ],
)
def test_doubt_is_refused(content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_the_user_says_what_whole_numbers_mean():
    content = "premise,hypothesis,label\na,b,0\na,c,2\na,d,-1"
    assert read(content, GLUE) == [(Kind.NLI, ("a", "b"), 1), (Kind.NLI, ("a", "c"), 0)]
    assert [each[2] for each in read(content, {"score": "label"})] == [0, 2, -1]
    assert [each[2] for each in read(f"{ONE},{TWO},0\n{TWO},{ONE},2", GLUE)] == [1, 0]


def test_a_data_sets_label_names_are_used(monkeypatch):
    import datasets

    rows = datasets.Dataset.from_dict({"premise": list("aaa"), "hypothesis": list("bcd"), "label": [0, 2, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["entailment", "neutral", "contradiction"]))
    rows.to_parquet("mnli.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: rows)
    for source in ("hf:nyu-mll/glue:mnli:train", "mnli.parquet"):
        assert [each.target for each in read_examples(Data.of(source), "any")] == [1, 0]


def beir(documents=150, queries=40):
    rng = random.Random(0)
    write("set/corpus.jsonl", [{"_id": f"d{n}", "title": "T", "text": f"doc {n}"} for n in range(documents)])
    write("set/queries.jsonl", [{"_id": n, "text": f"query {n}"} for n in range(2 * queries)])
    splits = {}
    for name, start in (("test", 0), ("train", queries)):
        splits[name] = {
            str(n): {f"d{at}": rng.randrange(4) for at in rng.sample(range(documents + 2), 12)}
            for n in range(start, start + queries)
        }
        lines = [f"{query}\t{doc}\t{grade}" for query, each in splits[name].items() for doc, grade in each.items()]
        write(f"set/qrels/{name}.tsv", "\r\n".join(["query-id\tcorpus-id\tscore", *lines]))
    return splits


@pytest.mark.parametrize(("source", "split"), [("set", "test"), ("set/qrels/train.tsv", "train")])
def test_retrieval_metrics_equal_trec_evals(source, split, monkeypatch):
    import pytrec_eval

    monkeypatch.setattr("taskzoo_embedding.vectors._BLOCK", 110)
    monkeypatch.setattr("taskzoo_embedding.vectors._QUERIES_AT_ONCE", 16)
    qrels, model = beir()[split], Table(prompts={"query": "q: ", "document": "", "passage": "p: "})
    scores = score(model, source)
    assert model.calls == ["query", "passage", "passage"]
    documents = model.predict([f"T doc {n}" for n in range(150)], normalize=True)
    run = {q: {f"d{n}": float(x) for n, x in enumerate(documents @ model.vectors[f"query {q}"])} for q in qrels}
    top = {query: dict(sorted(found.items(), key=lambda each: -each[1])[:10]) for query, found in run.items()}
    for ours, (theirs, results) in {
        "ndcg_at_10": ("ndcg_cut_10", run),
        "mrr_at_10": ("recip_rank", top),
        "recall_at_10": ("recall_10", run),
        "recall_at_100": ("recall_100", run),
    }.items():
        standard = pytrec_eval.RelevanceEvaluator(qrels, {theirs}).evaluate(results)
        assert scores.metrics[ours] == pytest.approx(np.mean([each[theirs] for each in standard.values()]))
    assert (scores.main, scores.examples) == ("ndcg_at_10", 40)


def test_queries_are_held_out_of_the_training_split():
    beir()
    census = Census(Data.of("set"), 0)
    assert read_samples(census.data).labelled
    training, held, size = census.split(0.25)
    kept, scored = ({each.texts[0] for each in read_examples(x, "training")} for x in (training, held))
    assert (len(kept), len(scored), kept & scored) == (30, 10, set())
    assert score(Table(), held).examples == size == 10


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\n999\td1\t1", "line 2: no query has the id '999'"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\tx\t1", "finds no document"),
        ("qrels/test.tsv", None, "has no test.tsv.*train.tsv"),
        ("corpus.jsonl", None, "has no corpus.jsonl"),
        ("corpus.jsonl", [{"_id": 1, "text": "a"}] * 2, "line 2 repeats the id"),
    ],
)
def test_a_broken_beir_folder(name, content, message):
    beir()
    write(f"set/{name}", content) if content else Path("set", name).unlink()
    with pytest.raises(DataError, match=message):
        score(Table(), "set")


def test_triplets_are_scored_as_retrieval():
    model = Table({"a": [1, 0], "near a": [1, 0.5], "nearer a": [1, 0.1], "b": [0, 1]})
    # "a" is among the documents, and is no result for itself.
    data = write("x.csv", "anchor,positive,negative\na,near a,nearer a\nb,near a,a")
    assert score(model, data).metrics["mrr_at_10"] == (1 / 2 + 1) / 2


def test_nli_is_scored_with_neutral_between():
    model = Table({"p": [1, 0], "e": [1, 0.1], "n": [1, 1], "c": [0, 1]})
    data = write("x.csv", "premise,hypothesis,label\np,n,neutral\np,c,contradiction\np,e,entailment")
    assert score(model, data).value == pytest.approx(1)


def test_linear_probe():
    def texts(name, numbers):
        return write(name, [{"text": f"t{n}", "label": "ab"[n % 2]} for n in numbers])

    rng = np.random.default_rng(0)
    model = Table({f"t{n}": [rng.normal(), n % 2 + rng.normal(0, 0.05)] for n in range(200)})
    test, train = texts("test.jsonl", range(100)), texts("train.jsonl", range(100, 200))
    assert score(model, test, probe_data=(train,)).metrics == {"accuracy": 1, "macro_f1": 1}
    assert score(model, test).value == 1
    assert score(model, test, probe_data=(train,), dimensions=1).value < 0.7
    # With more dimensions than texts, a probe that had seen its test would be always right.
    assert score(Table({f"t{n}": rng.normal(size=200) for n in range(100)}), test).value < 0.7
    with pytest.raises(DataError, match=r"no text of the classes \['b'\]"):
        score(model, test, probe_data=(texts("few.jsonl", [0, 2]),))


def test_texts_and_mixed_kinds_give_no_score():
    with pytest.raises(DataError, match="only texts"):
        score(Table(), write("x.txt", "a\nb"))
    with pytest.raises(DataError, match="mixes positive pairs and scored pairs"):
        score(Table(), [write("a.csv", "query,answer\na,b"), write("b.csv", "s1,s2,score\na,b,1")])


def test_mteb(embedding_bundle, pairs_file, command, monkeypatch):
    import datasets
    import mteb

    def load_data(task, **_):
        task.dataset = datasets.DatasetDict(test=datasets.Dataset.from_csv(str(pairs_file), cache_dir="cache"))
        task.data_loaded = True

    monkeypatch.setattr(type(mteb.get_task("STSBenchmark")), "load_data", load_data)
    model = taskzoo.load(embedding_bundle)
    # Equal texts tie here, and differ by rounding in mteb.
    expected = pytest.approx(taskzoo.evaluate(model, pairs_file).value, abs=0.02)
    result = mteb.evaluate(model.for_mteb(), mteb.get_task("STSBenchmark"), cache=None, co2_tracker=False)
    assert result.task_results[0].get_score() == expected
    report = json.loads(command("evaluate", "--mteb", "STSBenchmark", embedding_bundle, "--json").stdout)
    assert report["metrics"] == {"STSBenchmark_cosine_spearman": expected}
    assert len({model.for_mteb(dimensions=each).mteb_model_meta.revision for each in (None, None, 8)}) == 2
    with pytest.raises(InputError, match=r"no such task.*STSBenchmark"):
        taskzoo.evaluate(model, mteb="STSBenchmrk")
    with pytest.raises(InputError, match="brings its own data"):
        taskzoo.evaluate(model, pairs_file, mteb="STSBenchmark")
    assert "--data" in command("evaluate", embedding_bundle).stderr


def test_a_copy_beside_a_beir_file_is_not_read_in_its_place():
    beir()
    expected = score(Table(), "set")
    write("set/corpus.backup.jsonl", [{"_id": "d1", "text": "old"}])
    write("set/qrels/test.old.tsv", "query-id\tcorpus-id\tscore\n1\td1\t1")
    assert score(Table(), "set") == expected
    Path("set/corpus.jsonl").rename("set/corpus.new.jsonl")
    with pytest.raises(DataError, match=r"both corpus\.backup\.jsonl and corpus\.new\.jsonl"):
        score(Table(), "set")


def test_a_judgement_that_is_contradicted_is_reported(caplog):
    beir()
    write("set/qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\td1\t1\n1\td1\t0\n1\td2\t1\n1\td2\t1")
    assert [each.texts for each in read_examples(Data.of("set"), "scoring")] == [("query 1", "T doc 2")]
    assert "line 3 gives a query and a document another score" in caplog.text and "(1)" in caplog.text
