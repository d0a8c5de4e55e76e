"""The GPU targets on a real card: pytest -m gpu tests/test_gpu_targets.py. Engines not installed are skipped."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions

import pytest

import taskzoo
from target_models import (
    MODELS,
    assert_close,
    assert_decodes_as_torch,
    assert_runs_as_torch,
    checkpoint,
    export,
    exported,
    mixed_rows,
)

pytestmark = pytest.mark.gpu

TARGETS = {"onnxruntime-gpu": "onnx-cuda", "tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt"}
INSTALLED = {each.name.lower().replace("_", "-") for each in distributions()}


@pytest.fixture(scope="module")
def engine_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch, engine_cache):
    if request.param not in INSTALLED:
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("TASKZOO_ENGINE_CACHE", str(engine_cache))
    monkeypatch.setenv("TASKZOO_TENSORRT", request.param)
    return TARGETS[request.param]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("task", MODELS)
def test_a_bundle_from_a_cpu_gives_pytorchs_numbers(target, task, precision, caplog):
    if precision == "int8" and (target, task == "generation") != ("tensorrt", False):
        pytest.skip("there is no such export")
    bundle = exported(task, target, precision)
    assert all(each.passed for each in taskzoo.verify(bundle, device="cuda"))
    model = taskzoo.load(bundle, device="cuda")
    for count in (1, 9, 200, 9, 1):  # the repeats are replays, after other shapes have used the buffers
        assert_runs_as_torch(model, precision, count)
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_cache_survives_any_order_of_use(target, precision, monkeypatch):
    monkeypatch.setattr("taskzoo_serving.paged_decoder._FIRST_PAGES", 3)
    model = taskzoo.load(exported("generation", target, precision), device="cuda")
    assert_decodes_as_torch(model.pipeline.engine, precision, steps=200)


def test_threads_share_two_models(target):
    models = [taskzoo.load(exported(task, target, "fp16"), device="cuda") for task in ("ner", "mlm")]
    calls = [(model.pipeline.engine, mixed_rows(model, count, count)) for count in range(1, 30) for model in models]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda call: call[0].run(call[1]), calls))
    for actual, (engine, rows) in zip(together, calls, strict=True):
        assert_close(actual, engine.run(rows), "fp16")


def test_the_gate_runs_on_the_engine_and_a_second_load_builds_nothing(target, tmp_path, engine_cache):
    bundle = export(checkpoint("embedding"), tmp_path / "out", target=target, device="cuda")
    assert bundle.manifest.gate["engine_checked_on"]
    before = {path: path.stat().st_mtime_ns for path in engine_cache.rglob("*.engine")}
    taskzoo.load(bundle, device="cuda")
    assert {path: path.stat().st_mtime_ns for path in engine_cache.rglob("*.engine")} == before


def test_doctor_finds_the_card(target, command):
    assert command("doctor", "--device", "cuda").exit_code == 0


@pytest.mark.skipif("onnxruntime-gpu" not in INSTALLED, reason="onnxruntime-gpu is not installed")
@pytest.mark.parametrize("task", MODELS)
def test_the_portable_graph_runs_on_cuda(task):
    assert_runs_as_torch(taskzoo.load(exported(task, "onnx-portable", "fp32"), device="cuda"), "fp32")
