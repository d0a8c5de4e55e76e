import json
from itertools import combinations_with_replacement

import numpy as np
import pytest
from click.testing import CliRunner

import taskzoo
from scripted import scripted_model
from taskzoo import Data, DataError, InputError, ModelError, TruncationWarning
from taskzoo.testing import tiny_checkpoint
from taskzoo.testing.kit import QUICKLY, write_jsonl
from taskzoo_qa.data import read_examples
from taskzoo_qa.spans import best_answers


def reader(start, end, none=-9, **settings):
    """Answers from one token to another, wherever they stand."""

    def script(tokens, at):
        return [none, none] if at == 0 else [9 * (tokens[at] == start), 9 * (tokens[at] == end)]

    return scripted_model("qa", script, **settings)


def ask(model, question, context, **options):
    (answers,) = model.predict([{"question": question, "context": context}], **options)
    assert all(each.text == context[each.start : each.end] for each in answers)
    return answers


def test_windows_cover_the_whole_context():
    (answer,) = ask(reader("Z", "Q"), "Where is the key?", "It rained. " * 300 + "The key is in Zed's Quay.")
    assert (answer.text, answer.start) == ("Zed's Quay", 3314)
    assert 0.5 < answer.score <= 1


def test_answers_never_come_from_the_question():
    assert ask(reader("Z", "Z"), "Zed?", "Ola")[0].text == "Ola"


def test_long_question_is_cut_with_a_warning():
    with pytest.warns(TruncationWarning):
        assert ask(reader("Z", "Z"), "really " * 600 + "where?", "It rained. " * 9 + "Zed.")[0].text == "Zed"
    with pytest.raises(ModelError, match="no room for a question"):
        ask(reader("Z", "Z", max_length=4), "Who?", "Zed")


def test_answers_are_distinct_whole_words_in_a_list():
    model = reader("##r", "##v")
    texts = [each.text for each in ask(model, "Who won?", "Zorvanek won.", top_k=10)]
    assert texts[0] == "Zorvanek"
    assert sorted(texts) == [".", "Zorvanek", "Zorvanek won", "Zorvanek won.", "won", "won."]
    assert [each.text for each in ask(model, "Who?", "Zorv Zorv", top_k=10)] == ["Zorv", "Zorv Zorv"]
    assert [each.text for each in ask(model, "Who?", "Zorv", top_k=10)] == ["Zorv"]


@pytest.mark.parametrize("longest", [1, 3, 30])
def test_decoder_equals_trying_every_span(longest):
    logits = np.random.default_rng(longest).normal(size=(12, 2))
    context = " ".join("abcdefghijkl")
    offsets = [(at, at + 1) for at in range(0, 24, 2)]
    reading = {"context": context, "offsets": offsets, "groups": range(12), "logits": logits, "none": [-99, -99]}
    p = np.exp(logits) / np.exp(logits).sum(0)
    spans = [(p[a, 0] * p[b, 1], a, b) for a, b in combinations_with_replacement(range(12), 2) if b - a < longest]
    assert [(x.score, x.start, x.end) for x in best_answers(reading, 99, longest, False)] == [
        (pytest.approx(score), 2 * a, 2 * b + 1) for score, a, b in sorted(spans, reverse=True)
    ]


def test_no_answer():
    model = reader("Z", "Z", none=5)
    assert ask(model, "Who?", "It rained.")[0].text
    none, other = ask(model, "Who?", "It rained.", allow_no_answer=True, top_k=2)
    assert (none.text, none.start, none.end) == ("", 0, 0) and none.score > other.score
    assert ask(model, "Who?", "It rained. " * 30 + "Zed", allow_no_answer=True)[0].text == "Zed"


@pytest.mark.parametrize("item", ["Who?", {"question": "Who?"}, {"question": "Who?", "context": " "}])
def test_bad_input(item):
    with pytest.raises(InputError, match=r"Input 0.*context"):
        reader("Z", "Z").predict([item])


def squad(*questions):
    return {"data": [{"paragraphs": [{"context": context, "qas": [asked]} for context, asked in questions]}]}


def answered(*answers):
    return {"question": "Who?", "answers": [{"text": text, "answer_start": start} for start, text in answers]}


def test_metrics(tmp_path):
    data = tmp_path / "dev.json"
    questions = [
        ("the Zed won", answered((8, "won"), (0, "the Zed"))),  # exact once articles are dropped
        ("Zed Berg won", answered((0, "Zed Berg"))),  # F1 2/3
        ("so Zed", answered((3, "Zed"))),  # the very span
        ("It rained", {**answered(), "is_impossible": True}),
        ("Zed slept", {**answered(), "is_impossible": True}),
    ]
    data.write_text(json.dumps(squad(*questions), indent=1))
    scores = taskzoo.evaluate(reader("Z", "Z", none=5), data)
    expected = {"f1": 11 / 15, "exact_match": 3 / 5, "exact_span": 2 / 5, "exact_match_unanswerable": 1 / 2}
    expected |= {"f1_answerable": 8 / 9, "rouge_1": 7 / 9, "rouge_2": 0, "bleu_1": np.exp(1 - 4 / 3)}
    assert {name: scores.metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("a.jsonl", {"answers": {"text": ["Zed"], "answer_start": [3]}}),
        ("a.json", {"answers": [{"text": " Zed", "answer_start": 2}]}),
        ("a.jsonl", {"answers": ["Zed"]}),
        ("a.jsonl", {"answer": "Zed", "answer_start": "3"}),
    ],
)
def test_flat_formats_read_alike(tmp_path, name, answer):
    data = write_jsonl(tmp_path / name, [{"question": "Who?", "context": "🙂, Zed", **answer}] * 2)
    assert [each.answers for each in read_examples(Data.of(data))] == [[(3, "Zed")]] * 2


@pytest.mark.parametrize(
    ("name", "record", "message"),
    [
        ("a.json", squad(("Zed", answered((0, "Zed"))), ("Zed", answered((1, "Zed")))), "paragraph 2, question 1: .*1"),
        ("a.json", {"data": [{"title": "x"}]}, 'article 1 has no list "paragraphs"'),
        ("a.jsonl", {"question": "Who?", "context": "Zed", "answer": "Ola"}, "line 1: the answer 'Ola' is not in"),
        ("a.jsonl", {"question": "Who?", "context": "Zed", "answer": 3}, "line 1: cannot read the answers"),
        ("a.jsonl", {"question": "Who?", "context": "Zed"}, "line 1 has no answers"),
    ],
)
def test_bad_data_is_named(tmp_path, name, record, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_examples(Data.of(write_jsonl(tmp_path / name, [record])))


def test_training_learns_late_answers_and_no_answer(tmp_path):
    from taskzoo.cli import cli

    late = "so " * 70 + "Zed Quo came"
    records = [
        {"question": "Who?", "context": late, "answers": ["Zed Quo"]},
        {"question": "Who?", "context": "so so", "answers": []},
    ]
    data, base = (
        write_jsonl(tmp_path / "a.jsonl", records),
        tiny_checkpoint(tmp_path / "base", "bert", "AutoModelForTokenClassification", num_labels=5),
    )
    checkpoint = taskzoo.train("qa", data, tmp_path / "out", base=base, eval_data=data, **QUICKLY)
    assert checkpoint.after.metrics["exact_span"] == 1
    shown = CliRunner().invoke(cli, ["run", str(checkpoint.path), "--question", "Who?", "--context", late])
    assert "Zed Quo" in shown.stdout


@pytest.mark.hub
def test_real_model():
    model = taskzoo.load("distilbert/distilbert-base-cased-distilled-squad")
    (answer,) = ask(model, "Where is the key?", "It rained. " * 300 + "The key is in the shed.")
    assert answer.text.endswith("shed") and answer.start > 3300
    texts = [each.text for each in ask(model, "Who won?", "Zorvanek won.", top_k=10)]
    assert texts[0] == "Zorvanek" and len(texts) == len(set(texts))
