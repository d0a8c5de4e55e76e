"""Every encoder task on every family of model."""

import pytest
import transformers
from safetensors.torch import load_file, save_file

import taskzoo
from taskzoo import ExportRequest, ModelError
from taskzoo.agreement import to_rounding
from taskzoo.model import find
from taskzoo.testing import FAMILIES, tiny_checkpoint

HEADS = ("TokenClassification", "QuestionAnswering", "MaskedLM", "SequenceClassification")


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("head", HEADS)
def test_pipeline_equals_transformers(tmp_path, head, family):
    found = find(tiny_checkpoint(tmp_path, family, f"AutoModelFor{head}"))
    described = found.plugin.call("export", ExportRequest(found.stored))
    samples = [*described.samples[::60], *described.samples[-5:-2]]
    assert to_rounding(described.reference.observe(samples), found.load().observe(samples)).passed
    assert len(described.reference.predict(samples, 4)) == len(samples)


# The contract suite exports the other four families.
@pytest.mark.parametrize(
    ("family", "head", "config", "axis"),
    [
        ("xlm-roberta", "QuestionAnswering", {}, "token"),
        ("modernbert", "SequenceClassification", {"classifier_pooling": "mean", "num_labels": 1}, "item"),
    ],
)
def test_exports(tmp_path, family, head, config, axis):
    checkpoint = tiny_checkpoint(tmp_path / "checkpoint", family, f"AutoModelFor{head}", **config)
    bundle = taskzoo.export(checkpoint, tmp_path / "bundle", precision="fp32")
    assert bundle.manifest.axis == axis
    assert all(each.passed for each in taskzoo.verify(bundle))


@pytest.mark.parametrize(
    ("lost", "remedy"),
    [("classifier.weight", "Train it"), ("bert.encoder.layer.1.output.dense.weight", "save it again")],
)
def test_missing_weights_are_refused(tmp_path, lost, remedy):
    weights = tiny_checkpoint(tmp_path, "bert", "AutoModelForTokenClassification") / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(weights).items() if name != lost}, weights, {"format": "pt"})
    with pytest.raises(ModelError, match=f"{lost}.*{remedy}"):
        taskzoo.load(tmp_path)


def test_missing_tokenizer_is_refused(tmp_path):
    for path in tiny_checkpoint(tmp_path, "bert", "AutoModelForMaskedLM").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ModelError, match="tokenizer"):
        taskzoo.load(tmp_path, task="mlm")


def test_head_that_needs_more_than_the_last_layer_is_refused(tmp_path, monkeypatch):
    forward = transformers.BertForTokenClassification.forward

    def reads_its_neighbours(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.logits = output.logits.cumsum(1)
        return output

    monkeypatch.setattr(transformers.BertForTokenClassification, "forward", reads_its_neighbours)
    with pytest.raises(ModelError, match="does not run apart from its backbone"):
        taskzoo.load(tiny_checkpoint(tmp_path, "bert", "AutoModelForTokenClassification"))
