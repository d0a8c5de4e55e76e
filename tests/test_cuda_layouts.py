"""The parts of the CUDA engine that need no GPU."""

import threading
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import taskzoo
from taskzoo import Rows, assemble
from taskzoo_serving import cuda_layouts
from taskzoo_serving.cuda_attention import UnfitError
from taskzoo_serving.cuda_choice import choose, probe_rows, require_close
from taskzoo_serving.cuda_graphs import host_operators
from taskzoo_serving.cuda_layouts import Packed, Padded
from taskzoo_serving.torch_engine import TorchEngine
from tiny_networks import ENCODER, PACKABLE, network, random_rows


def run(layout, rows):
    with torch.no_grad():
        parts = [part for batch, place in layout.batches(rows) if len(place) for part in layout.run(batch, place)]
    return assemble(rows, layout.network.axis, ((place, output.numpy()) for place, output in parts))


def chosen(model):
    rows = probe_rows(model, ENCODER)
    expected = TorchEngine(model, "cpu").run(rows)
    return choose(model, "cpu", lambda layout: require_close(expected, run(layout, rows)))[0]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(cuda_layouts, "BUCKETS", (16, 48))


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(
    ("kind", "family", "axis"),
    [
        *((Packed, family, "token") for family in PACKABLE),
        *((Padded, family, "token") for family in ("mpnet", "mistral")),
        *((kind, "bert", axis) for kind in (Packed, Padded) for axis in ("item", "position")),
    ],
)
def test_a_layout_gives_the_eager_answers(kind, family, axis):
    model, rows = network(family, axis), random_rows(20)
    actual = run(kind(model, "cpu", torch.float32), rows)
    np.testing.assert_allclose(
        actual, TorchEngine(model, "cpu").run(rows), atol=2e-3 if family == "albert" else 1e-4
    )  # its GELU is the tanh form


def test_queries_keys_and_values_are_one_product_in_the_copy_only():
    model = network()
    layout = Packed(model, "cpu", torch.float16)
    products = [sum(isinstance(x, nn.Linear) for x in each.modules()) for each in (model.backbone, layout.backbone)]
    assert products[0] - products[1] == 2 * 2
    assert model.backbone.dtype == torch.float32
    assert model.backbone.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(("family", "joined"), [("bert", 2), ("albert", 1), ("mistral", 0)])
def test_gelu_and_no_other_activation_joins_its_product(family, joined):
    modules = Packed(network(family), "cpu", torch.float32).backbone.modules()
    assert sum(type(each).__name__ == "_GeluProduct" for each in modules) == joined


def test_a_lone_row_through_the_head_ignores_the_filler():
    model, rows = replace(network(axis="item"), extras=()), Rows.of([[0, 9, 8, 2]])
    layout = Packed(model, "cpu", torch.float32)
    layout.lone_replays = {16: layout.forward_lone}
    np.testing.assert_allclose(run(layout, rows), TorchEngine(model, "cpu").run(rows), atol=1e-4)


def test_the_usual_model_is_packed_in_fp16_without_a_word(caplog):
    assert chosen(network()) == "packed fp16"
    assert not caplog.records


def test_a_model_that_ignores_the_interface_is_padded(caplog):
    assert chosen(network("mpnet")) == "padded fp16"
    assert "attention interface" in caplog.text


def test_a_model_that_mixes_tokens_outside_attention_is_not_packed(caplog):
    model = network()
    model.backbone.embeddings.register_forward_hook(lambda _, __, output: output + shift(output))
    assert chosen(model) == "padded fp16"
    assert "away from fp32" in caplog.text


def shift(hidden):
    return nn.functional.pad(hidden, (0, 0, 1, -1))


def test_overflow_moves_to_bf16(caplog):
    model = network(axis="item")
    model.backbone.embeddings.word_embeddings.weight.data *= 1e7
    assert chosen(model) == "packed bf16"
    assert "overflow" in caplog.text


def test_a_head_that_ignores_the_mask_leaves_fp32(caplog):
    class Careless(nn.Module):
        def forward(self, hidden, mask):
            return hidden.mean(1)

    assert chosen(replace(network(), head=Careless(), axis="item")) == "fp32"
    assert "runs on the GPU as fp32" in caplog.text


def test_one_wrong_row_among_many_is_refused():
    expected = np.ones((1000, 4), np.float32)
    actual = expected.copy()
    actual[7] *= 1.1
    with pytest.raises(UnfitError, match=r"10\.0%"):
        require_close(expected, actual)


def test_reading_a_value_on_the_host_rules_out_graphs():
    layout = Packed(network(), "cpu", torch.float32)
    assert host_operators(layout, layout.forward) == []
    layout.backbone.embeddings.register_forward_hook(lambda _, __, output: output if output.sum() > 0 else None)
    assert host_operators(layout, layout.forward) == ["aten._local_scalar_dense.default"]


def test_overlapped_chunks_keep_order_and_counts(embedding_checkpoint, monkeypatch):
    texts = [f"{n} " + "river " * (70 if n % 100 == 0 else n % 3) for n in range(300)]
    with taskzoo.counting() as expected_usage:
        expected = taskzoo.load(embedding_checkpoint).predict(texts)
    threads, eager = set(), TorchEngine.run
    monkeypatch.setattr(TorchEngine, "overlap", 2, raising=False)
    monkeypatch.setattr(TorchEngine, "run", lambda *x: threads.add(threading.current_thread()) or eager(*x))
    with taskzoo.counting() as usage, warnings.catch_warnings(action="error", category=taskzoo.TruncationWarning):
        actual = taskzoo.load(embedding_checkpoint).predict(texts)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert usage == expected_usage
    assert usage.truncated == 3
    assert threading.current_thread() not in threads
