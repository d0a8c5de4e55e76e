"""How a loaded model shares out its work."""

import threading

import numpy as np
import pytest

import taskzoo
from taskzoo import model as models
from taskzoo_serving.onnxruntime_engine import StoredGraph

TEXTS = ["a " * length for length in range(1, 25)]


def test_a_second_session_is_made_only_for_a_job_that_repays_it(embedding_bundle, monkeypatch):
    made, session = [], StoredGraph.session
    monkeypatch.setattr(StoredGraph, "session", lambda self, threads: made.append(threads) or session(self, threads))
    model = taskzoo.load(embedding_bundle, threads=3)
    together = model.predict(TEXTS)
    assert made == [3]
    apart = model.predict(TEXTS * 10)
    assert made == [3, 1]
    np.testing.assert_allclose(apart, np.tile(together, (10, 1)), atol=1e-6)


@pytest.mark.parametrize("in_caller", [True, False])
def test_a_batch_that_fails_on_any_thread_fails_the_call(embedding_bundle, monkeypatch, in_caller):
    model = taskzoo.load(embedding_bundle, threads=2)
    model.warm_up()
    forward, caller, failed = model._engine._forward, threading.current_thread(), threading.Event()

    def fail(feed, threads):
        if (threading.current_thread() is caller) == in_caller:
            failed.set()
            raise MemoryError
        assert failed.wait(60)
        return forward(feed, threads)

    monkeypatch.setattr(model._engine, "_forward", fail)
    with pytest.raises(MemoryError):
        model.predict(TEXTS)


def test_a_refused_input_has_its_number_in_the_whole_call(embedding_bundle, monkeypatch):
    def refuse(inputs, options):
        if "bad" in inputs:
            raise taskzoo.InputError(f"Input {inputs.index('bad')}: it is bad.")

    model = taskzoo.load(embedding_bundle)
    monkeypatch.setattr(models, "CHUNK_ITEMS", 3)
    monkeypatch.setattr(model.pipeline, "predict", refuse)
    with pytest.raises(taskzoo.InputError, match=r"^Input 7: it is bad\.$"):
        model.predict(["a"] * 7 + ["bad"])


@pytest.mark.parametrize("settings", [{"threads": 0}, {"threads": 10**6}, {"threads": "2"}, {"max_length": 8.5}])
def test_a_count_that_cannot_be_used_is_refused(embedding_bundle, settings):
    with pytest.raises(taskzoo.InputError, match="must be"):
        taskzoo.load(embedding_bundle, **settings)
