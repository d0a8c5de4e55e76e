import json

import numpy as np
import pytest
import torch
import transformers

import taskzoo
from taskzoo.shrinking import ShrinkError, shrink
from taskzoo.testing import tiny_checkpoint

QUICK = {"minutes": 0.02, "device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(each[:120] for each in taskzoo.calibration_texts()), "utf-8")
    return path


def attempt(*arguments, **keywords):
    try:
        return shrink(*arguments, **QUICK | keywords)
    except ShrinkError as error:
        return error.result


@pytest.mark.parametrize(
    ("family", "auto_class"),
    [
        ("bert", "AutoModel"),
        ("distilbert", "AutoModelForSequenceClassification"),
        ("roberta", "AutoModelForMaskedLM"),
        ("mpnet", "AutoModelForTokenClassification"),
        ("modernbert", "AutoModelForTokenClassification"),
    ],
)
def test_the_result_is_an_ordinary_smaller_checkpoint(tmp_path, text_file, family, auto_class):
    source = tiny_checkpoint(tmp_path / "source", family, auto_class, num_hidden_layers=4)
    result = attempt(source, tmp_path / "small", data=text_file, layers=2, width=48)
    model, loaded = getattr(transformers, auto_class).from_pretrained(result.path, output_loading_info=True)
    assert not any(loaded.values())
    assert model.config.num_hidden_layers == 2
    size = result.report["size"]["parameters"]
    assert model.base_model.num_parameters() == size["after"] < size["before"]
    assert json.loads((result.path / "shrink.json").read_text()) == result.report
    assert (result.path / "shrink.png").read_bytes().startswith(b"\x89PNG")


def test_speedup(tmp_path, text_file):
    source = tiny_checkpoint(tmp_path / "source", num_hidden_layers=4)
    print(attempt(source, tmp_path / "small", data=text_file, speedup=1.5).report)
