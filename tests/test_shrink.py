import json
import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense

import taskzoo
from taskzoo import ShrinkError, shrink
from taskzoo.lineage import whole_loss, whole_loss_lines
from taskzoo.testing import tiny_checkpoint
from taskzoo.testing.tiny import tiny_decoder
from taskzoo_export.shrink import recovery, workflow
from taskzoo_export.shrink.shapes import Shape
from taskzoo_export.shrink.timing import Costs

QUICK = {"minutes": 0.01, "device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(each[:120] for each in taskzoo.calibration_texts()), "utf-8")
    return path


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("original") / "original", num_hidden_layers=4)


def attempt(*arguments, **keywords):
    try:
        return shrink(*arguments, **QUICK | keywords)
    except ShrinkError as error:
        return error.result


@pytest.mark.parametrize(
    ("family", "auto_class"),
    [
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


def test_the_command_chooses_a_shape_and_reports(tmp_path, original, text_file, command, monkeypatch):
    costs = Costs(Shape.even((0, 1, 2, 3), 4, 128), 12e-5, fixed=0, layer=2e-6, head=2e-6, unit=2e-5 / 128)
    monkeypatch.setattr(Costs, "measure", lambda *_: costs)
    output = tmp_path / "small"
    flags = ("--speedup", 2, "--minutes", 0.02, "--floor", 0.5, "--device", "cpu")
    result = command("shrink", original, "--data", text_file, "-o", output, *flags)
    assert result.exit_code == 0, result.output
    assert [path.name for path in tmp_path.iterdir()] == ["small"]
    report = json.loads((output / "shrink.json").read_text())
    best = min(report["tried"], key=lambda each: each["error"])
    assert len(report["tried"]) > 1
    assert all(costs.speedup(Shape(each["layers"], each["heads"], each["widths"])) >= 2 for each in report["tried"])
    assert set(best["heads"]) == {4}  # as an embedding model asks
    config = transformers.AutoConfig.from_pretrained(output)
    assert (config.num_hidden_layers, config.intermediate_size) == (len(best["layers"]), max(best["widths"]))
    for text in (result.stdout, (output / "README.md").read_text()):
        assert all(each in text for each in ("not interchangeable", "cosine to the original's", "Another domain"))


@pytest.mark.parametrize("target", ["onnx", "onnx-portable"])
def test_a_bundle_has_none_of_the_zeros_that_fill_its_checkpoint(tmp_path, original, target):
    source = shutil.copytree(original, tmp_path / "filled")
    weights = load_file(source / "model.safetensors")
    weights["encoder.layer.1.attention.output.dense.weight"][:, 16:48] = 0
    weights["encoder.layer.2.output.dense.weight"][:, 40:] = 0
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    bundle = taskzoo.export(source, tmp_path / "bundle", target=target, precision="fp32")
    graph = onnx.load(next(bundle.path.rglob("*.onnx"))).graph
    heads = [each.i for node in graph.node for each in node.attribute if each.name == "q_num_heads"]
    assert heads == ([4, 2, 4, 4] if target == "onnx" else [])
    shapes = [set(each.dims) for each in graph.initializer]
    assert {64, 32} in shapes
    assert shapes.count({64, 40}) == 2


def test_a_failure_is_not_published_and_resumes_under_another_limit(tmp_path, original, text_file, monkeypatch):
    output, settings = tmp_path / "small", {"data": text_file, "layers": 1, **QUICK}
    with pytest.raises(ShrinkError, match=r"Nothing was published.*allows a speed-up of about 1\.0") as caught:
        shrink(original, output, floor=0.999999, **settings)
    assert not output.exists()
    assert "Do not use it" in (caught.value.result.path / "README.md").read_text()
    with pytest.raises(taskzoo.OutputError, match="--resume"):
        shrink(original, output, floor=0.1, **settings)
    with pytest.raises(taskzoo.OutputError, match="another width"):
        shrink(original, output, floor=0.1, width=64, resume=True, **settings)
    monkeypatch.delattr(workflow, "make_plan")
    assert shrink(original, output, floor=0.1, resume=True, **settings).report["passed"]
    assert [path.name for path in tmp_path.iterdir()] == ["small"]


def test_an_interrupted_run_goes_on_without_the_original_running_again(tmp_path, original, text_file, monkeypatch):
    settings = {"data": text_file, "layers": 2, "width": 32, "minutes": 5, "floor": 0.1}
    objective, calls = recovery.objective, []

    def interrupting(*arguments):
        calls.append(1)
        if len(calls) == 30:
            raise KeyboardInterrupt
        return objective(*arguments)

    monkeypatch.setattr(recovery, "objective", interrupting)
    monkeypatch.setattr(recovery, "_MOST_EPOCHS", 2)
    with pytest.raises(KeyboardInterrupt):
        attempt(original, tmp_path / "small", **settings)
    stopped = torch.load(tmp_path / "small.partial/state.pt")["progress"]
    monkeypatch.delattr(recovery, "teach")
    monkeypatch.delattr(recovery, "repaired")
    done = attempt(original, tmp_path / "small", resume=True, **settings).report["recovery"]
    assert 0 < stopped["steps"] < done["steps"]
    assert done["error_distilled"] < done["error_refitted"]


def test_a_rate_that_is_too_high_is_lowered_and_does_no_harm(tmp_path, original, text_file, monkeypatch):
    monkeypatch.setattr(recovery, "_RATE", 0.01)
    monkeypatch.setattr(recovery, "_CHECK_S", (0.05, 0.05))
    monkeypatch.setattr(recovery, "_MOST_EPOCHS", 2)
    done = attempt(original, tmp_path / "small", data=text_file, layers=2, minutes=5).report["recovery"]
    assert done["setbacks"] > 0
    assert done["error_distilled"] <= done["error_refitted"]


@pytest.mark.parametrize(("after", "passed"), [(0.795, True), (0.79, False)])
def test_with_labels_the_metric_decides(tmp_path, original, text_file, pairs_file, monkeypatch, after, passed):
    scores = iter([0.8, after, 0.8])
    monkeypatch.setattr(taskzoo, "evaluate", lambda *_: taskzoo.Scores("score", {"score": next(scores)}, 25))
    report = attempt(original, tmp_path / "small", data=text_file, eval_data=pairs_file, layers=2, floor=1).report
    assert report["passed"] is passed
    assert (tmp_path / "small").exists() is passed
    assert report["held_out"]["metric"]["drop"] == pytest.approx(1 - after / 0.8)
    assert report["curve"][0]["passed"] is (None if passed else True)


def test_what_is_reported_on_is_never_learnt_from(tmp_path, original, text_file, pairs_file, monkeypatch):
    def stop(request, texts, folder):
        raise LookupError(texts)

    monkeypatch.setattr(workflow, "_run", stop)
    with pytest.raises(LookupError) as caught:
        attempt(original, tmp_path / "small", data=[text_file, pairs_file, text_file], eval_data=pairs_file, layers=1)
    texts = caught.value.args[0]
    parts = [texts.training, texts.validation, texts.held_out]
    assert len({text for part in parts for text in part}) == sum(map(len, parts))
    assert "river stone cloud market" in texts.held_out


def test_the_export_reports_the_whole_loss(tmp_path, original, text_file, pairs_file, command):
    source = shutil.copytree(original, tmp_path / "original")
    settings = {"data": text_file, "eval_data": pairs_file, "max_drop": 0.9}
    first = shrink(source, tmp_path / "first", layers=2, **settings, **QUICK)
    second = shrink(first, tmp_path / "deeper/second", layers=1, **settings, **QUICK)
    result = command("export", second.path, "-o", tmp_path / "bundle", "--precision", "fp32", "--data", pairs_file)
    whole = taskzoo.Bundle.open(tmp_path / "bundle").manifest.gate["original"]
    assert whole["metric"]["before"] == pytest.approx(taskzoo.evaluate(source, pairs_file).value)
    assert whole["metric"]["after"] == pytest.approx(second.report["held_out"]["metric"]["after"], abs=1e-3)
    assert whole["agreement"]["cosine to the original's vector"] < 0.9999
    for text in (result.stdout, (tmp_path / "bundle/README.md").read_text()):
        assert "Shrinking and exporting together" in text

    shutil.rmtree(source)
    arguments = (taskzoo.load(tmp_path / "bundle"), [], ["a", "b", "c"], None, 1)
    lines = whole_loss_lines(whole_loss(taskzoo.Source("second", second.path), *arguments))
    assert "was not measured" in lines[-1]


def test_modules_prompts_and_old_weight_files_are_carried_over(tmp_path, original, text_file):
    model, source = SentenceTransformer(str(original), device="cpu"), tmp_path / "e5-small"
    model.append(Dense(64, 16)).save(str(source))
    weights = {name: each.half() for name, each in load_file(source / "model.safetensors").items()}
    torch.save(weights, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    result = attempt(source, tmp_path / "small", data=text_file, width=64)
    assert {each.dtype for each in load_file(result.path / "model.safetensors").values()} == {torch.float16}
    assert not (result.path / "pytorch_model.bin").exists()
    stock = SentenceTransformer(str(result.path), device="cpu", model_kwargs={"dtype": torch.float32})
    assert stock.prompts == taskzoo.load(source).pipeline.settings["prompts"]
    vectors = [stock.encode(["salt marsh"]), taskzoo.load(result).predict(["salt marsh"])]
    assert vectors[0].shape == (1, 16)
    np.testing.assert_allclose(*vectors, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speedup": 1}, "above 1"),
        ({"speedup": float("nan")}, "above 1"),
        ({"speedup": 1000}, "smaller --speedup"),
        ({"speedup": 2, "layers": 1}, "one kind"),
        ({"layers": 0}, "1 or more"),
        ({"layers": 5}, "has 4 layers"),
        ({"layers": 4}, "no smaller"),
        ({"minutes": 0}, "--minutes"),
        ({"floor": 95}, "never be met"),
    ],
)
def test_bad_settings_leave_nothing(tmp_path, original, text_file, settings, message):
    with pytest.raises(taskzoo.InputError, match=message):
        attempt(original, tmp_path / "small", data=text_file, **settings)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_shrunk_is_refused(tmp_path, original, text_file):
    (tmp_path / "few.txt").write_text("one\ntwo\n" * 20)
    with pytest.raises(taskzoo.DataError, match="2 distinct inputs"):
        attempt(original, tmp_path / "small", data=tmp_path / "few.txt")
    with pytest.raises(taskzoo.InputError, match="holds the original"):
        attempt(original, original, data=text_file, overwrite=True)
    with pytest.raises(taskzoo.ModelError, match="is a decoder"):
        attempt(tiny_decoder(tmp_path / "decoder"), tmp_path / "small", data=text_file)
    shared = tiny_checkpoint(tmp_path / "albert", "albert", num_hidden_layers=3)
    with pytest.raises(taskzoo.ModelError, match="AlbertModel cannot be shrunk"):
        attempt(shared, tmp_path / "small", data=text_file)


@pytest.mark.gpu
def test_a_gpu_is_used_by_default(tmp_path, original, text_file):
    assert attempt(original, tmp_path / "small", data=text_file, layers=2, device=None).report["device"] == "cuda"
