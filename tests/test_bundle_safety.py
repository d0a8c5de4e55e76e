"""Folders that are damaged, or made to reach outside themselves: each is refused with a TaskzooError."""

import json
import os
import shutil
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import taskzoo
from taskzoo import Bundle, BundleError, ModelError, TaskzooError
from taskzoo.bundle import check_replaceable, file_hash, json_hash
from taskzoo.host import Host
from taskzoo.probes import compare
from taskzoo_serving import self_test
from taskzoo_serving.gpu.layout import Layout
from taskzoo_serving.gpu.tensorrt_builder import build, find_library

STORED = Path(__file__).parent / "stored"
ENGINES = ("onnxruntime", "onnxruntime-decoder", "onnxruntime-portable", "onnxruntime-cuda", "tensorrt")
EXAMPLES = int(os.environ.get("TASKZOO_FUZZ_EXAMPLES", 60))
fuzz = settings(max_examples=EXAMPLES, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
WORDS = st.sampled_from(["", ".", "..", "../x", "/x", "C:x", "a\0", "\ud800", "items", "int64", "cls", "x" * 300])
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 3, 10**400]) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "classification", tmp_path / "bundle")


@st.composite
def mutated(draw, value):
    """A JSON value with one part of it replaced, renamed or removed."""
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 7)) == 7:
        return draw(VALUES)
    value, action = value.copy(), draw(st.integers(0, 7))
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if action == 7:
        del value[key]
    elif action == 6 and isinstance(value, dict):
        value[draw(WORDS)] = value.pop(key)
    else:
        value[key] = draw(mutated(value[key]))
    return value


@contextmanager
def holding(path, content):
    before = path.read_bytes()
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    try:
        yield
    finally:
        path.write_bytes(before)


def manifest_of(folder):
    return {
        key: value for key, value in json.loads((folder / "taskzoo.json").read_bytes()).items() if key != "checksum"
    }


def signed(manifest):
    return {**manifest, "checksum": json_hash(manifest)} if isinstance(manifest, dict) else manifest


def sign(folder, files=(), without=None):
    """As the bundle's author can: list more files or fewer, and make the hashes right again."""
    manifest = manifest_of(folder)
    hashes = {name: file_hash(folder / name) for name in manifest["files"] if name != without}
    (folder / "taskzoo.json").write_text(json.dumps(signed(manifest | {"files": hashes | dict(files)})))


@fuzz
@given(st.data())
def test_a_manifest_with_any_bytes_changed_is_refused_or_says_the_same(folder, data):
    whole = (folder / "taskzoo.json").read_bytes()
    first, size = data.draw(st.integers(0, len(whole))), data.draw(st.sampled_from([0, 1, 9, len(whole)]))
    inserted = data.draw(st.binary(max_size=2) | st.sampled_from([b" ", b"1", b"9" * 5000, b"[" * 10**5]))
    expected = Bundle.open(folder)
    with holding(folder / "taskzoo.json", whole[:first] + inserted + whole[first + size :]), suppress(BundleError):
        assert Bundle.open(folder) == expected


@fuzz
@given(st.data())
def test_any_manifest_with_a_right_checksum_is_refused_or_has_what_is_read_of_it(folder, data):
    with holding(folder / "taskzoo.json", signed(data.draw(mutated(manifest_of(folder))))):
        with suppress(taskzoo.OutputError):
            check_replaceable(folder)
        try:
            manifest = Bundle.open(folder).manifest
        except BundleError:
            return
    assert all((folder / name).resolve().parent == folder.resolve() for name in manifest.files)
    words = [manifest.task, manifest.source["name"], manifest.source["model"], manifest.plugin["package"]]
    assert all(isinstance(each, str) for each in words) and manifest.max_length > 0


@pytest.fixture
def int8(tmp_path):
    """Its probes are also compared by the task's own measures."""
    folder = shutil.copytree(STORED / "embedding", tmp_path / "bundle")
    return Bundle.open(folder), taskzoo.load(folder, threads=1)


@fuzz
@given(st.data())
def test_any_probes_are_refused_or_really_compared(int8, data):
    bundle, model = int8
    probes = data.draw(mutated(json.loads((bundle.path / "probes.json").read_bytes())))
    with holding(bundle.path / "probes.json", probes), suppress(BundleError), np.errstate(all="ignore"):
        assert compare(bundle, model, "cpu")
        assert len(probes["inputs"]) == len(probes["observations"]) > 0


@pytest.mark.parametrize("changes", [{"inputs": [], "observations": []}, {"tolerance": float("inf")}])
def test_probes_that_cannot_fail_are_refused(folder, changes):
    (folder / "probes.json").write_text(json.dumps(json.loads((folder / "probes.json").read_bytes()) | changes))
    sign(folder)
    with pytest.raises(BundleError, match=r"probes\.json is damaged"):
        taskzoo.verify(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"engine": "torch"}, "only checkpoints"), ({"engine": "tensorrt"}, "layout"), ({"engine": "x"}, "No engine")],
)
def test_a_manifest_that_names_another_engine_is_refused(folder, changes, message):
    (folder / "taskzoo.json").write_text(json.dumps(signed(manifest_of(folder) | changes)))
    with pytest.raises(TaskzooError, match=message):
        taskzoo.load(folder)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json"])
def test_a_file_that_has_its_hash_but_cannot_be_loaded_is_refused(folder, name):
    (folder / name).write_bytes(b"")
    sign(folder)
    with pytest.raises(TaskzooError):
        taskzoo.load(folder)


@pytest.mark.parametrize("name", ["../outside", "sub/../../outside", "{}/outside", "..\\outside", "C:outside", "a\0"])
def test_a_manifest_cannot_list_a_file_outside(folder, name):
    (folder.parent / "outside").write_text("mine")
    sign(folder, {name.format(folder.parent): file_hash(folder.parent / "outside")})
    with pytest.raises(BundleError, match="outside the bundle"):
        taskzoo.load(folder)
    check_replaceable(folder)  # which does not look there either


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json", "probes.json"])
def test_a_link_is_followed_only_to_the_content_that_the_manifest_lists(folder, name):
    outside = (folder / name).rename(folder.parent / "outside")
    (folder / name).symlink_to(outside)
    assert all(each.passed for each in taskzoo.verify(folder))
    outside.write_text("mine")
    with pytest.raises(BundleError, match="its hash is not"):
        taskzoo.load(folder)
    sign(folder, without=name)
    with pytest.raises(BundleError, match=f"does not list {name}"):
        taskzoo.load(folder)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
def test_a_listed_file_that_would_never_end_is_not_read(folder):
    os.mkfifo(folder / "pipe")
    sign(folder, {"pipe": ""})
    with pytest.raises(BundleError, match="pipe is damaged"):
        taskzoo.load(folder)


def graph_that_reads(tmp_path, holder, location):
    """A folder whose graph adds one number, from `location`, to the self-test's. `outside` lies beside it."""
    folder = shutil.copytree(self_test.FOLDER, tmp_path / "bundle", dirs_exist_ok=True)
    for path in (folder / "model.onnx.data", tmp_path / "outside"):
        path.write_bytes(np.float32(7).tobytes())
    if not (folder / "link").exists():
        (folder / "link").symlink_to(tmp_path / "outside")
    tensor = TensorProto(name="number", data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location.format(tmp_path), "offset": "0", "length": "4"}.items():
        tensor.external_data.add(key=key, value=value)
    model = onnx.load(self_test.FOLDER / "model.onnx")
    graph = model.graph
    graph.node[-1].output[0] = "sum"
    if holder == "initialiser":
        graph.initializer.append(tensor)
    else:
        graph.node.append(helper.make_node("Shape", ["sum"], ["shape"]))
        graph.node.append(helper.make_node("ConstantOfShape", ["shape"], ["number"], value=tensor))
    graph.node.append(helper.make_node("Add", ["sum", "number"], ["output"]))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder


@pytest.mark.parametrize("engine", [*ENGINES, "TensorRT's parser"])
def test_no_engine_lets_a_graph_read_outside_its_folder(tmp_path, monkeypatch, engine):
    def load(*where):
        folder = graph_that_reads(tmp_path, *where)
        if engine in ENGINES:
            return Host().load("engine", engine)(taskzoo.EngineRequest(folder, "item", 16, "cpu", 1))
        return build(find_library(), folder, Layout.read(folder), on_gpu=False)

    if engine not in ENGINES and not find_spec("tensorrt_rtx"):
        pytest.skip("tensorrt-rtx is not installed")
    monkeypatch.setenv("TASKZOO_TENSORRT", "tensorrt-rtx")
    monkeypatch.chdir(tmp_path)
    assert load("initialiser", "model.onnx.data")
    for holder in ("initialiser", "attribute"):
        for location in ("outside", "../outside", "{}/outside", "link"):
            with pytest.raises(TaskzooError, match=r"cannot (load|read)"):
                load(holder, location)


DECODER_LAYOUT = {
    "inputs": {
        "input_ids": {"dtype": "int64", "shape": ["items", "tokens"]},
        "cache": {"dtype": "float16", "shape": ["cache_rows", 8]},
    },
    "outputs": {
        "output": {"dtype": "float32", "shape": ["outputs", 50]},
        "added": {"dtype": "float16", "shape": ["items", "tokens", 32]},
    },
    "max_length": 64,
    "max_batch": None,
    "table_sizes": {"input_ids": 50},
}


@fuzz
@given(mutated(DECODER_LAYOUT))
def test_any_layout_is_refused_or_keeps_the_runners_copies_in_bounds(tmp_path, content):
    (tmp_path / "layout.json").write_text(json.dumps(DECODER_LAYOUT))
    assert Layout.read(tmp_path).rows_per_place == 4
    with holding(tmp_path / "layout.json", content), suppress(BundleError):
        layout = Layout.read(tmp_path)
        tensors = {**layout.inputs, **layout.outputs}
        assert all(x.size_bytes({"outputs": 1, **y.most}) > 0 for x in tensors.values() for y in layout.profiles)
        if layout.causal:
            place = tensors["cache"].size_bytes({"cache_rows": layout.rows_per_place})
            assert tensors["added"].size_bytes({"items": 2, "tokens": 3}) == 6 * place


OPTIMUMS_FILES = {
    "config.json": {
        "architectures": ["BertModel"],
        "model_type": "roberta",
        "hidden_size": 1,
        "pad_token_id": 1,
        "max_position_embeddings": 64,
    },
    "modules.json": [{"type": "x.Transformer", "path": ""}, {"type": "x.Pooling", "path": "pooling"}],
    "pooling/config.json": {"pooling_mode": ["cls", "mean"], "include_prompt": False},
    "config_sentence_transformers.json": {"prompts": {"q": "q: "}, "default_prompt_name": "q", "truncate_dim": 2},
    "sentence_bert_config.json": {"max_seq_length": 32},
}


@pytest.fixture
def optimums(tmp_path):
    """An encoder whose one hidden value is the token's id."""
    text = """<ir_version: 8, opset_import: ["" : 18]>
    encoder (int64[items,tokens] input_ids, int64[items,tokens] attention_mask) => (float[] last_hidden_state)
    <int64[1] last = {2}> {
        ids = Cast <to = 1> (input_ids)
        last_hidden_state = Unsqueeze (ids, last)
    }"""
    (tmp_path / "pooling").mkdir()
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    shutil.copy(STORED / "embedding" / "tokenizer.json", tmp_path)
    for name, content in OPTIMUMS_FILES.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert taskzoo.load(tmp_path).predict(["a"]).shape == (1, 2)
    return tmp_path


@fuzz
@given(st.data())
def test_a_model_with_any_config_files_is_refused_or_runs(optimums, data):
    name = data.draw(st.sampled_from(list(OPTIMUMS_FILES)))
    with holding(optimums / name, data.draw(mutated(OPTIMUMS_FILES[name]))), suppress(TaskzooError), taskzoo.counting():
        vectors = taskzoo.load(optimums, task="embedding", threads=1).predict(["a", "b c"])
        assert len(vectors) == 2 and vectors.size and np.isfinite(vectors).all()


@pytest.mark.parametrize("path", ["../other", "/other"])
def test_a_module_outside_the_models_folder_is_refused(optimums, path):
    (optimums / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.Transformer", "path": path}]))
    (optimums / "model.safetensors").touch()
    with pytest.raises(ModelError, match="outside the model's folder"):
        taskzoo.load(optimums)


def test_one_of_several_graphs_is_not_picked_by_chance(optimums):
    only = (optimums / "model.onnx").rename(optimums / "model_O2.onnx")
    assert taskzoo.load(optimums).predict(["a"]).shape == (1, 2)
    shutil.copy(only, optimums / "model_int8.onnx")
    with pytest.raises(ModelError, match="several graphs"):
        taskzoo.load(optimums)
