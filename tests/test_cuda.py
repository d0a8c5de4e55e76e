"""The CUDA engine on a real device: pytest -m gpu."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch

import taskzoo
from taskzoo import Rows
from taskzoo_serving.cuda_attention import packed_attention
from taskzoo_serving.cuda_engine import CudaEngine
from taskzoo_serving.torch_engine import TorchEngine
from tiny_networks import ENCODER, PACKABLE, network, random_rows

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def engines(model):
    exact = TorchEngine(model, "cuda")
    return CudaEngine(model, ENCODER, exact), exact


def assert_close(actual, expected, tolerance=0.02):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("dtype", "size", "key_heads", "back", "ahead"),
    [
        (torch.float16, 32, 4, -1, -1),
        (torch.float16, 26, 4, 70, 70),
        (torch.bfloat16, 64, 2, -1, 0),
        (torch.float16, 128, 1, 5, 0),
    ],
)
def test_the_kernel_equals_its_definition(dtype, size, key_heads, back, ahead):
    torch.manual_seed(0)
    lengths = torch.tensor([1, 63, 1, 300, 7, 64, 129, 2])
    spans = torch.stack([lengths.cumsum(0) - lengths, lengths.cumsum(0)]).repeat_interleave(lengths, 1)
    joined = torch.randn(lengths.sum(), 4 + 2 * key_heads, size).to(dtype)
    sizes = [4, key_heads, key_heads]
    expected = packed_attention(*joined.double().split(sizes, 1), spans, 0.3, back, ahead)
    actual = packed_attention(*joined.cuda().split(sizes, 1), spans.cuda(), 0.3, back, ahead)
    assert_close(actual.double().cpu().numpy(), expected.numpy(), 0.01 if dtype == torch.bfloat16 else 0.002)


@pytest.mark.parametrize(
    ("family", "axis"),
    [*((family, "token") for family in [*PACKABLE, "mpnet"]), ("bert", "item"), ("bert", "position")],
)
def test_any_number_of_rows_gives_the_eager_answers(family, axis, caplog):
    engine, exact = engines(network(family, axis))
    assert engine.mode == ("padded fp16" if family == "mpnet" else "packed fp16")
    assert "without CUDA graphs" not in caplog.text
    for count in (1, 2, 30, 4000):
        rows = random_rows(count, seed=count)
        assert_close(engine.run(rows), exact.run(rows))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_threads_get_their_own_answers_before_during_and_after_warm_up(family):
    engine, exact = engines(replace(network(family, "item"), extras=()))
    jobs = [random_rows(count, seed) for seed, count in enumerate([1, 3, 40, 1500] * 8)]
    expected = [exact.run(rows) for rows in jobs]
    with ThreadPoolExecutor(8) as threads:
        for action in (lambda: None, engine.warm_up, lambda: None):
            results = threads.map(engine.run, jobs * 4)
            action()
            for actual, wanted in zip(results, expected * 4, strict=True):
                assert_close(actual, wanted)
    assert engine.mode == "packed fp16, compiled"
    assert engine._queue.layout.lone_replays


def test_an_input_that_overflows_later_is_run_in_fp32(caplog):
    model = network()
    model.backbone.embeddings.word_embeddings.weight.data[4] *= 1e7  # the mask token, which the probe lacks
    engine, exact = engines(model)
    rows = Rows.of([[0, 4, 2], [0, 9, 2]])
    assert engine.mode == "packed fp16"
    assert_close(engine.run(rows), exact.run(rows), 1e-5)
    assert "run again in fp32" in caplog.text


def test_a_model_that_reads_values_on_the_host_runs_without_graphs(caplog):
    model = network()
    model.backbone.embeddings.register_forward_hook(lambda _, __, output: output if output.sum() > 0 else None)
    engine, exact = engines(model)
    assert "without CUDA graphs" in caplog.text
    assert_close(engine.run(random_rows(9)), exact.run(random_rows(9)))


def test_an_id_past_the_table_is_refused_and_the_device_lives_on():
    engine, exact = engines(network())
    with pytest.raises(taskzoo.ModelError, match="99999 in input_ids"):
        engine.run(Rows.of([[0, 99999, 2]]))
    assert_close(engine.run(random_rows(3)), exact.run(random_rows(3)))


@pytest.mark.parametrize("task", ["classification", "mlm", "ner", "qa"])
def test_a_task_trains_on_the_gpu_and_agrees_with_the_cpu(task, tmp_path):
    kit = import_module(f"taskzoo_{task}.kit").make_kit(tmp_path)
    trained = taskzoo.train(task, kit.data, tmp_path / "out", base=kit.base, device="cuda", **kit.train_options)
    on_cpu, on_gpu = taskzoo.load(trained), taskzoo.load(trained, device="cuda")
    assert on_gpu.pipeline.engine.mode.endswith("fp16")
    for inputs in (kit.inputs[:1], list(kit.inputs) * 100):
        assert all(each.passed for each in on_cpu.pipeline.agreement(on_cpu.observe(inputs), on_gpu.observe(inputs)))


def test_training_is_in_bf16_and_its_checkpoint_predicts_alike_on_both_devices(
    embedding_checkpoint, pairs_file, tmp_path
):
    types = set()

    def note(module, _, output):
        if isinstance(module, torch.nn.Linear) and module.training:
            types.add((output.device.type, output.dtype))

    options = {"max_steps": 40, "learning_rate": 1e-3, "eval_data": pairs_file, "device": "cuda"}
    with torch.nn.modules.module.register_module_forward_hook(note):
        trained = taskzoo.train("embedding", pairs_file, tmp_path / "out", base=embedding_checkpoint, **options)
    assert types == {("cuda", torch.bfloat16)}
    assert trained.after.value > trained.before.value
    texts = [f"{n} " + "river stone " * (n % 9) for n in range(600)]
    assert_close(taskzoo.load(trained, device="cuda").predict(texts), taskzoo.load(trained).predict(texts))
