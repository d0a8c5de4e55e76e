"""The embedding task's losses and recipes."""

import json
import random
import re
from collections import namedtuple
from itertools import combinations, count

import numpy as np
import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from torch.optim.optimizer import register_optimizer_step_post_hook

import taskzoo
from taskzoo import Data, DataError, InputError, ModelError
from taskzoo.source import find_source
from taskzoo.testing import tiny_checkpoint
from taskzoo_embedding import mining, tsdae
from taskzoo_embedding.batches import Unrepeated
from taskzoo_embedding.checkpoint import open_checkpoint, with_pooling
from taskzoo_embedding.data import Example, Kind
from taskzoo_embedding.losses import Collator, supervised_loss
from taskzoo_embedding.objectives import Row, choose_loss, rows_for
from taskzoo_embedding.train_options import EmbeddingTrainOptions
from taskzoo_embedding.vectors import Embedder

WEIGHTS = "model.safetensors"
QUICKLY = {"learning_rate": 2e-3, "batch_size": 8}
# Each letter stands for a digit, which no untrained model can know.
MEANS = dict(zip("abcdefgh", "12345678", strict=True))


def write(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture
def nli_file(tmp_path):
    rows = [
        {"premise": a, "hypothesis": digit, "label": "entailment" if MEANS[a] == digit else "contradiction"}
        for at, a in enumerate(MEANS)
        for digit in (MEANS[a], str((at + 1) % 8 + 1))
    ]
    return write(tmp_path / "nli.jsonl", rows)


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(" ".join(each) for each in combinations("abcdefgh", 5)))
    return tmp_path / "text.txt"


def nli(*rows):
    return [Example(Kind.NLI, (a, b), value) for a, b, value in rows]


@pytest.mark.parametrize(
    ("kinds", "options", "loss"),
    [
        ({Kind.SCORED}, {}, "cosine"),
        ({Kind.NLI}, {}, "ranking"),
        ({Kind.NLI}, {"loss": "softmax"}, "softmax"),
        ({Kind.NLI}, {"teacher": "x"}, "cosine"),
        ({Kind.NLI, Kind.SCORED}, {}, "cosine"),
        ({Kind.NLI, Kind.POSITIVE}, {}, "ranking"),
        ({Kind.CLASSES}, {}, "cosine"),
        ({Kind.TEXTS}, {}, "tsdae"),
        ({Kind.NLI}, {"loss": "tsdae"}, "tsdae"),
    ],
)
def test_the_loss_follows_the_shape(kinds, options, loss):
    assert choose_loss(kinds, EmbeddingTrainOptions(**options)) == loss


@pytest.mark.parametrize(
    ("kinds", "options", "message"),
    [
        ({Kind.SCORED}, {"loss": "ranking"}, "trains on positive pairs or labelled pairs, but the data holds scored"),
        ({Kind.SCORED, Kind.POSITIVE}, {}, "No one loss"),
        ({Kind.SCORED}, {"hard_negatives": 1}, "--hard-negatives is for the ranking loss"),
        ({Kind.NLI}, {"loss": "softmax", "matryoshka": (8,)}, "--matryoshka is for"),
        ({Kind.SCORED}, {"silver_pairs": 5}, "Add --teacher"),
        ({Kind.NLI}, {"miner": "x"}, "nothing to find"),
    ],
)
def test_options_that_do_not_fit_are_refused(kinds, options, message):
    with pytest.raises((DataError, InputError), match=message):
        choose_loss(kinds, EmbeddingTrainOptions(**options))


def test_only_entailments_are_positives():
    examples = nli(("p", "e", 1), ("p", "n", 0.5), ("p", "c", 0), ("q", "f", 1), ("q", "g", 1))

    def texts(**options):
        return ["".join(row.texts) for row in rows_for("ranking", examples, EmbeddingTrainOptions(**options))]

    assert texts() == ["pec", "qfe", "qge"]
    assert texts(negatives="none") == ["pe", "qf", "qg"]
    assert texts(negatives="shuffled")[0] in ("pef", "peg")
    assert [row.label for row in rows_for("cosine", examples, EmbeddingTrainOptions())] == [1, 0, 0, 1, 1]


@pytest.mark.parametrize(("scores", "labels"), [([1, 2, 5], [0, 0.25, 1]), ([-0.5, 0.9], [-0.5, 0.9])])
def test_scores_of_any_range(scores, labels):
    examples = [Example(Kind.SCORED, ("a", "b"), score) for score in scores]
    assert [row.label for row in rows_for("cosine", examples, EmbeddingTrainOptions())] == labels


def test_classes_become_pairs():
    examples = [Example(Kind.CLASSES, (text,), text[0]) for text in ("a1", "a2", "a3", "b1", "b2", "c1")]
    rows = rows_for("cosine", examples, EmbeddingTrainOptions())
    assert len(rows) == 11
    assert all(a != b and (a[0] == b[0]) == label for (a, b), label in rows)


@pytest.mark.parametrize("prompts", [("", ""), ("q: ", "d: ")])
@pytest.mark.parametrize("matryoshka", [(), (8,)])
def test_one_pass_gives_the_librarys_loss(base, prompts, matryoshka):
    model = SentenceTransformer(str(base), device="cpu").eval()
    columns = [["a b", "c d e"], ["f", "g h"], ["i j", "k"]]
    batch = Collator(model, prompts)(
        [{f"text{n}": x[at] for n, x in enumerate(columns)} | {"label": 0} for at in (0, 1)]
    )
    passes = [{key[6:]: x for key, x in batch.items() if key.startswith(f"pass{n}_")} for n in range(len(set(prompts)))]
    standard = losses.MultipleNegativesRankingLoss(model)
    standard = losses.MatryoshkaLoss(model, standard, [64, 8]) if matryoshka else standard
    expected = standard([model.preprocess(x, prompt=prompts[n > 0]) for n, x in enumerate(columns)], None)
    torch.testing.assert_close(supervised_loss("ranking", model, matryoshka)(passes, batch["label"]), expected)


@pytest.mark.parametrize(
    "options",
    [{"loss": "cosine", "pooling": "cls"}, {"matryoshka": 8, "hard_negatives": 1}],
    ids=str,
)
def test_each_loss_learns(base, nli_file, tmp_path, options):
    scored = [{"s1": a, "s2": digit, "score": int(MEANS[a] == digit)} for a in MEANS for digit in MEANS.values()]
    settings = {"eval_data": write(tmp_path / "scored.jsonl", scored), "epochs": 30, "eval_every": 1000}
    result = taskzoo.train("embedding", nli_file, tmp_path / "out", base=base, **QUICKLY | settings | options)
    assert result.after.value > max(result.before.value + 0.2, 0.3)
    assert SentenceTransformer(str(result.path))[1].pooling_mode == options.get("pooling", "mean")


@pytest.mark.parametrize("name", ["softmax", "cosine", "tsdae"])
def test_a_run_makes_the_steps_of_the_librarys_loss_in_a_plain_loop(nli_file, tmp_path, name):
    still = tiny_checkpoint(tmp_path / "still", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    how = {"loss": name, "max_steps": 5, "warmup": 0, "holdout": 0, "learning_rate": 2e-3}
    out = taskzoo.train(
        "embedding", nli_file, tmp_path / "out", base=still, **how, **{"deletion": 0} if name == "tsdae" else {}
    )
    rows = [json.loads(line) for line in nli_file.read_text().splitlines()]
    columns = [[row[key] for row in rows] for key in ("premise", "hypothesis")]
    labels = torch.tensor([row["label"] == "entailment" for row in rows])
    torch.manual_seed(0)
    model = open_checkpoint(find_source(still), None)
    if name == "tsdae":
        model, columns = with_pooling(model, "cls"), [[*MEANS, *MEANS.values()]] * 2
        loss = losses.DenoisingAutoEncoderLoss(model)
    else:
        loss = losses.SoftmaxLoss(model, 64, 3) if name == "softmax" else losses.CosineSimilarityLoss(model)
    optimiser, expected = torch.optim.AdamW(loss.parameters(), 2e-3, weight_decay=0), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 5)
    for _ in range(5):
        value = loss([model.preprocess(texts) for texts in columns], labels * (2 if name == "softmax" else 1))
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for act in (optimiser.step, schedule.step, optimiser.zero_grad):
            act()
        expected.append(value.item())
    found = [each["loss"] for each in json.loads((out.path / "metrics.json").read_text())["training"]]
    assert found == pytest.approx(expected, rel=2e-4)


def test_a_ranking_epoch_has_a_step_for_each_row_of_its_commonest_text(base, tmp_path):
    data = write(tmp_path / "x.jsonl", [{"anchor": a + b, "positive": b} for a in MEANS for b in "xyz"])
    out = taskzoo.train("embedding", data, tmp_path / "out", base=base, batch_size=12, epochs=2, holdout=0)
    assert json.loads((out.path / "metrics.json").read_text())["training"][-1]["step"] == 2 * 8


def test_no_text_is_twice_in_a_ranking_batch(base, tmp_path, monkeypatch):
    batches, collate = [], Collator.__call__
    monkeypatch.setattr(Collator, "__call__", lambda self, rows: batches.append(rows) or collate(self, rows))
    data = write(tmp_path / "x.jsonl", [{"anchor": a, "positive": a + b} for a in MEANS for b in "xyz"])
    taskzoo.train("embedding", data, tmp_path / "out", base=base, batch_size=4, holdout=0)
    assert len(batches) >= 6
    assert all(len({row["text0"] for row in rows}) == len(rows) for rows in batches)


class Angles:
    """A text is an angle in degrees."""

    def predict(self, texts, **_):
        angles = np.radians(np.float32(texts))
        return np.stack([np.cos(angles), np.sin(angles)], 1)


def test_hard_negatives_are_near_but_not_nearer_than_the_positive():
    rows = [Row(("0", "20")), Row(("0", "25")), Row(("90", "80"))]
    mined = mining.with_hard_negatives(rows, ["5", "30", "40"], Embedder(Angles()), 2, (None, None), random.Random(0))
    assert [row.texts[2:] for row in mined] == [("30", "40"), ("30", "40"), ("40", "30")]


class Teacher:
    """Its score falls with the angle, on a scale of its own."""

    def __init__(self, names=("score",), sign=1):
        self.labels, self._sign = lambda: names, sign

    def predict(self, pairs):
        result = namedtuple("Result", "label score")
        return [[result(self.labels()[0], 7 - self._sign * abs(float(a) - float(b)))] for a, b in pairs]


def test_silver_pairs(tmp_path):
    gold = [Row(("0", "10"), 0.9), Row(("40", "90"), 0.5), Row(("0", "90"), 0.1)]

    def silver(given=None, most=None, teacher=Teacher()):  # noqa: B008
        rows = mining.silver_rows(gold, given, most, teacher, lambda: Embedder(Angles()), random.Random(0))
        return {tuple(sorted(row.texts)): round(row.label, 6) for row in rows}

    assert silver() == {("10", "40"): 0.7, ("0", "40"): 0.6, ("10", "90"): 0.2}
    # Of six sampled pairs only one is alike, so the others are thinned to the gold pairs' share.
    texts = write(tmp_path / "texts.jsonl", ["1", "2", "80", "170"])
    assert [score > 0.5 for score in silver(Data.of(texts)).values()] == [True, False]
    assert silver(most=1) == {("10", "40"): 0.7}
    given = [{"premise": a, "hypothesis": b, "label": 1} for a, b in (("10", "0"), ("1", "2"), ("2", "1"), ("5", "55"))]
    assert silver(Data.of(write(tmp_path / "x.jsonl", given))) == {("1", "2"): 0.9, ("5", "55"): 0.5}
    with pytest.raises(ModelError, match="do not rise"):
        silver(teacher=Teacher(sign=-1))
    with pytest.raises(ModelError, match="none says that a pair is alike"):
        silver(teacher=Teacher(("cats", "dogs")))


def test_augmented_sbert(base, pairs_file, tmp_path):
    settings = {"base": base, "eval_data": pairs_file, "warmup_steps": 2, "epochs": 6, "eval_every": 1000}
    result = taskzoo.train("embedding", pairs_file, tmp_path / "out", recipe="augmented-sbert", **QUICKLY | settings)
    assert list(result.stages) == ["cross", "gold", "augmented"]
    assert result.stages["gold"].before == result.before
    assert re.search(r'"silver pairs": [1-9]', (result.path / "metrics.json").read_text())


def test_words_are_deleted_whole(base):
    model = SentenceTransformer(str(base), device="cpu")
    batch = tsdae.WordCollator(model)([{"text0": text} for text in ("qx zj xq jz qz " * 5, "qq") * 100])
    features = {name.removeprefix("text_"): value for name, value in batch.items()}
    damaged = tsdae.delete_words(features, 0.6, torch.Generator().manual_seed(0))
    texts = [model.tokenizer.decode(ids[mask == 1]).split() for ids, mask in zip(*damaged.values(), strict=True)]
    assert all(words == ["[CLS]", "qq", "[SEP]"] for words in texts[1::2])
    kept = [word for words in texts[::2] for word in words[1:-1]]
    assert set(kept) == {"qx", "zj", "xq", "jz", "qz"}
    assert len(kept) / 2500 == pytest.approx(0.4, abs=0.03)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_tsdae_gives_the_librarys_loss(tmp_path, family):
    model = with_pooling(SentenceTransformer(str(tiny_checkpoint(tmp_path, family)), device="cpu"), "cls").eval()
    texts = ["a river and a stone", "cloud"]
    features = {key[5:]: x for key, x in tsdae.WordCollator(model)([{"text0": text} for text in texts]).items()}
    torch.manual_seed(0)
    standard = losses.DenoisingAutoEncoderLoss(model).eval()
    expected = standard([model.preprocess(texts), model.preprocess(texts)], None)
    torch.manual_seed(0)
    loss = tsdae.DenoisingLoss(model, 0)
    torch.testing.assert_close(loss([features]), expected)
    assert loss.decoder.get_input_embeddings().weight is model[0].auto_model.get_input_embeddings().weight


@pytest.mark.parametrize(("family", "name"), [("distilbert", "DistilBERT"), ("mpnet", "MPNet")])
def test_tsdae_refuses_a_family_without_a_decoder(text_file, tmp_path, family, name):
    with pytest.raises(ModelError, match=f"is a {name} model.*no decoder"):
        taskzoo.train("embedding", text_file, tmp_path / "out", base=tiny_checkpoint(tmp_path / "base", family))


@pytest.mark.parametrize(("name", "pooling"), [("adapt-tsdae", "cls"), ("adapt-mlm", "mean")])
def test_adaptation_starts_from_the_adapted_model(base, text_file, pairs_file, tmp_path, name, pooling):
    settings = {"adapt.data": str(text_file), "adapt.learning_rate": 1e-3, "supervised.learning_rate": 0}
    how = {"base": base, "eval_data": pairs_file, "recipe": name, "settings": settings}
    result = taskzoo.train("embedding", pairs_file, tmp_path / "out", **how)
    first, adapted, last = (
        next(x for key, x in load_file(each / WEIGHTS).items() if "word_embeddings" in key)
        for each in (base, result.stages["adapt"].path, result.path)
    )
    assert last.equal(adapted)
    assert not last.equal(first)
    assert SentenceTransformer(str(result.path))[1].pooling_mode == pooling


@pytest.mark.parametrize("loss", ["softmax", "ranking", "tsdae"])
def test_resuming_reaches_the_same_weights(base, nli_file, tmp_path, loss):
    def train(name, **more):
        settings = {"loss": loss, "epochs": 3, "batch_size": 4, "learning_rate": 1e-3, "save_every": 1, "holdout": 0}
        return load_file(
            taskzoo.train("embedding", nli_file, tmp_path / name, base=base, **settings | more).path / WEIGHTS
        )

    expected = train("whole")
    steps = count(1)

    def fail(*_):
        if next(steps) == (4 if loss == "ranking" else 7):
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(fail), pytest.raises(KeyboardInterrupt):
        train("broken")
    torch.testing.assert_close(train("broken", resume=True), expected, rtol=0, atol=0)


def test_ranking_batches_hold_every_row_of_each_epoch_though_texts_repeat():
    rows = Dataset.from_dict({"text0": [f"q{n % 37}" for n in range(60)], "text1": [f"a{n % 4}" for n in range(60)]})
    sampler = Unrepeated(rows, batch_size=16, drop_last=False, generator=torch.Generator(), seed=0)
    assert all(len({at % 4 for at in batch}) == len(batch) for batch in sampler)
    for epoch in range(12):
        sampler.set_epoch(epoch)
        batches = list(sampler)
        assert len(batches) == len(sampler) >= 15
        assert all(batches)
        assert sorted(at for batch in batches for at in batch) == list(range(60))
