"""The GPU engines' own logic, with no GPU: shapes, buffers, CUDA graphs, the engine cache, and the check at load."""

import gc
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import taskzoo
from target_models import (
    GPU_TARGETS,
    assert_close,
    assert_decodes_as_torch,
    checkpoint,
    export,
    exported,
    in_torch,
    mixed_rows,
)
from taskzoo import DeviceError, Rows
from taskzoo_serving import onnxruntime_session, self_test
from taskzoo_serving.gpu import devices, engines, tensorrt_backend
from taskzoo_serving.gpu.engine_cache import graph_key
from taskzoo_serving.gpu.layout import Layout, round_up
from taskzoo_serving.gpu.tensorrt_builder import Library, find_library

pytest.importorskip("tensorrt_rtx")
from fake_gpu import DRIVER, STREAM, FakeCuda, FakeTensorRt

without_gpu = pytest.mark.skipif(DRIVER, reason="this machine has a CUDA device")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Takes the place of a card with TensorRT."""
    cuda = FakeCuda()
    trt, device = FakeTensorRt(cuda), cache(lambda: devices.Cuda(cuda))
    library = Library(trt, rtx=False)
    monkeypatch.setenv("TASKZOO_ENGINE_CACHE", str(tmp_path / "engines"))
    monkeypatch.setattr(engines, "cuda", lambda extra: device())
    monkeypatch.setattr(tensorrt_backend, "find_library", lambda: library)
    monkeypatch.setattr(tensorrt_backend, "build", trt.build)
    return SimpleNamespace(cuda=cuda, trt=trt, library=library, device=device, folder=tmp_path / "engines")


def on_gpu(task, **options):
    return taskzoo.load(exported(task, "tensorrt", "fp32"), device="cuda", **options)


@pytest.mark.parametrize("max_batch", [None, 1, 5, 300])
@pytest.mark.parametrize("max_length", [9, 128, 130, 512, 8192])
def test_the_profiles_hold_every_batch_that_the_engine_makes(max_length, max_batch):
    layout = replace(Layout.read(exported("mlm", "tensorrt", "fp32").path), max_length=max_length, max_batch=max_batch)
    seen = []

    def run(feed):
        items, tokens = feed["input_ids"].shape
        seen.append({"items": items, "tokens": tokens, "positions": len(feed["positions"])})
        layout.profile_of(seen[-1])
        return feed["input_ids"].ravel()[feed["positions"], None].astype(np.float32)

    engine = engines.PaddedEncoder(SimpleNamespace(run=run), layout, "position", "cuda")
    lengths = [*np.geomspace(1, max_length, 60).round().astype(int), *[max_length] * (max_batch or 3), *[1] * 70]
    rows = Rows.of(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]))
    positions = np.random.default_rng(0).integers(0, sum(lengths), 900)
    assert engine.run(rows.at(positions))[:, 0].tolist() == positions.tolist()
    assert max_batch is None or layout.profile_of({"items": max_batch, "tokens": max_length}) >= 0
    assert max_batch or max(each["items"] * each["tokens"] for each in seen) <= 16384


def test_sizes_are_few_and_little_padded():
    sizes = {size: round_up(size, 16) for size in range(1, 8193)}
    assert len(set(sizes.values())) == 19
    assert all(size <= padded <= max(16, 1.5 * size) and padded % 8 == 0 for size, padded in sizes.items())


@pytest.mark.parametrize("rtx", [False, True], ids=["tensorrt", "tensorrt-rtx"])
@pytest.mark.parametrize("task", ["ner", "mlm"])
def test_threads_share_buffers_and_recordings(gpu, task, rtx):
    gpu.library.rtx = rtx
    model = on_gpu(task)
    allocated = gpu.cuda.counts["cudaMalloc"]
    calls = [mixed_rows(model, count, count, positions=3 * count) for count in (1, 2, 9, 100)]
    expected = list(map(in_torch(task).pipeline.engine.run, calls))
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(model.pipeline.engine.run, calls * 2), expected * 2, strict=True):
            assert_close(actual, wanted)
    assert gpu.cuda.counts["cudaMalloc"] == allocated
    assert rtx or gpu.cuda.counts["cudaGraphLaunch"] >= 2 * gpu.cuda.counts["cudaGraphInstantiate"]
    assert rtx != ("cudaGraphLaunch" in gpu.cuda.counts)


def test_the_cache_stays_on_the_device_and_everything_is_freed(gpu, monkeypatch):
    monkeypatch.setattr("taskzoo_serving.paged_decoder._FIRST_PAGES", 3)
    gpu.device()
    gpu.cuda.threads.clear()
    assert_decodes_as_torch(on_gpu("generation").pipeline.engine, steps=20)
    gc.collect()
    gpu.device().do(list)
    assert gpu.cuda.counts["cudaGraphLaunch"]
    assert (gpu.cuda.blocks, gpu.cuda.graphs, gpu.cuda.threads) == ({}, {}, {"taskzoo-cuda"})


def test_cuda_graphs_can_be_turned_off(gpu, monkeypatch):
    monkeypatch.setenv("TASKZOO_CUDA_GRAPHS", "0")
    on_gpu("ner")
    assert "cudaStreamBeginCapture" not in gpu.cuda.counts


def test_an_id_past_the_table_never_reaches_the_device(gpu):
    with pytest.raises(taskzoo.ModelError, match="only"):
        on_gpu("ner").pipeline.engine.run(Rows.of([[10**6]]))


def test_an_engine_is_built_once_for_a_card_a_library_and_a_graph(gpu, caplog):
    on_gpu("ner"), on_gpu("ner")
    assert gpu.trt.builds == [b""]
    on_gpu("mlm")
    assert gpu.trt.builds == [b"", b"timings"]
    for path in gpu.folder.glob("*/*.engine"):
        path.write_bytes(path.read_bytes()[:-1])
    on_gpu("ner")
    assert (len(gpu.trt.builds), "is damaged" in caplog.text) == (3, True)
    gpu.library.name = "TensorRT 99"
    on_gpu("ner")
    gpu.device().name = "Another card"
    on_gpu("ner")
    assert gpu.trt.builds[3:] == [b"", b""]


def test_tensorrt_rtx_keeps_its_compiled_kernels(gpu):
    gpu.library.rtx = True
    on_gpu("ner"), on_gpu("ner")
    assert gpu.trt.restored == [b"kernels"]


def test_the_key_follows_weights_and_limits_but_not_the_place(tmp_path):
    folder = exported("ner", "tensorrt", "fp32").path
    layout, moved = Layout.read(folder), shutil.copytree(folder, tmp_path / "moved")
    assert graph_key(moved, layout) == graph_key(folder, layout) != graph_key(folder, replace(layout, max_batch=3))
    with (moved / "model.onnx.data").open("r+b") as file:
        file.write(b"other")
    assert graph_key(moved, layout) != graph_key(folder, layout)


def test_a_cache_that_cannot_be_written_is_a_warning(gpu, caplog):
    gpu.folder.touch()
    assert on_gpu("ner").predict(["Ola"])
    assert "TASKZOO_ENGINE_CACHE" in caplog.text


def test_an_engine_that_the_card_refuses_is_an_error_and_is_not_kept(gpu):
    gpu.library.rtx, gpu.trt.loads = True, False
    with pytest.raises(DeviceError, match=r"cannot run on Test card.*'tensorrt' extra"):
        on_gpu("ner")
    assert not gpu.folder.exists()


def test_a_wrong_engine_answers_nothing(gpu, command):
    bundle = exported("ner", "tensorrt", "fp32")
    assert bundle.manifest.gate["engine_checked_on"] is None
    assert "unchecked" in (bundle.path / "README.md").read_text()
    assert on_gpu("ner", max_length=8).max_length == 8
    assert command("verify", bundle.path, "--device", "cuda").exit_code == 0
    gpu.trt.spoil = lambda output: np.multiply(output, 1.1, out=output)
    with pytest.raises(taskzoo.GateError, match="does not give its recorded answers"):
        on_gpu("ner")
    result = command("verify", bundle.path, "--device", "cuda", "--json")
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (1, False)


def test_with_a_gpu_the_gate_runs_on_the_engine(gpu, tmp_path):
    bundle = export(checkpoint("ner"), tmp_path / "out", target="tensorrt", device=None, max_batch=3)
    assert "Test card" in bundle.manifest.gate["engine_checked_on"]
    assert (bundle.manifest.precision, Layout.read(bundle.path).max_batch) == ("fp16", 3)
    gpu.trt.spoil = lambda output: output.size > 1 and np.multiply(output, 1.1, out=output)
    shutil.rmtree(gpu.folder)
    with pytest.raises(taskzoo.GateError, match="fp32 export does not match"):
        export(checkpoint("ner"), tmp_path / "out", target="tensorrt", device=None)


def test_a_gpu_bundle_runs_on_the_gpu_unless_the_cpu_is_named(gpu, command):
    bundle = exported("ner", "tensorrt", "fp32")
    expected = taskzoo.load(bundle, device="cpu").observe(["Ola"])
    assert not gpu.cuda.counts
    assert taskzoo.agreement.to_rounding(expected, taskzoo.load(bundle).observe(["Ola"])).passed
    for arguments in (["verify", bundle.path], ["run", bundle.path, "Ola"]):
        launches = gpu.cuda.counts["cudaGraphLaunch"]
        assert command(*arguments).exit_code == 0
        assert gpu.cuda.counts["cudaGraphLaunch"] > launches


def test_the_self_tests_graph_is_this_text():
    text = """<ir_version: 8, opset_import: ["" : 18]>
    self_test (int64[items,tokens] input_ids, int64[items,tokens] attention_mask) => (float[items,items] output) {
       input_ids_float = Cast <to = 1> (input_ids)
       attention_mask_float = Cast <to = 1> (attention_mask)
       output = Gemm <transB = 1> (input_ids_float, attention_mask_float)
    }"""
    stored = onnx.load(self_test.FOLDER / "model.onnx")
    assert onnx.printer.to_text(stored) == onnx.printer.to_text(onnx.parser.parse_model(text))


@without_gpu
@pytest.mark.parametrize("target", [*GPU_TARGETS, "onnx-portable"])
def test_a_missing_gpu_is_an_error(command, target):
    bundle = exported("ner", target, "fp16" if target == "onnx-cuda" else "fp32")
    result = command("run", bundle.path, "Ola", *["--device", "cuda"] * (target not in GPU_TARGETS))
    assert (result.exit_code, result.stdout, "--device cpu" in result.stderr) == (1, "", True)


@without_gpu
def test_export_uses_the_cpu_unless_the_gpu_is_demanded(tmp_path):
    with pytest.raises(DeviceError, match="No CUDA device"):
        export(checkpoint("ner"), tmp_path / "out", target="tensorrt", device="cuda")
    bundle = export(checkpoint("ner"), tmp_path / "out", target="tensorrt", device=None, precision="fp32")
    assert bundle.manifest.gate["engine_checked_on"] is None


def test_a_gpu_bundle_runs_without_torch(edge_command):
    assert edge_command("verify", exported("generation", "tensorrt", "fp16").path, "--device", "cpu").returncode == 0


@pytest.mark.parametrize("fault", ["", "no capture", "fell back"])
def test_onnxruntime_gets_the_stream_and_never_falls_back(gpu, monkeypatch, fault):
    """The CUDA provider is played by the CPU's, behind the stream."""
    import onnxruntime as ort

    folder, real, options, ids = exported("ner", "onnx-cuda", "fp16").path, ort.InferenceSession, [], []

    def session(graph, settings, providers, **keywords):
        options.append(providers[0][1])
        if fault == "no capture" and options[-1].get("enable_cuda_graph"):
            raise RuntimeError("This session cannot use the graph capture feature as requested by the user")
        inner = real(graph, settings, providers[1:], **keywords)

        def run(binding, run_options):
            ids.append(run_options.get_run_config_entry("gpu_graph_id"))
            gpu.cuda.put(lambda: inner.run_with_iobinding(binding))

        used = ["CPUExecutionProvider" if fault == "fell back" else providers[0][0]]
        return SimpleNamespace(get_providers=lambda: used, io_binding=inner.io_binding, run_with_iobinding=run)

    make = ort.OrtDevice.make
    monkeypatch.setattr(ort.OrtDevice, "make", lambda kind, *rest: make({"cuda": "cpu"}[kind], *rest))
    monkeypatch.setattr(ort, "InferenceSession", session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime_session, "_load_cuda_libraries", lambda ort: None)
    if fault == "fell back":
        with pytest.raises(DeviceError, match="could not start its CUDA provider"):
            taskzoo.load(folder, device="cuda")
        return
    taskzoo.load(folder, device="cuda")
    assert (options[-1]["user_compute_stream"], options[-1]["use_tf32"]) == (int(STREAM), 0)
    assert bool(options[-1].get("enable_cuda_graph")) != bool(fault)
    assert "-1" not in ids
    assert len(ids) >= 2 * len(set(ids))


def test_a_missing_or_unknown_library_is_named(monkeypatch):
    monkeypatch.setenv("TASKZOO_TENSORRT", "trt")
    with pytest.raises(taskzoo.InputError, match="tensorrt or tensorrt-rtx"):
        find_library()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(taskzoo.MissingExtraError, match=r"\[tensorrt\]"):
        devices.cuda("tensorrt")


@without_gpu
def test_doctor_survives_a_crash_and_gives_remedies(command, install, monkeypatch):
    site = install("crash", "[taskzoo.engines]\ncrash = crash:engine\n", crash="import os\nos._exit(139)").parent
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setattr("taskzoo.host.Host.names", lambda self, kind: ["crash", "tensorrt", "onnxruntime-portable"])
    report = json.loads(command("doctor", "--json").stdout)
    found = {(each["engine"], each["device"]): (each["works"], each["detail"]) for each in report["engines"]}
    assert [key for key, (works, _) in found.items() if works] == [("tensorrt", "cpu"), ("onnxruntime-portable", "cpu")]
    assert "status 139" in found["crash", "cpu"][1]
    assert "NVIDIA driver" in found["tensorrt", "cuda"][1]
    assert "'gpu' extra" in found["onnxruntime-portable", "cuda"][1]
    monkeypatch.setattr("taskzoo.host.Host.names", lambda self, kind: ["tensorrt"])
    assert command("doctor", "--device", "cuda").exit_code == 1
