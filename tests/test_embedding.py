import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scipy import stats
from scipy.spatial import distance
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import taskzoo

TEXTS = ["salt marsh", "", "When do owls hunt, and where do they sleep?", "ok"]


def assemble(base, folder, pooling, *later, **settings):
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[modules.Transformer(str(base)), pooling, *later], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_module_is_exported(embedding_checkpoint, tmp_path, include_prompt):
    modes = modules.Pooling.POOLING_MODES
    library = assemble(
        embedding_checkpoint,
        tmp_path / "source",
        modules.Pooling(64, modes, include_prompt=include_prompt),
        modules.Dense(64 * len(modes), 24),
        modules.Dropout(0.5),
        modules.LayerNorm(24),
        modules.Normalize(),
        prompts={"query": "Find this: ", "document": ""},
    )
    model = taskzoo.load(taskzoo.export(tmp_path / "source", tmp_path / "out", precision="fp32"))
    for name in (None, "query", "document"):
        vectors = model.predict(TEXTS, prompt_name=name)
        assert (vectors.shape, vectors.dtype) == ((4, 24), np.float32)
        np.testing.assert_allclose(vectors, library.encode(TEXTS, prompt_name=name), atol=1e-4)
    cut = library.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(model.predict(TEXTS, dimensions=8), cut, atol=1e-4)


def test_a_module_that_cannot_be_exported_is_refused_by_name(embedding_checkpoint, tmp_path):
    assemble(embedding_checkpoint, tmp_path / "source", modules.CNN(64, 8, [1]), modules.Pooling(8))
    with pytest.raises(taskzoo.ModelError, match="Module 1 of source is CNN"):
        taskzoo.export(tmp_path / "source", tmp_path / "out")


def test_a_plain_encoder_gets_mean_pooling(embedding_checkpoint):
    from transformers import AutoModel, AutoTokenizer

    batch = AutoTokenizer.from_pretrained(embedding_checkpoint)(["salt marsh"], return_tensors="pt")
    expected = AutoModel.from_pretrained(embedding_checkpoint)(**batch)[0].mean(1).detach()
    np.testing.assert_allclose(taskzoo.load(embedding_checkpoint).predict(["salt marsh"]), expected, atol=1e-5)


def test_a_checkpoint_that_lacks_weights_is_refused(embedding_checkpoint, tmp_path):
    source = shutil.copytree(embedding_checkpoint, tmp_path / "deeper")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(taskzoo.ModelError, match=r"encoder\.layer\.2"):
        taskzoo.load(source)


def test_e5_gets_its_prompts_once(embedding_checkpoint, tmp_path):
    e5 = taskzoo.load(shutil.copytree(embedding_checkpoint, tmp_path / "e5-small-v2"))
    text = "when do owls hunt"
    query, passage = taskzoo.load(embedding_checkpoint).predict([f"query: {text}", f"passage: {text}"])
    assert np.abs(query - passage).max() > 0.01
    np.testing.assert_allclose(
        e5.predict([text, f"query: {text}", f"passage: {text}"]), [query, query, passage], atol=1e-5
    )
    np.testing.assert_allclose(e5.predict([text, f"passage: {text}"], prompt_name="passage"), [passage] * 2, atol=1e-5)


def test_the_models_limit_wins_over_the_tokenizer_files(embedding_checkpoint, tmp_path):
    library = assemble(embedding_checkpoint, tmp_path / "source", modules.Pooling(64))
    library.max_seq_length = 32
    library.save(str(tmp_path / "source"), create_model_card=False)
    tokenizer = library.tokenizer.backend_tokenizer
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(tmp_path / "source" / "tokenizer.json"))
    model = taskzoo.load(tmp_path / "source")
    with pytest.warns(taskzoo.TruncationWarning, match="2 inputs were cut at the model's limit of 32 tokens"):
        vectors = model.predict(["a " * count + last for count in (29, 30) for last in "bc"] + ["ok"])
    assert np.abs(vectors[0] - vectors[1]).max() > 1e-3
    np.testing.assert_allclose(vectors[2], vectors[3], atol=1e-6)
    np.testing.assert_allclose(vectors[4], library.encode("ok"), atol=1e-5)


def test_empty_text_and_no_text(embedding_bundle):
    model = taskzoo.load(embedding_bundle)
    assert model.predict(["a", "", "b"]).shape == (3, 64)
    assert model.predict([]).shape == (0, 64)
    assert model.predict(iter(["a"]), dimensions=np.int64(5)).shape == (1, 5)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("one text", {}, r"pass \[input\]"),
        (["a", None], {}, "Input 1: it must be text, not NoneType"),
        (["a", "\ud83d"], {}, "Input 1: .*surrogate"),
        (["a"], {"dimension": 3}, "Unknown option 'dimension'.*dimensions"),
        (["a"], {"dimensions": 65}, "have 64 dimensions"),
        (["a"], {"dimensions": 0}, "at least 1"),
        (["a"], {"dimensions": True}, "a whole number"),
        (["a"], {"normalize": "yes"}, "true or false"),
        (["a"], {"prompt_name": "passage"}, "no prompt 'passage'"),
    ],
)
def test_bad_calls_name_their_cause(embedding_bundle, inputs, options, message):
    with pytest.raises(taskzoo.InputError, match=message):
        taskzoo.load(embedding_bundle).predict(inputs, **options)


def test_metrics_equal_scipys(embedding_bundle, pairs_file, command):
    firsts, seconds, scores = zip(*(line.split(",") for line in pairs_file.read_text().splitlines()[1:]), strict=True)
    a, b = (taskzoo.load(embedding_bundle).predict(side).astype(float) for side in (firsts, seconds))
    report = json.loads(command("evaluate", embedding_bundle, "--data", pairs_file, "--json").stdout)
    assert report["main"] == "spearman_cosine"
    for name, similarity in {
        "cosine": lambda x, y: round(1 - distance.cosine(x, y), 12),
        "dot": np.dot,
        "euclidean": lambda x, y: -distance.euclidean(x, y),
        "manhattan": lambda x, y: -distance.cityblock(x, y),
    }.items():
        values = list(map(similarity, a, b))
        for correlation, standard in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr)):
            assert report["metrics"][f"{correlation}_{name}"] == pytest.approx(standard(np.float64(scores), values)[0])


def test_training_learns_and_opens_in_the_library(embedding_checkpoint, pairs_file, tmp_path, command):
    arguments = ["train", "embedding", "--base", embedding_checkpoint, "--data", pairs_file, "-o", tmp_path / "out"]
    report = json.loads(
        command(*arguments, "--eval-data", pairs_file, "--epochs", 20, "--learning-rate", 2e-3, "--json").stdout
    )
    before, after = (report[when]["metrics"]["pearson_cosine"] for when in ("before", "after"))
    assert after > max(before + 0.05, 0.9)
    library = SentenceTransformer(str(tmp_path / "out"))
    np.testing.assert_allclose(taskzoo.load(tmp_path / "out").predict(TEXTS), library.encode(TEXTS), atol=1e-5)
    assert "not an empty folder" in command(*arguments).stderr


def test_run_shows_a_similarity_table(embedding_bundle, command):
    output = command("run", embedding_bundle, "[red]a kettle :smile:", "tide").stdout
    assert "[red]a kettle :smile:" in output
    assert output.count("1.00") == 2


@pytest.mark.parametrize("suffix", [".npy", ".jsonl", ".parquet"])
def test_run_streams_a_file(embedding_bundle, command, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("taskzoo.model.CHUNK_ITEMS", 4)
    texts = [f"line {number}" for number in range(10)] + ["tide " * 200]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    path = tmp_path / f"out{suffix}"
    result = command("run", embedding_bundle, "--input", tmp_path / "in.txt", "--output", path, "--dimensions", 9)
    assert "1 input was cut at the model's limit of 64 tokens" in result.stderr
    if suffix == ".npy":
        vectors = np.load(path)
    else:
        rows = (
            pq.read_table(path).to_pylist()
            if suffix == ".parquet"
            else list(map(json.loads, path.read_bytes().splitlines()))
        )
        assert [row["input"] for row in rows] == texts
        vectors = [row["result"] for row in rows]
    with taskzoo.counting():
        np.testing.assert_allclose(vectors, taskzoo.load(embedding_bundle).predict(texts, dimensions=9), atol=1e-6)


def test_a_failed_run_leaves_the_earlier_output(embedding_bundle, command, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"text": "a"}\n{"text": 3}\n')
    output.write_text("earlier")
    assert "line 2" in command("run", embedding_bundle, "--input", source, "-o", output).stderr
    assert "is the input too" in command("run", embedding_bundle, "--input", source, "-o", source).stderr
    assert "ends in .jsonl" in command("run", embedding_bundle, "a", "-o", tmp_path / "out.xlsx").stderr
    assert output.read_text() == "earlier"
    assert set(tmp_path.iterdir()) == {source, output}


@pytest.mark.hub
def test_minilm_as_published(tmp_path):
    model = taskzoo.load(taskzoo.export("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "out", precision="int8"))
    with taskzoo.counting() as usage:
        vectors = model.predict(
            ["tide " * count + last for count in (150, 300) for last in ("cat", "bus")] + ["red kettle"]
        )
    assert (model.max_length, usage.truncated) == (256, 2)
    assert np.abs(vectors[0] - vectors[1]).max() > 1e-3
    np.testing.assert_allclose(vectors[2], vectors[3], atol=1e-6)
    np.testing.assert_allclose(vectors[4:], model.predict(["red kettle"]), atol=1e-6)
