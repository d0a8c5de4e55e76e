import errno
import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import taskzoo
from taskzoo.agreement import furthest_apart, to_rounding
from taskzoo.gate import Gate
from taskzoo.publish import staging
from taskzoo.testing import tiny_checkpoint
from taskzoo_export import onnx_target
from taskzoo_export.plan import Choice, ladder, weight_steps


@pytest.fixture(scope="module")
def traces():
    return {}


@pytest.fixture
def quick_trace(traces, monkeypatch):
    """Traces the one shared checkpoint once."""
    trace = onnx_target.trace

    def once(*arguments):
        if not traces:
            traces["model"] = trace(*arguments)
        return traces["model"].clone()

    monkeypatch.setattr(onnx_target, "trace", once)


def damage(monkeypatch, precision):
    """Alter one weight of every candidate of a precision."""
    lower = onnx_target.lower

    def damaged(template, products, chosen, *arguments, **keywords):
        if chosen == precision:
            products = [*products[:-1], replace(products[-1], weight=products[-1].weight[::-1] * 3)]
        return lower(template, products, chosen, *arguments, **keywords)

    monkeypatch.setattr(onnx_target, "lower", damaged)


def contents(folder):
    return {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("precision", "message"),
    [("fp32", r"fp32 export does not match.* For '.*gives an array of \(64,\)"), ("int8", "No int8 export")],
)
def test_a_damaged_export_is_refused(quick_trace, monkeypatch, embedding_checkpoint, bundle_copy, precision, message):
    before = contents(bundle_copy)
    damage(monkeypatch, precision)
    with pytest.raises(taskzoo.GateError, match=message):
        taskzoo.export(embedding_checkpoint, bundle_copy, precision="int8")
    assert contents(bundle_copy) == before


def test_auto_falls_to_fp32_and_shows_why(quick_trace, monkeypatch, embedding_checkpoint, bundle_copy, command):
    damage(monkeypatch, "int8")
    result = command("export", embedding_checkpoint, "-o", bundle_copy)
    assert "refused" in result.stdout
    assert "worst cosine" in result.stdout
    assert taskzoo.Bundle.open(bundle_copy).manifest.precision == "fp32"


@pytest.mark.parametrize(
    ("first", "in_turns", "published"), [((1, 2), (), "int8"), ((2, 1), (2, 1), "fp32"), ((2, 1), (1, 2), "int8")]
)
def test_auto_goes_by_measured_speed(
    quick_trace, monkeypatch, embedding_checkpoint, tmp_path, first, in_turns, published
):
    """In the last case, other work slowed the machine during int8's first run."""
    judge, first, in_turns = Gate.judge, iter(first), itertools.cycle(in_turns)
    monkeypatch.setattr(Gate, "judge", lambda *a, **k: replace(judge(*a, **k), items_per_s=next(first)))
    monkeypatch.setattr("taskzoo.search.timed", lambda *_: ([], next(in_turns)))
    manifest = taskzoo.export(embedding_checkpoint, tmp_path / "out").manifest
    assert manifest.precision == published
    slower, faster = sorted(manifest.gate["candidates"], key=lambda each: each["published"])
    assert faster["items_per_s"] == 2 * slower["items_per_s"]


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [(OSError(errno.ENOSPC, "No space left on device"), 1, "No space left"), (KeyboardInterrupt(), 130, "Interrupted")],
)
def test_an_earlier_bundle_survives(
    quick_trace, monkeypatch, embedding_checkpoint, bundle_copy, command, fault, status, message
):
    def fail(*arguments):
        raise fault

    before = contents(bundle_copy)
    monkeypatch.setattr("taskzoo.bundle.write_manifest", fail)
    result = command("export", embedding_checkpoint, "-o", bundle_copy, "--precision", "fp32")
    assert (result.exit_code, message in result.stderr) == (status, True)
    assert contents(bundle_copy) == before


def test_a_second_export_to_one_path_is_refused_before_any_work(embedding_checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr("taskzoo.exporting._describe")
    with staging(tmp_path / "out") as scratch:
        with pytest.raises(taskzoo.OutputError, match="Another process is writing"):
            taskzoo.export(embedding_checkpoint, tmp_path / "out")
        assert scratch.is_dir()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 0}, "at least 1"),
        ({"max_length": 10**12}, "limit of 64"),
        ({"max_length": 2}, "no room for text"),
        ({"max_batch": 10**12, "target": "tensorrt"}, "between 1 and 1024"),
        ({"max_drop": float("nan")}, "a share from 0"),
        ({"precision": "int4"}, "No precision"),
        ({"target": "tflite"}, "No target"),
    ],
)
def test_an_option_past_its_limit_is_refused_before_tracing(
    embedding_checkpoint, tmp_path, monkeypatch, options, message
):
    monkeypatch.delattr(onnx_target, "trace")
    with pytest.raises(taskzoo.TaskzooError, match=message):
        taskzoo.export(embedding_checkpoint, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_labelled_data_gates_the_metric_and_stays_out(quick_trace, embedding_checkpoint, pairs_file, tmp_path, command):
    arguments = ["export", embedding_checkpoint, "-o", tmp_path / "out", "--data", pairs_file, "--json"]
    report = json.loads(command(*arguments, "--max-drop", "5%").stdout)
    (metric,) = (each for each in report["measures"] if each["name"] == "spearman_cosine")
    assert metric["ideal"] == pytest.approx(taskzoo.evaluate(embedding_checkpoint, pairs_file).value, abs=1e-3)
    assert metric["limit"] == pytest.approx(metric["ideal"] * 0.95)
    assert not any(b"river stone" in path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert command(*arguments, "--max-drop", "0.5").exit_code == 2


@pytest.mark.parametrize(
    ("higher_is_better", "value", "max_drop", "passed"),
    [
        (True, 0.795, 0.01, True),
        (True, 0.79, 0.01, False),
        (False, 0.81, 0.01, False),
        (False, 0.7, 0.01, True),
        (True, 0.9, 0, True),
        (True, 0.799, 0, False),
    ],
)
def test_the_metric_may_worsen_by_max_drop(embedding_bundle, monkeypatch, higher_is_better, value, max_drop, passed):
    model = taskzoo.load(embedding_bundle)
    values = [0.8, value]
    monkeypatch.setattr(
        type(model.plugin), "call", lambda *_: taskzoo.Scores("m", {"m": values.pop(0)}, 1, higher_is_better)
    )
    gate = Gate(["a", "b c"], model.observe(["a", "b c"]), taskzoo.Data(("unread",)), max_drop)
    assert gate.judge(model, exact=True).passed
    assert gate.judge(model, exact=False).passed is passed


def test_the_gate_refuses_answers_that_depend_on_neighbours(embedding_bundle, monkeypatch):
    model, texts = taskzoo.load(embedding_bundle), taskzoo.gate_texts()[:40]
    gate = Gate(texts, model.observe(texts), None, 0.01)
    run = model.pipeline.engine.run
    monkeypatch.setattr(model.pipeline.engine, "run", lambda rows: run(rows) + 0.06 * (len(rows) > 1))
    assert gate.judge(model, exact=False).failures.startswith("alone against batched")


def test_a_nan_weight_publishes_nothing(embedding_checkpoint, tmp_path):
    from safetensors.torch import load_file, save_file

    source = shutil.copytree(embedding_checkpoint, tmp_path / "nan")
    weights = load_file(source / "model.safetensors")
    weights["encoder.layer.1.output.dense.bias"][0] = torch.nan
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    with pytest.raises(taskzoo.ModelError, match="NaN"):
        taskzoo.load(source).predict(["a"])
    with pytest.raises(taskzoo.GateError, match="NaN"):
        taskzoo.export(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.filterwarnings("ignore::taskzoo.TruncationWarning")
def test_int8_does_not_depend_on_neighbours(embedding_bundle):
    model = taskzoo.load(embedding_bundle)
    alone = model.predict(["red kettle"])
    for neighbour in ("tide " * 200, "red KETTLE"):
        np.testing.assert_allclose(model.predict(["red kettle", neighbour])[:1], alone, atol=1e-6)


def test_int8_weights_cannot_saturate_on_any_cpu(embedding_bundle):
    graph = onnx.load(embedding_bundle / "model.onnx").graph
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    weights = [constants[node.input[1]] for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert len(weights) == 8
    for weight in weights:
        assert np.abs(weight).max() > 100  # more than 7 bits are used
        assert np.abs(weight[0::2].astype(int) + weight[1::2]).max() * 255 < 2**15


@pytest.mark.parametrize("rows", [1, 7])
def test_this_cpu_sums_such_weights_exactly(rows):
    """The largest activations against the largest weights: the runtime pairs inputs as `weight_steps` assumes."""
    weight = torch.randn(1027, 48, generator=torch.Generator().manual_seed(0))
    integers = (weight / weight_steps(weight)).round().to(torch.int8).numpy()
    x = np.where(np.random.default_rng(0).random((rows, 1027)) < 0.9, 255, 0).astype(np.uint8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(integers, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert np.array_equal(actual, x.astype(int) @ integers.astype(int))


def test_the_ladder_puts_the_noisiest_product_in_float_first():
    options = [[Choice("int8", 0, noise), Choice(None, 100, 0)] for noise in (1, 50, 4)]
    plans = [[choice.scheme for choice in plan] for plan in ladder(options, base_cost=300)]
    assert plans == [["int8", "int8", "int8"], ["int8", None, "int8"], ["int8", None, None]]


def test_weights_live_outside_the_graph(embedding_bundle):
    """Protobuf stops at 2 GB, so no weight may be inside it, whatever the model's size."""
    graph = onnx.load(embedding_bundle / "model.onnx", load_external_data=False).graph
    assert max(len(each.raw_data) for each in graph.initializer) <= 1024
    assert {entry.value for each in graph.initializer for entry in each.external_data if entry.key == "location"} == {
        "model.onnx.data"
    }


@pytest.mark.filterwarnings("ignore::taskzoo.TruncationWarning")
def test_fp16_stays_finite_beside_long_text(tmp_path):
    source = tiny_checkpoint(tmp_path / "roberta", "roberta")
    bundle = taskzoo.export(source, tmp_path / "out", precision="fp16")
    texts = ["Hi", "rain " * 400]
    np.testing.assert_allclose(taskzoo.load(bundle).predict(texts), taskzoo.load(source).predict(texts), atol=0.02)
    exact, half = (each["size_bytes"] for each in bundle.manifest.gate["candidates"])
    assert half < 0.8 * exact


def test_a_graph_without_token_types_takes_pairs(tmp_path):
    source = tiny_checkpoint(tmp_path / "distilbert", "distilbert")
    exported, original = (
        taskzoo.load(each).pipeline for each in (taskzoo.export(source, tmp_path / "out", precision="fp32"), source)
    )
    rows = exported.encoder.pairs(["why ice floats"], ["It is light."])
    assert rows.tokens["token_type_ids"].any()
    np.testing.assert_allclose(exported.run(rows), original.run(rows), atol=1e-4)


def test_calibration_and_gate_text_do_not_overlap():
    assert not set(taskzoo.calibration_texts()) & set(taskzoo.gate_texts())


@pytest.mark.parametrize(
    ("actual", "same"),
    [
        ([{"label": "A", "score": 0.50001, "vector": np.float32([100.01, 0])}], True),
        ([{"label": "B", "score": 0.5, "vector": [100.0, 0.0]}], False),
        ([{"label": "A", "score": 0.51, "vector": [100.0, 0.0]}], False),
        ([{"label": "A", "score": np.nan, "vector": [100.0, 0.0]}], False),
        ([{"label": "A", "score": 0.5, "vector": [100.0]}], False),
        ([], False),
    ],
)
def test_to_rounding(actual, same):
    assert to_rounding([{"label": "A", "score": 0.5, "vector": [100.0, 0.0]}], actual).passed is same


def test_a_mismatch_is_traced_to_its_input_and_its_part():
    expected = [{"label": "A", "logits": np.zeros((7, 2))}] * 3
    actual = [expected[0] | {"logits": np.ones((7, 2))}, expected[0] | {"logits": np.zeros((64, 2))}, expected[0]]
    index, ours, theirs = furthest_apart(expected, actual)
    assert (index, "(7, 2)" in ours, "(64, 2)" in theirs) == (1, True, True)
    assert furthest_apart(expected[:1], [expected[0] | {"label": "B"}]) == (0, "'A'", "'B'")
