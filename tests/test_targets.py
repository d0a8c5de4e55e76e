"""The graphs of the portable and GPU targets: their numbers on the CPU, and real engines built without a GPU."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer.modules import Pooling

import taskzoo
from target_models import (
    ENCODERS,
    GPU_TARGETS,
    MODELS,
    assert_decodes_as_torch,
    assert_runs_as_torch,
    checkpoint,
    export,
    exported,
    in_torch,
)
from taskzoo.testing import tiny_checkpoint
from taskzoo_embedding.pooling import MODES, pool
from taskzoo_serving.gpu.engine_cache import EngineCache
from taskzoo_serving.gpu.layout import Layout
from taskzoo_serving.gpu.tensorrt_builder import build, find_library

TENSORRT = [(x, y) for x in MODELS for y in ("fp32", "fp16", "int8") if (x, y) != ("generation", "int8")]
CASES = [
    *((task, "tensorrt", precision) for task, precision in TENSORRT),
    *((task, "onnx-cuda", "fp16") for task in MODELS),
    *((task, "onnx-portable", "fp32") for task in MODELS),
    ("generation", "onnx-portable", "fp16"),
    ("embedding", "onnx-portable", "int8"),
]
needs_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="tensorrt-rtx is not installed")


@pytest.fixture
def rtx(monkeypatch):
    monkeypatch.setenv("TASKZOO_TENSORRT", "tensorrt-rtx")
    return find_library()


def graph_of(bundle):
    return onnx.load(bundle.path / "model.onnx").graph


@pytest.mark.parametrize(("task", "target", "precision"), CASES)
def test_the_graph_gives_pytorchs_numbers_with_padding(task, target, precision):
    bundle = exported(task, target, precision)
    onnx.checker.check_model(bundle.path / "model.onnx", full_check=True)
    assert {node.domain for node in graph_of(bundle).node} == {""}
    model = taskzoo.load(bundle, device="cpu", threads=1)
    assert_runs_as_torch(model, precision)


@pytest.mark.parametrize(
    ("target", "precision"), [("onnx-portable", "fp32"), ("tensorrt", "fp32"), ("onnx-cuda", "fp16")]
)
def test_the_cache_survives_any_order_of_use(monkeypatch, target, precision):
    monkeypatch.setattr("taskzoo_serving.paged_decoder._FIRST_PAGES", 3)
    decoder = taskzoo.load(exported("generation", target, precision), device="cpu", threads=1).pipeline.engine
    pages = decoder._page_count
    assert_decodes_as_torch(decoder, precision)
    assert len(decoder._free) == decoder._page_count - 1 > pages


@pytest.mark.parametrize("target", ["onnx-portable", "tensorrt"])
def test_the_scheduler_drives_the_decoder(target):
    prompts, options = ["Hi", "one two three " * 9, "one two three " * 9 + "four"], {"max_new_tokens": 12}
    model = taskzoo.load(exported("generation", target, "fp32"), device="cpu", threads=1)
    expected = in_torch("generation").predict(prompts, **options)
    assert [x.token_ids for x in model.predict(prompts, **options)] == [x.token_ids for x in expected]
    assert "".join(model.stream(prompts[1], guess_tokens=4, **options)) == expected[1].text


def test_an_outside_plugin_exports_to_every_target(install, tmp_path):
    install("taskzoo-choice", "[taskzoo.tasks]\nchoice = taskzoo_choice\n")
    source = tiny_checkpoint(tmp_path / "choice", "bert", "AutoModelForMultipleChoice")
    inputs = [{"question": "Where?", "choices": ["here", "a long way from here", "there"]}]
    (expected,) = taskzoo.load(source).predict(inputs)
    for target in ("onnx-portable", *GPU_TARGETS):
        (actual,) = taskzoo.load(export(source, tmp_path / target, target=target), device="cpu").predict(inputs)
        assert actual.scores == pytest.approx(expected.scores, abs=0.005)


@needs_rtx
@pytest.mark.parametrize(("task", "precision"), TENSORRT)
def test_tensorrt_builds_an_engine_that_reads_every_input(rtx, task, precision):
    folder = exported(task, "tensorrt", precision).path
    engine, _ = build(rtx, folder, Layout.read(folder), on_gpu=False)
    assert engine.nbytes > (folder / "model.onnx.data").stat().st_size / 2


@needs_rtx
@pytest.mark.hub
@pytest.mark.parametrize(
    "model", ["sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER", "distilbert/distilgpt2"]
)
def test_tensorrt_builds_a_real_models_engine(rtx, model, tmp_path):
    bundle = taskzoo.export(model, tmp_path / "out", target="tensorrt", precision="fp16", device="cpu")
    assert build(rtx, bundle.path, Layout.read(bundle.path), on_gpu=False)[0].nbytes > bundle.size_bytes / 2


@needs_rtx
def test_an_input_that_tensorrt_ignores_is_refused(rtx, tmp_path):
    folder = shutil.copytree(exported("ner", "tensorrt", "fp32").path, tmp_path / "copy")
    model = onnx.load(folder / "model.onnx")
    for node in model.graph.node:
        node.input[:] = ["attention_mask" if name == "token_type_ids" else name for name in node.input]
    onnx.save(model, folder / "model.onnx")
    with pytest.raises(taskzoo.ModelError, match="ignores the graph's input token_type_ids"):
        build(rtx, folder, Layout.read(folder), on_gpu=False)


@needs_rtx
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_timing_caches_calls_fit_the_bindings(rtx, monkeypatch, tmp_path):
    """TensorRT-RTX has TensorRT's calls for it, though they do nothing there."""
    monkeypatch.setattr(rtx, "rtx", False)
    folder = exported("qa", "tensorrt", "fp16").path
    _, timings = build(rtx, folder, Layout.read(folder), b"from another machine", on_gpu=False)
    engine, _ = build(rtx, folder, Layout.read(folder), bytes(timings), on_gpu=False)
    monkeypatch.setenv("TASKZOO_ENGINE_CACHE", str(tmp_path))
    EngineCache("card", rtx.name).write("one", memoryview(engine))
    assert bytes(EngineCache("card", rtx.name).read("one")) == bytes(engine)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("task", ["ner", "generation"])
def test_fp16_has_half_products_fused_attention_and_safe_norms(task, target):
    model = onnx.shape_inference.infer_shapes(onnx.load(exported(task, target, "fp16").path / "model.onnx"))
    graph = model.graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.input, *graph.output)}

    def computed_in(*op_types):
        return [types[node.output[0]] for node in graph.node if node.op_type in op_types]

    half, full = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    assert computed_in("Attention") == [half, half]
    assert set(computed_in("MatMul", "Gemm")) == {half}
    assert types["output"] == full
    assert types.get("cache", half) == half
    norms = [node for node in graph.node if node.op_type.endswith("Normalization")]
    assert all(each.i == full for node in norms for each in node.attribute if each.name == "stash_type")
    assert target != "tensorrt" or set(computed_in("LayerNormalization", "RMSNormalization")) == {full}


def test_int8_is_symmetric_pairs_round_each_product():
    graph = graph_of(exported("embedding", "tensorrt", "int8"))
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(zeros) >= 3 * 6
    assert all(each.dtype == np.int8 and not each.any() for each in zeros)


@pytest.mark.parametrize(
    ("layers", "factors"),
    [
        (("intermediate.dense", "output.dense"), (3e4, 1 / 3e4)),
        (("attention.self.query", "attention.self.key"), (99, 99)),
    ],
    ids=["a product", "attention's scores"],
)
def test_a_model_made_to_overflow_is_caught_and_mended(tmp_path, layers, factors):
    source = shutil.copytree(checkpoint("ner"), tmp_path / "large")
    weights = load_file(source / "model.safetensors")
    for layer, factor in zip(layers, factors, strict=True):
        weights[f"bert.encoder.layer.1.{layer}.weight"] *= factor
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    bundle = export(source, tmp_path / "out", target="tensorrt")
    _, refused, mended = bundle.manifest.gate["candidates"]
    (measure,) = refused["measures"]
    assert (measure["name"], measure["value"] > 65504, refused["passed"]) == ("largest value in fp16", True, False)
    assert mended["measures"][-1]["value"] < 1000
    assert "large values in fp32" in mended["detail"]


def test_a_tied_head_is_stored_once():
    sizes = [tuple(each.dims) for each in graph_of(exported("generation", "onnx-portable", "fp32")).initializer]
    words = json.loads((checkpoint("generation") / "config.json").read_text())["vocab_size"]
    assert sum(words in each for each in sizes) == 1


@pytest.mark.parametrize("task", MODELS)
def test_the_portable_graph_is_in_an_old_opset_with_free_axes(task):
    model = onnx.load(exported(task, "onnx-portable", "fp32").path / "model.onnx")
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 18)]
    axes = {x.name: [y.dim_param for y in x.type.tensor_type.shape.dim] for x in model.graph.input}
    assert axes["input_ids"] == ["batch_size", "sequence_length"]
    assert "attention_mask" in axes


@pytest.mark.parametrize("task", ENCODERS)
def test_a_folder_in_optimums_layout_runs_without_a_manifest(task, tmp_path):
    """As one that Optimum wrote would. test_optimum.py has the real ones."""
    bundle = exported(task, "onnx-portable", "fp32")
    folder = shutil.copytree(bundle.path, tmp_path / "plain", ignore=shutil.ignore_patterns("taskzoo.json"))
    graph = onnx.load(folder / "model.onnx")
    if task == "embedding":
        del graph.graph.output[1]
    (folder / "onnx").mkdir()
    onnx.save(graph, folder / "onnx" / "model.onnx")
    (folder / "model.onnx").unlink()
    inputs = bundle.probes().inputs
    assert taskzoo.agreement.to_rounding(in_torch(task).observe(inputs), taskzoo.load(folder).observe(inputs)).passed
    with pytest.raises(taskzoo.ModelError, match="already exported"):
        taskzoo.export(folder, tmp_path / "again")


@pytest.mark.parametrize("mode", MODES.values())
def test_pooling_is_sentence_transformers_own_in_torch_and_in_numpy(mode):
    hidden = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    expected = Pooling(4, mode)({"token_embeddings": hidden, "attention_mask": mask})["sentence_embedding"]
    np.testing.assert_allclose(pool(torch, [mode], hidden, mask.float()), expected, atol=1e-6)
    in_numpy = pool(np, [mode], hidden.numpy(), mask.float().numpy())
    np.testing.assert_allclose(in_numpy, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("target", ["onnx-portable", "tensorrt"])
def test_a_full_disk_leaves_the_earlier_bundle(tmp_path, target):
    resource = pytest.importorskip("resource")
    folder = shutil.copytree(exported("ner", target, "fp32").path, tmp_path / "out")
    before, limits = taskzoo.Bundle.open(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((folder / "model.onnx.data").stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(taskzoo.OutputError, match=r"Cannot write .*out.*Free some space"):
            export(checkpoint("ner"), folder, target=target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (taskzoo.Bundle.open(folder), list(tmp_path.iterdir())) == (before, [folder])


def test_a_bundle_with_subfolders_is_replaced_but_not_with_a_strangers_file(tmp_path):
    folder = shutil.copytree(exported("ner", "onnx-portable", "fp32").path, tmp_path / "copy")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").touch()
    manifest = json.loads((folder / "taskzoo.json").read_text())
    manifest["files"]["1_Pooling/config.json"] = ""
    (folder / "taskzoo.json").write_text(json.dumps(manifest))
    taskzoo.bundle.check_replaceable(folder)
    (folder / "1_Pooling" / "notes.txt").touch()
    with pytest.raises(taskzoo.OutputError, match=r"1_Pooling/notes\.txt"):
        taskzoo.bundle.check_replaceable(folder)


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("ner", ["--target", "onnx-cuda", "--precision", "int8"], "--target tensorrt"),
        ("generation", ["--target", "tensorrt", "--precision", "int8"], "no int8 for a decoder"),
        ("ner", ["--max-batch", "4"], "Leave out --max-batch"),
        ("ner", ["--target", "tensorrt", "--max-batch", "99999"], "between 1 and"),
    ],
)
def test_what_a_target_lacks_is_refused(command, tmp_path, task, flags, message):
    result = command("export", checkpoint(task), "-o", tmp_path / "out", *flags)
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert not list(tmp_path.iterdir())
