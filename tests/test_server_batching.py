"""What runs when. A gate in front of each engine makes the order certain."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import numpy as np
import pytest

from served import Embedder, Gate, embedder, filler, serving, tagger, until, writer
from taskzoo import plain
from taskzoo_serving.http import cores, threads


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


def waiting(server, name):
    return len(server.service.models[name].lane._waiting)


def queue_up(server, gate, inputs, name="m"):
    """Occupy the cores with one request, and leave these waiting behind it, in order."""
    gate.shut()
    connections = [server.send(f"/models/{name}", {"inputs": "a b c d e f g"})]
    until(lambda: gate.passed)
    for count, each in enumerate(inputs, 1):
        connections.append(server.send(f"/models/{name}", {"inputs": each}))
        until(lambda count=count: waiting(server, name) == count)
    return connections


def test_a_lone_request_gets_all_the_cores_and_those_that_wait_share_batches(gate):
    texts = ["a", "b c", "d", "e f", "g"]
    with serving({"m": embedder(gate)}) as server:
        connections = queue_up(server, gate, texts)
        gate.open()
        vectors = [server.read(each).body for each in connections[1:]]
    assert sorted(gate.passed) == [("all", [9]), ("one", [3, 3, 3]), ("one", [4, 4])]
    np.testing.assert_array_equal(np.float32(vectors), embedder().model.predict(texts))


def test_a_requests_longest_rows_go_first(gate):
    with serving({"m": embedder(gate)}, threads=1) as server:
        _, connection = queue_up(server, gate, [["a b", "a b c", "a"]])
        gate.open()
        assert server.read(connection).status == 200
    assert [lengths for _, lengths in gate.passed[1:]] == [[5], [4], [3]]


@pytest.mark.parametrize(("device", "sizes"), [("cpu", [8, 2]), ("cuda", [10])])
def test_other_engines_get_any_lengths_within_a_token_budget(gate, device, sizes):
    texts = ["a " * (52 + count) for count in range(10)]
    with serving({"m": embedder(gate, Embedder, device)}) as server:
        connections = queue_up(server, gate, texts)
        gate.open()
        vectors = [server.read(each).body for each in connections[1:]]
    assert [len(lengths) for _, lengths in gate.passed[1:]] == sizes
    np.testing.assert_array_equal(np.float32(vectors), embedder().model.predict(texts))


def test_long_texts_stay_within_the_budget_and_do_not_starve_a_short_one(gate):
    with serving({"m": embedder(gate)}, threads=1) as server:
        _, long, short = queue_up(server, gate, [["tide " * 99] * 64, "ok"])
        gate.let(3)
        assert server.read(short).status == 200
        assert len(gate.passed) <= 4
        gate.open()
        assert len(server.read(long).body) == 64
    assert max(sum(lengths) for _, lengths in gate.passed) == 256


def test_models_share_the_cores_without_oversubscribing_them(gate):
    with serving({"m": embedder(gate), "n": embedder(gate), "chat": writer(gate=gate)}) as server:
        connections = queue_up(server, gate, [["a " * 60] * 40])
        connections.append(server.send("/models/n", {"inputs": ["b " * 50] * 40}))
        until(lambda: waiting(server, "n"))
        assert len(gate.passed) == 1
        gate.let(1)
        until(lambda: len(gate.passed) == 3)
        connections.append(server.send("/models/chat", {"inputs": "Go", "max_new_tokens": 3}))
        until(lambda: server.service.models["chat"].lane.turns)
        assert [kind for kind, _ in gate.passed] == ["all", "one", "one"]
        # A step needs both cores, so it runs only once every batch before it has ended.
        while gate.passed[-1][0] != "step":
            running, count = len(server.service.cores._lent), len(gate.passed)
            gate.let(1)
            until(lambda r=running, c=count: len(gate.passed) > c or len(server.service.cores._lent) < r)
        assert len(server.service.cores._lent) == 1 and waiting(server, "m") and waiting(server, "n")
        gate.open()
        assert [server.read(each).status for each in connections] == [200] * 4


@pytest.mark.parametrize(("max_tokens", "at_once"), [(50, 16), (8000, 2)])
def test_sequences_join_a_running_batch_and_a_large_request_leaves_room(gate, max_tokens, at_once):
    with serving({"m": writer(gate=gate, max_length=8192)}) as server:
        assert server("/v1/completions", {"prompt": "Go", "n": 3, "max_tokens": 8000}).status == 400
        gate.shut()
        large = server.send("/v1/completions", {"prompt": ["Go"] * 20, "max_tokens": max_tokens, "stop": "a" * 20})
        until(lambda: gate.passed)
        small = server.send("/v1/completions", {"prompt": "1, 2, 3"})
        until(lambda: server.service.models["m"].model.pipeline.scheduler._waiting)
        gate.let(8)
        assert server.read(small).body["choices"][0]["text"] == ", 4"
        gate.open()
        assert len(server.read(large).body["choices"]) == 20
    assert max(count for _, count in gate.passed) == at_once + 1


@pytest.mark.parametrize(("bad", "message"), [("!", "log says where"), ("?", "NaN")])
def test_an_input_that_breaks_its_batch_fails_only_its_sender(gate, bad, message):
    with serving({"m": embedder(gate)}) as server:
        connections = queue_up(server, gate, ["a", bad, "b"])
        gate.open()
        replies = [server.read(each) for each in connections[1:]]
        assert ("one", [3, 3, 3]) in gate.passed
        assert [each.status for each in replies] == [200, 500, 200] and message in replies[1].body["error"]
        assert server("/health").status == 200


@pytest.mark.parametrize("how", [{"truncate": False}, {}])
def test_text_that_may_not_be_cut_is_refused_before_it_is_queued(gate, how):
    with serving({"m": embedder(gate)}, truncate=bool(how)) as server:
        _, good = queue_up(server, gate, ["ok"])
        reply = server("/embed", {"inputs": "tide " * 9000, **how})
        assert reply.status == 422 and "longer than the model's limit" in reply.body["error"]
        gate.open()
        assert server.read(good).status == 200
        assert server("/embed", {"inputs": "tide " * 9000, "truncate": True}).status == 200


def test_32_clients_with_mixed_settings_get_their_solo_results():
    def models():
        return {"vectors": embedder(), "ner": tagger(), "mlm": filler()}

    def ask(number):
        name, text = list(solo)[number % 3], "Zed [MASK] " + "a " * (number % 7) * 14 + "Q [MASK]"
        reply = server(f"/models/{name}/results", {"inputs": [text], "truncate": number % 2 == 0})
        if name == "vectors" and number % 7 > 4 and number % 2:
            return reply.status == 422
        expected = solo[name].model.pipeline.predict([text], solo[name].model.plugin.task.options())
        return plain(np.float32(reply.body) if name == "vectors" else reply.body) == plain(expected)

    solo = models()
    with serving(models()) as server, ThreadPoolExecutor(32) as pool:
        assert all(pool.map(ask, range(126)))


def test_a_client_that_leaves_stops_its_batches(gate):
    with serving({"m": embedder(gate)}, threads=1) as server:
        first, leaver, stayer = queue_up(server, gate, [["a " * 60] * 400, "ok"])
        gate.let(1)
        until(lambda: len(gate.passed) == 2)
        leaver.close()
        until(lambda: waiting(server, "m") == 1)
        gate.open()
        assert server.read(first).status == server.read(stayer).status == 200
        until(lambda: not server.in_flight("m"))
        assert len(gate.passed) == 3 and 'status="499"} 1' in server("/metrics").body


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_generation_at_the_next_step(gate, stream):
    with serving({"m": writer(gate=gate)}) as server:
        gate.shut()
        connection = server.send("/v1/completions", {"prompt": ["Go"] * 20, "max_tokens": 500, "stream": stream})
        gate.let(2)
        until(lambda: len(gate.passed) == 3)
        connection.close()
        until(lambda: all(x.job.cancelled for x in server.service.models["m"].model.pipeline.scheduler._running))
        gate.open()
        until(lambda: not server.in_flight("m"))
        assert len(gate.passed) == 3
        assert server("/models/m", {"inputs": "1, 2"}).body == {"generated_text": ", 3, 4"}


def test_a_full_queue_answers_429_at_once_and_only_for_its_model(gate):
    with serving({"m": embedder(gate), "n": embedder()}, max_requests=3) as server:
        connections = queue_up(server, gate, ["a", "b"])
        reply = server("/models/m", {"inputs": "c"})
        assert (reply.status, reply.body["error_type"], reply.headers["retry-after"]) == (429, "overloaded", "1")
        connections.append(server.send("/models/n", {"inputs": "c"}))
        until(lambda: waiting(server, "n"))
        gate.open()
        assert [server.read(each).status for each in connections] == [200] * 4
        assert server("/models/m", {"inputs": "c"}).status == 200


def test_large_bodies_have_a_limit_of_their_own(gate):
    large = "a" + " " * 19_000
    with serving({"m": embedder(gate)}, max_body_bytes=20_000) as server:
        connections = queue_up(server, gate, [*[large] * 8, "small"])
        assert server("/models/m", {"inputs": large}).status == 429
        gate.open()
        assert {server.read(each).status for each in connections} == {200}


def test_a_dead_worker_turns_health_red_and_nobody_hangs(gate):
    with serving({"m": embedder(gate)}, threads=1) as server:
        _, *behind = queue_up(server, gate, ["$", "a b"])
        gate.open()
        assert [server.read(each).status for each in behind] == [503, 503]
        assert server("/health").body["error"] == "A worker has died."
        assert server("/ready").status == server("/embed", {"inputs": "a"}).status == 503


def test_an_exit_on_a_request_s_own_thread_fails_only_that_request():
    with serving({"m": embedder()}) as server:
        assert server("/models/m", {"inputs": "$"}).body["error_type"] == "backend"
        assert server("/models/m", {"inputs": "a"}).status == server("/health").status == 200


def test_a_stuck_worker_turns_health_red(gate, monkeypatch):
    with serving({"m": embedder(gate)}) as server:
        (connection,) = queue_up(server, gate, [])
        assert server("/health").status == 200
        monkeypatch.setattr(cores, "STUCK_SECONDS", 0)
        assert server("/health").status == 503
        gate.open()
        assert server.read(connection).status == server("/health").status == 200


def test_a_model_that_fails_on_good_input_is_unhealthy_until_it_works_again():
    loaded = embedder()
    with serving({"m": loaded, "n": embedder()}) as server:
        loaded.model.pipeline.engine.broken = True
        assert server("/models/m", {"inputs": "a"}).status == 500
        assert [server(path).status for path in ("/health", "/models/m/health", "/models/n/health")] == [503, 503, 200]
        loaded.model.pipeline.engine.broken = False
        assert server("/models/m", {"inputs": "a"}).status == server("/health").status == 200


def test_it_is_ready_only_once_loaded_and_warm(gate):
    gate.shut()
    with serving(lambda: {"m": embedder(gate)}) as server:
        until(lambda: gate.passed)
        assert [server(path).status for path in ("/health", "/ready", "/models")] == [200, 503, 503]
        assert server("/models/m", {"inputs": "a"}).status == 503
        gate.open()
        until(lambda: server("/ready").status == 200)
    until(lambda: not [each for each in threading.enumerate() if each.name.startswith(("taskzoo-core", "taskzoo-m"))])


def test_a_request_thread_is_reused_and_then_replaced():
    pool, ended = threads.RequestThreads("test"), SimpleQueue()
    used = []
    for _ in range(2 * threads.WORKS_FOR_A_THREAD):
        pool.submit(lambda: partial(ended.put, threading.current_thread()))
        used.append(ended.get(timeout=120))
    pool.close()
    assert len(set(used)) == 2
    until(lambda: not any(each.name == "test" for each in threading.enumerate()))
