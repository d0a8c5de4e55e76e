"""Portable bundles in Optimum, and Optimum's exports in taskzoo: pytest -m hub tests/test_optimum.py.

Optimum needs transformers 4, so it gets the benchmarks' environment, which is installed on first use.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import taskzoo
from target_models import ENCODERS, checkpoint, export, exported, in_torch
from taskzoo.agreement import to_rounding
from taskzoo.testing import tiny_checkpoint

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore::taskzoo.TruncationWarning")]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Hi", "The old ferry left the pier at noon.", "Zoë met 猫 in Malmö", "rain " * 20]
KINDS = {
    "embedding": "FeatureExtraction",
    "ner": "TokenClassification",
    "qa": "QuestionAnswering",
    "mlm": "MaskedLM",
    "classification": "SequenceClassification",
    "generation": "CausalLM",
}
EXPORTED_BY_OPTIMUM = ENCODERS[1:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimum")
    backbone = modules.Transformer(str(tiny_checkpoint(folder / "bert")))
    torch.manual_seed(0)
    parts = [backbone, modules.Pooling(64, "mean", include_prompt=False), modules.Dense(64, 16), modules.Normalize()]
    SentenceTransformer(modules=parts, prompts={"q": "query: "}, default_prompt_name="q").save(str(folder / "dense"))
    request = {
        "texts": TEXTS,
        "models": {
            task: [kind, exported(task, "onnx-portable", "fp32").path, task in EXPORTED_BY_OPTIMUM and checkpoint(task)]
            for task, kind in KINDS.items()
        },
        "sentences": {
            "dense": export(folder / "dense", folder / "dense-bundle", target="onnx-portable").path,
            "plain": exported("embedding", "onnx-portable", "fp32").path,
            "minilm": export(MINILM, folder / "minilm", target="onnx-portable").path,
        },
    }
    (folder / "request.json").write_text(json.dumps(request, default=str))
    sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
    from frame.cache import environment

    subprocess.run([environment("optimum"), "-P", Path(__file__).with_name("optimum_peer.py"), folder], check=True)
    return folder


@pytest.mark.parametrize("task", ENCODERS)
def test_a_bundle_opens_in_optimum(folder, task):
    auto = getattr(transformers, "AutoModel" if task == "embedding" else f"AutoModelFor{KINDS[task]}")
    model, tokenizer = (
        auto.from_pretrained(checkpoint(task)),
        transformers.AutoTokenizer.from_pretrained(checkpoint(task)),
    )
    with torch.no_grad():
        alone = [
            np.stack(list(model(**tokenizer(x, truncation=True, return_tensors="pt")).values()), -1) for x in TEXTS
        ]
    expected = np.concatenate(alone if task == "classification" else [each[0] for each in alone])
    np.testing.assert_allclose(np.load(folder / "answers.npz")[task], expected, atol=1e-4)


def test_a_decoder_generates_in_optimum(folder):
    expected = [list(each.token_ids) for each in in_torch("generation").predict(TEXTS, max_new_tokens=8)]
    assert np.load(folder / "answers.npz")["generation"].tolist() == expected


@pytest.mark.parametrize("name", ["dense", "plain", "minilm"])
def test_a_bundle_opens_in_sentence_transformers(folder, name):
    source = {"dense": folder / "dense", "plain": checkpoint("embedding"), "minilm": MINILM}[name]
    expected = SentenceTransformer(str(source)).encode(TEXTS)
    np.testing.assert_allclose(np.load(folder / "answers.npz")[name], expected, atol=1e-4)


@pytest.mark.parametrize("task", EXPORTED_BY_OPTIMUM)
def test_optimums_export_runs_here(folder, task):
    inputs = exported(task, "onnx-portable", "fp32").probes().inputs
    assert to_rounding(in_torch(task).observe(inputs), taskzoo.load(folder / task).observe(inputs)).passed


def test_an_export_on_the_hub_runs_here():
    actual = taskzoo.load("Xenova/all-MiniLM-L6-v2").predict(TEXTS, normalize=True)
    np.testing.assert_allclose(actual, SentenceTransformer(MINILM).encode(TEXTS), atol=1e-4)
