import json

import pytest
import torch
import transformers

import taskzoo
from scripted import scripted_model
from taskzoo import Data, InputError, ModelError, TruncationWarning
from taskzoo.testing import tiny_checkpoint
from taskzoo.testing.kit import QUICKLY, TRIPS, write_jsonl
from taskzoo_classification.data import read_examples

QUERY, DOCUMENTS = "why ice floats", ["Buses run hourly.", "Ice is less dense than water."]


def classifier(activation="softmax"):
    """BAD unless the text has a +, and MEH is always second."""

    def script(tokens, at):
        return [-2, 0.5, 2] if "+" in tokens else [2, 0.5, -2]

    labels = ["BAD", "MEH", "GOOD"]
    return scripted_model("classification", script, labels=labels, activation=activation, first_token=True)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("ce"), "bert", "AutoModelForSequenceClassification", num_labels=1)


def stock_logits(name, **overrides):
    batch = transformers.AutoTokenizer.from_pretrained(name)([QUERY] * 2, DOCUMENTS, padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model(**{**batch, **overrides}).logits[:, 0].detach()


def test_labels_come_best_first():
    good, bad = classifier().predict(["+", {"text": "a", "text_pair": "b"}])
    assert [x.label for x in good] == ["GOOD", "MEH", "BAD"] and bad[0].label == "BAD"
    assert sum(x.score for x in good) == pytest.approx(1)
    assert classifier().predict(["+"], top_k=1) == [good[:1]]


def test_labels_of_a_multi_label_model_are_independent():
    assert [x.score for x in classifier("sigmoid").predict(["+"])[0]] == pytest.approx([0.881, 0.622, 0.119], abs=1e-3)


def test_pairs_keep_their_token_types_and_one_output_is_a_logit(scorer):
    expected = stock_logits(scorer)
    assert not torch.allclose(expected, stock_logits(scorer, token_type_ids=None), atol=1e-3)
    model, pairs = taskzoo.load(scorer), [(QUERY, each) for each in DOCUMENTS]
    assert [x.score for (x,) in model.predict(pairs)] == pytest.approx(expected.tolist(), abs=1e-5)
    assert [x.score for (x,) in model.predict(pairs, sigmoid=True)] == pytest.approx(expected.sigmoid().tolist(), 1e-5)
    ranked = model.rank(QUERY, DOCUMENTS)
    assert [(x.index, x.text) for x in ranked] == [(n, DOCUMENTS[n]) for n in expected.argsort(descending=True)]
    assert model.rank(QUERY, DOCUMENTS, top_k=1) == ranked[:1] and model.rank(QUERY, []) == []


def test_classes_rank_by_a_named_label():
    assert [x.index for x in classifier().rank("q", ["a", "+"], label="GOOD")] == [1, 0]
    with pytest.raises(InputError, match="BAD, MEH, GOOD"):
        classifier().rank("q", ["a", "+"])


def test_long_input_is_cut_with_a_warning():
    with pytest.warns(TruncationWarning, match="2 inputs"):
        classifier().predict(["x " * 99, ("q", "x " * 99), "short"])


@pytest.mark.parametrize("item", [["a"], ["a", "b", "c"], ["a", 1], {"text_pair": "a"}])
def test_bad_input(item):
    with pytest.raises(InputError, match="Input 0"):
        classifier().predict([item])


def test_gate_of_a_scorer_sees_order_and_scale():
    pipeline = scripted_model("classification", None, labels=["score"], activation=None, first_token=True).pipeline
    scores = [[float(n)] for n in range(10)]
    assert [x.passed for x in pipeline.agreement(scores, [[n + 1.0] for n in range(10)])] == [True, False]
    assert not pipeline.agreement(scores, [scores[1], scores[0], *scores[2:]])[0].passed


@pytest.mark.parametrize("labels", [("good", "Bad", "MEH"), (2, 0, 1)])
def test_labels_match_by_name_or_else_by_number(tmp_path, labels):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": x, "label": y} for x, y in zip("+-~", labels, strict=True)])
    metrics = taskzoo.evaluate(classifier(), data).metrics
    assert [metrics[x] for x in ("accuracy", "f1_BAD", "macro_f1")] == pytest.approx([2 / 3, 2 / 3, 5 / 9])


def test_labels_that_the_model_lacks(tmp_path, caplog):
    data = tmp_path / "a.csv"
    data.write_text("text,label\n+,GOOD\n-,AWFUL\n")
    assert taskzoo.evaluate(classifier(), data).value == 0.5
    assert "line 3: the model has no label 'AWFUL'" in caplog.text
    data.write_text("text,label\n+,1\n-,3\n")
    with pytest.raises(ModelError, match="line 3: the model has no label '3'"):
        taskzoo.evaluate(classifier(), data)


@pytest.mark.parametrize(
    ("text", "item", "scored"),
    [
        ("sentence,label\nIt is.,1\nNo.,0\n", "It is.", False),
        ("label,premise,hypothesis\nyes,It is.,So.\nno,It is.,No.\n", ("It is.", "So."), False),
        ("query,passage,score\nIt is.,So.,1\nIt is.,No.,0\n", ("It is.", "So."), True),
        ("It is.,So it is.,4.5\nIt is not.,No it is not.,1\n", ("It is.", "So it is."), True),
    ],
)
def test_layouts(tmp_path, text, item, scored):
    (tmp_path / "a.csv").write_text(text)
    examples = read_examples(Data.of(tmp_path / "a.csv"))
    assert (examples.inputs[0], examples.scored) == (item, scored)


@pytest.mark.parametrize(("column", "high"), [("score", 4.5), ("label", 1)])
def test_training_a_cross_encoder(tmp_path, scorer, column, high):
    records = [{"query": "Oslo?", "passage": " ".join(x), column: high * (x[2] == "Oslo")} for x in TRIPS]
    data = write_jsonl(tmp_path / "a.jsonl", records)
    checkpoint = taskzoo.train("classification", data, tmp_path / "out", base=scorer, eval_data=data, **QUICKLY)
    assert checkpoint.after.main == "spearman" and checkpoint.after.metrics["pearson"] > 0.95
    best, worst = taskzoo.load(checkpoint).rank("Oslo?", ["Ola left Quito", "Ola left Oslo"], sigmoid=high == 1)
    assert (best.index, best.score, worst.score) == (1, pytest.approx(high, rel=0.2), pytest.approx(0, abs=0.1 * high))


def test_training_keeps_a_head_that_knows_the_labels_and_replaces_one_that_does_not(tmp_path):
    names = {0: "YES", 1: "NO"}
    base = tiny_checkpoint(tmp_path / "base", "roberta", "AutoModelForSequenceClassification", id2label=names)
    for labels, expected in [(("no", "yes"), names), ((1, 0), names), ("cab", dict(enumerate("abc")))]:
        data = write_jsonl(tmp_path / "a.jsonl", [{"text": "a b", "label": label} for label in labels])
        checkpoint = taskzoo.train(
            "classification", data, tmp_path / str(labels[0]), base=base, eval_data=data, max_steps=1
        )
        saved = json.loads((checkpoint.path / "config.json").read_text())["id2label"]
        assert saved == {str(index): name for index, name in expected.items()}


@pytest.mark.hub
def test_real_models():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    ranked = taskzoo.load(name).rank(QUERY, DOCUMENTS)
    assert [x.index for x in ranked] == [1, 0]
    assert [x.score for x in ranked] == pytest.approx(stock_logits(name).flip(0).tolist(), abs=1e-3)
    model = taskzoo.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert [x[0].label for x in model.predict(["A joy.", ("Dull.", "Far too long.")])] == ["POSITIVE", "NEGATIVE"]
