import json
import os
import subprocess
import sys

import pytest
from rich.console import Console

import taskzoo
from scripted import scripted_model
from taskzoo import Data, DataError, InputError
from taskzoo.testing import tiny_checkpoint
from taskzoo.testing.kit import QUICKLY, write_jsonl
from taskzoo_ner.data import read_corpus, read_samples
from taskzoo_ner.tags import chunks, part_of

LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def tagger(tags, family="bert", labels=LABELS, plain=False):
    """Tags each token by its text alone."""

    def script(tokens, at):
        return [5 * (label == tags.get(tokens[at].removeprefix("Ġ"), labels[0])) for label in labels]

    return scripted_model("ner", script, family, labels=labels, plain=plain)


def found(model, text):
    (entities,) = model.predict([text])
    assert all(each.text == text[each.start : each.end] for each in entities)
    return [(each.text, each.label, each.start) for each in entities]


def file_of(folder, text, name="data.conll"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def entities_in(path, **columns):
    return [
        [((x.input if isinstance(x.input, str) else " ".join(x.input))[a:b], label) for a, b, label in x.spans]
        for x in read_corpus(Data.of(path, columns)).examples
    ]


def test_pieces_with_clashing_types_make_one_whole_word():
    model = tagger({"Z": "B-PER", "##v": "B-LOC", "Q": "B-LOC", "##b": "B-PER"})
    assert found(model, "Zorvanek flew to Quillbrook.") == [("Zorvanek", "PER", 0), ("Quillbrook", "LOC", 17)]


def test_offsets_count_code_points_and_hold_no_space():
    model = tagger({"Z": "B-PER", "M": "B-LOC"})
    assert found(model, "🙂  Zoe met Zoe in Malm") == [("Zoe", "PER", 3), ("Zoe", "PER", 11), ("Malm", "LOC", 18)]
    model = tagger({"z": "B-PER", "m": "B-LOC"}, "roberta")
    assert found(model, "🙂  zoë saw zoë in malmö") == [("zoë", "PER", 3), ("zoë", "PER", 11), ("malmö", "LOC", 18)]


def test_emoji_is_no_part_of_the_name_beside_it():
    assert found(tagger({"[UNK]": "I-PER", "Z": "I-PER"}), "🙂  Zoe 🎉 came") == [("Zoe", "PER", 3)]


def test_scripts_without_spaces():
    model = tagger({"å": "B-LOC", "ä": "I-LOC"}, "roberta")  # the first bytes of 北 and 京
    assert found(model, "我爱北京。") == [("北京", "LOC", 2)]


def test_late_entities_are_found_once():
    text = "It rained. " * 300 + "Zed left Quito."
    assert found(tagger({"Z": "B-PER", "Q": "B-LOC"}), text) == [("Zed", "PER", 3300), ("Quito", "LOC", 3309)]


def test_entities_cross_the_edges_of_windows():
    assert found(tagger({"Z": "B-PER", "Q": "I-PER"}), "Zed Quo , " * 90) == [
        ("Zed Quo", "PER", 10 * n) for n in range(90)
    ]


def test_iob1_checkpoint():
    model = tagger({"Z": "I-PER", "Q": "B-PER", "X": "I-LOC"})
    assert found(model, "Za Zb Qc Xd") == [("Za Zb", "PER", 0), ("Qc", "PER", 6), ("Xd", "LOC", 9)]


@pytest.mark.parametrize(
    "tags",
    [
        "B-A I-A B-A O B-b-c",
        "I-A I-A B-A O I-b-c",
        "B-A E-A S-A O S-b-c",
        "B-A L-A U-A O U-b-c",
        "b_A i_A b_A o b_b-c",
    ],
)
def test_schemes_agree(tags):
    assert list(chunks(part_of(tag, False) for tag in tags.split())) == [("A", 0, 1), ("A", 2, 2), ("b-c", 4, 4)]


def test_words_as_input_keep_their_boundaries():
    model = tagger({"@": "B-PER"})
    assert [(x.text, x.start) for x in model.predict([["hi", "@ola.b"]])[0]] == [("@ola.b", 3)]
    with pytest.raises(InputError, match="Input 0: word 1 is empty"):
        model.predict([["hi", ""]])


def test_entities_are_shown_in_colour_and_text_stays_text():
    model, text = tagger({"Z": "B-PER"}), "[bold]Zed"
    console = Console(force_terminal=True, color_system="standard", no_color=False)
    with console.capture() as shown:
        console.print(model.pipeline.render([text], model.predict([text])))
    assert "[bold]\x1b[1;32mZed\x1b[0m" in shown.get()


def test_f1_counts_words_and_not_pieces(tmp_path):
    model = tagger({"Z": "B-PER", "##v": "B-PER", "Q": "B-PER"})
    scores = taskzoo.evaluate(model, file_of(tmp_path, "Zorvanek B-PER\nleft O\nQuito O\n"))
    assert scores.main == "f1"
    assert [scores.metrics[x] for x in ("precision", "recall", "f1", "f1_PER")] == [1 / 2, 1, 2 / 3, 2 / 3]


def test_labels_match_by_name(tmp_path, caplog):
    data = file_of(tmp_path, "Zed B-per\nin O\nQuito S-loc\n")
    for labels in (LABELS, ["O", *LABELS[:0:-1]]):
        assert taskzoo.evaluate(tagger({"Z": "B-PER", "Q": "B-LOC"}, labels=labels), data).value == 1
    assert taskzoo.evaluate(tagger({"Z": "B-PER"}), file_of(tmp_path, "Zed B-person\n")).value == 0
    assert "(PER) are not the data's (person)" in caplog.text


def test_plain_tags_are_scored_by_accuracy(tmp_path):
    rows = [("1-2", "Zed's", "_"), ("1", "Zed", "PROPN"), ("2", "'s", "AUX"), ("2.1", "x", "_"), ("3", "Zoo", "NOUN")]
    text = "# text = Zed's Zoo\n" + "".join(f"{n}\t{word}\t_\t{tag}\tX{n}" + "\t_" * 5 + "\n" for n, word, tag in rows)
    data = file_of(tmp_path, text, "data.conllu")
    scores = taskzoo.evaluate(tagger({"Z": "PROPN"}, labels=["AUX", "PROPN"], plain=True), data)
    assert (scores.main, scores.value) == ("accuracy", 2 / 3)
    assert entities_in(data, tags="xpos") == [[("Zed", "X1"), ("'s", "X2"), ("Zoo", "X3")]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "#1\tO\nSan\tB-LOC\nRemo\tI-LOC\n\t\nOla\tB-PER\n"),
        ("a.txt", "-DOCSTART- -X- O\n\n#1 SYM O\nSan NNP I-LOC\nRemo  NNP I-LOC \n\n\nOla NNP I-PER"),
        ("a.TSV", "\ufeffToken\tTag\r\n#1\tO\t\r\nSan\tB-LOC\t\r\nRemo\tE-LOC\t\r\n\t\t\r\nOla\tS-PER\t\r\n"),
        ("a.iob", "# sent_id = 1\n1 #1 O\n2 San B-LOC\n3 Remo I-LOC\n\n1 Ola B-PER\n"),
        ("a.conll", "# O\n. O\n. O\nSan LOC\nRemo LOC\n\nOla PER\n"),
        (
            "a.jsonl",
            '{"tokens": ["San", "Remo"], "ner_tags": ["B-LOC", "I-LOC"]}\n{"tokens": ["Ola"], "ner_tags": ["B-PER"]}',
        ),
        (
            "a.jsonl",
            '{"text": "🙂 San Remo ", "spans": [[1.0, 11.0, "LOC"]]}\n'
            '{"text": "Ola", "spans": [{"start": 0, "end": 3, "label": "PER"}]}',
        ),
    ],
)
def test_formats_read_alike(tmp_path, name, text):
    path = file_of(tmp_path, text, name)
    assert entities_in(path) == [[("San Remo", "LOC")], [("Ola", "PER")]]
    assert read_samples(Data.of(path)).labelled


def test_plain_text_is_unlabelled(tmp_path):
    samples = read_samples(Data.of(file_of(tmp_path, "Ola left Oslo.\n\nShe joined NASA\nIt rained\n", "a.txt")))
    assert (len(samples.inputs), samples.labelled) == (3, False)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "Ola B-PER\nleft\nOslo B-LOC\n", "line 2 has 1 column, not 2"),
        ("a.conll", "Ola B-PER\nin O\nOslo LOC\nRemo B-LOC\n", "line 3: the tag 'LOC' is unlike"),
        ("a.conll", "Ola 1\nleft 0\n", "line 1: the tag 1 is a number"),
        ("a.jsonl", '{"tokens": ["a"], "tags": [3]}', "line 1: the tag 3 is a number"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1 has 2 tokens but 1 tags"),
        ("a.jsonl", '{"text": "Ola", "entities": [[0, 4, "PER"]]}', "line 1: .* in a text of 3 characters"),
        ("a.jsonl", '{"text": "San Remo", "entities": [[0, 8, "A"], [4, 8, "B"]]}', "line 1: .* overlap"),
        ("a.jsonl", '{"text": "Ola", "entities": ["PER"]}', "line 1: 'PER' is no entity"),
        ("a.conll", "Ola O\nleft O\n", "the same tag"),
    ],
)
def test_bad_data_is_named_before_training(tmp_path, base, name, text, message):
    with pytest.raises(DataError, match=rf"{name}.*{message}"):
        taskzoo.train("ner", file_of(tmp_path, text, name), tmp_path / "out", base=base)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base"), "distilbert")


def test_label_map_is_saved_with_the_weights(tmp_path, base):
    data = file_of(tmp_path, "Rex B-PET\nleft O\nOslo B-CITY\n\nOslo B-CITY\nsaw O\nRex B-PET\n")
    first = taskzoo.train("ner", data, tmp_path / "first", base=base, **QUICKLY).path
    labels = json.loads((first / "config.json").read_text())["id2label"]
    assert sorted(labels.values()) == ["B-CITY", "B-PET", "O"]
    shown = subprocess.check_output(
        [sys.executable, "-m", "taskzoo", "run", first, "Rex left Oslo", "--json"],
        env=os.environ | {"PYTHONHASHSEED": "7"},
    )
    assert [(x["text"], x["label"]) for x in json.loads(shown)[0]] == [("Rex", "PET"), ("Oslo", "CITY")]

    # Further training on some of the labels keeps the head, and with it the others.
    fewer = file_of(tmp_path, "Rex B-PET\nleft O\n", "fewer.conll")
    second = taskzoo.train("ner", fewer, tmp_path / "second", base=first, eval_data=data, max_steps=1)
    assert second.before.value == second.after.value == 1


def test_training_reaches_late_spans_and_every_part_of_a_word(tmp_path, base):
    text = "so " * 50 + "@zed.q came"
    records = [{"text": text, "entities": [[150, 156, "PER"]]}]
    checkpoint = taskzoo.train("ner", write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "a", base=base, **QUICKLY)
    assert found(taskzoo.load(checkpoint), text) == [("@zed.q", "PER", 150)]


@pytest.mark.hub
def test_real_model():
    model = taskzoo.load("dslim/bert-base-NER")
    assert found(model, "Zorvanek flew to Quillbrook.") == [("Zorvanek", "PER", 0), ("Quillbrook", "LOC", 17)]
    assert found(model, "🙂  Zoë met Zoë in Malmö") == [("Zoë", "PER", 3), ("Zoë", "PER", 11), ("Malmö", "LOC", 18)]
    assert found(model, "It rained. " * 300 + "Ola left Oslo.") == [("Ola", "PER", 3300), ("Oslo", "LOC", 3309)]


@pytest.mark.parametrize(
    ("count", "flips", "passed"), [(600, 0, True), (600, 2, True), (600, 9, False), (6000, 90, True)]
)
def test_a_narrow_pass_on_few_entities_does_not_count(count, flips, passed):
    """The last two cases have the same F1, 0.985."""
    model = tagger({"Z": "B-PER"})
    (same,), (other,) = model.observe(["Z"]), tagger({"Z": "B-LOC"}).observe(["Z"])
    f1, bound = model.pipeline.agreement([same] * count, [other] * flips + [same] * (count - flips))
    assert f1.value == pytest.approx(1 - flips / count)
    assert (f1.passed, bound.passed) == (True, passed)


def test_a_tagger_trained_on_words_tags_the_punctuation_of_raw_text(tmp_path):
    words, tags = ["Ola", "left", "(", "Oslo", ")", "today", "."], ["N", "V", "OPEN", "N", "CLOSE", "ADV", "STOP"]
    records = [{"tokens": words[n % 3 :], "tags": tags[n % 3 :]} for n in range(48)]
    base = tiny_checkpoint(tmp_path / "base", "roberta")
    tuned = taskzoo.train("ner", write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "a", base=base, **QUICKLY)
    for found in taskzoo.load(tuned).predict(["Ola left (Oslo) today.", words]):
        assert [(each.text, each.label) for each in found] == list(zip(words, tags, strict=True))
