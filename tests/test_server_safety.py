"""Who may call, the limits, and the command as a process."""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import taskzoo
from conftest import WITHOUT_TORCH
from served import Client, Gate, embedder, serving, until, writer
from target_models import exported
from taskzoo import InputError
from taskzoo_serving.http import limits
from taskzoo_serving.http.access import Access
from taskzoo_serving.http.server import name_bundles

GOOD = {"inputs": "a"}


@pytest.fixture(scope="module")
def server():
    with serving({"m": embedder()}, names=["Proxy.test"], max_body_bytes=10_000, max_items=20) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9", "Origin": "http://[::1]:9"}, 200),
        ({"Host": "proxy.test"}, 200),
        ({"Origin": "https://proxy.test"}, 200),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Mode": "navigate"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Mode": "no-cors"}, 403),
    ],
)
def test_other_origins_and_host_names_are_refused(server, headers, status):
    assert server("/embed", GOOD, **headers).status == server("/health", **headers).status == status


def test_a_key_guards_all_but_health_metrics_and_the_empty_pages():
    with serving({"m": embedder()}, key="sesame") as server:
        calls = [("/embed", GOOD), ("/v1/embeddings", {"input": "a"}), ("/models",), ("/info",), ("/openapi.json",)]
        for call in calls:
            given = [server(*call, Authorization=x).status for x in ("Bearer wrong", "sesame", "bearer sesame")]
            assert [server(*call).status, *given] == [401, 401, 401, 200]
        assert {server(path).status for path in ("/health", "/ready", "/metrics", "/", "/docs")} == {200}


def test_an_address_that_others_can_reach_needs_a_key_or_a_waiver():
    """Nothing listens here: this is the decision that comes before."""
    for address, key in (("0.0.0.0", ""), ("::", " "), ("192.0.2.1", "")):
        with pytest.raises(InputError, match=r"TASKZOO_API_KEY.*--no-api-key"):
            Access.of(address, key)
    assert Access.of("::1", "").loopback and Access.of("0.0.0.0", "k\n").key == "k"
    Access.of("0.0.0.0", "", waived=True).check({b"host": b"any.test"}, needs_key=True)


def test_no_request_can_name_a_path(server, embedding_bundle):
    assert server("/v1/embeddings", {"input": "a", "model": str(embedding_bundle)}).status == 404
    for path in (f"/models/{embedding_bundle}", "/static/../app.py", "/static/%2e%2e/app.py", "/models/..%2fm"):
        assert server(path).status == server(path, GOOD).status == 404


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"inputs": "a" * 10_000}, 413, "10,000 bytes"),
        (iter([b'{"inputs": "', *[b"a" * 1000] * 11, b'"}']), 413, "10,000 bytes"),
        ({"inputs": ["a"] * 21}, 422, "21 items, and the limit is 20"),
        ({"inputs": {"source_sentence": "a", "sentences": ["a"] * 21}}, 422, "21 items"),
        ({"inputs": [[[]] * 20] * 20}, 422, "too many lists"),
        (b'{"inputs": ' + b"[" * 16 + b"]" * 16 + b"}", 422, "16 levels"),
        (b'{"inputs": ' + b"[" * 4000 + b"]" * 4000 + b"}", 422, "16 levels"),
        (b'{"inputs": "a"', 400, "not JSON"),
        (b'{"inputs": "\\ud800"}', 400, "not JSON"),
        (json.dumps(GOOD).encode("utf-16"), 400, "UTF-8"),
        (b"", 400, "not JSON"),
        (b'["a"]', 400, "JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_and_malformed_bodies(server, body, status, message):
    reply = server("/models/m", body)
    assert reply.status == status and message in reply.body["error"]


def test_bodies_at_the_limits_and_as_windows_saves_them(server):
    assert len(server("/models/m", {"inputs": ["a"] * 20}).body) == 20
    assert server("/models/m", b'\xef\xbb\xbf{\r\n"inputs": "a"\r\n}\r\n').body == server("/models/m", GOOD).body
    assert server("/models/m", {"inputs": []}).body == []


def test_a_body_is_not_waited_for_if_too_large_or_too_slow(server, monkeypatch):
    assert server("/embed", b"{", Content_Length="9999999999").status == 413
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    assert server("/embed", b"{", Content_Length="9").status == 408


def test_no_text_reaches_the_log(caplog):
    caplog.set_level(logging.DEBUG)
    with serving({"m": embedder(), "chat": writer()}) as server:
        assert "secret" not in server("/models/m", {"inputs": "secret !"}).body["error"]
        server("/models/chat", {"inputs": "secret", "stream": True})
        server("/models/secret?secret", {"inputs": "secret"})
        server("/embed", {"inputs": "secret", "secret": 1})
    # The traceback quotes the scripted engine's source, and with it the line that makes the message.
    logged = caplog.text.replace('raise RuntimeError("secret words")', "")
    assert "RuntimeError" in logged and "ModelError" in logged and "secret" not in logged


def test_a_stop_lets_accepted_requests_finish():
    gate = Gate()
    with ThreadPoolExecutor() as pool, serving({"m": embedder(gate)}, drain_s=120) as server:
        gate.shut()
        connection = server.send("/embed", GOOD)
        until(lambda: gate.passed)
        pool.submit(lambda: (until(lambda: refuses(server)), gate.open()))
    assert server.read(connection).status == 200


def refuses(server):
    try:
        server("/health")
    except ConnectionError:
        return True
    return False


def test_names(bundle_copy, monkeypatch):
    odd = bundle_copy.rename(bundle_copy.with_name("lr=3"))
    monkeypatch.chdir(odd)
    assert list(name_bundles([f"{odd}/", f"small={odd}"])) == ["lr=3", "small"]
    assert list(name_bundles(["."])) == ["lr=3"]


def test_mistakes_on_the_command_line(command, embedding_bundle, embedding_checkpoint, bundle_copy):
    (bundle_copy / "model.onnx").write_bytes(b"damaged")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([embedding_bundle, f"int8={bundle_copy}"], "would both be named 'int8'"),
            ([f"a/b={embedding_bundle}"], "without '/'"),
            ([embedding_checkpoint], "taskzoo export"),
            (["bert-ner"], "no such folder"),
            ([embedding_bundle, "--port", taken.getsockname()[1]], "Choose another --port"),
            ([bundle_copy], "damaged"),
            ([embedding_bundle, "--device", "cuda"], "CPU only"),
        ]:
            result = command("serve", "--port", 0, *arguments)
            assert result.exit_code == 1 and message in result.stderr


def test_threads_follow_the_cpu_quota(command, embedding_bundle, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("taskzoo.cpu.cpu_quota", lambda: 2.5)
    monkeypatch.setattr("taskzoo.model.Found.load", lambda found, device, threads, _: seen.append(threads) or refuse())
    command("serve", embedding_bundle, "--port", 0)
    assert (seen, os.environ["RAYON_NUM_THREADS"]) == ([2], "2")


def refuse():
    raise InputError("That is far enough.")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_the_command_needs_no_torch_and_no_network_and_drains_at_sigterm(embedding_bundle):
    argv = [sys.executable, "-c", WITHOUT_TORCH, "serve", str(embedding_bundle), "--port", "0", "--threads", "2"]
    environment = {**os.environ, "TASKZOO_API_KEY": "sesame", "HF_HUB_OFFLINE": "1"}
    texts = [f"{number} " + "tide " * (number % 12) for number in range(2000)]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            server = Client(process.stderr.readline().split()[-1])
            assert server.url.startswith("http://127.0.0.1:") and process.stderr.readline().startswith("Ready: int8")
            assert server("/models").status == 401
            (about,) = server("/models", Authorization="Bearer sesame").body["models"]
            assert (about["source"], about["precision"]) == ("tiny", "int8")
            connection = server.send("/models/int8", {"inputs": texts}, Authorization="Bearer sesame")
            until(lambda: 'taskzoo_batch_rows_sum{model="int8"} 2.0' not in server("/metrics").body)
            process.send_signal(signal.SIGTERM)
            vectors = server.read(connection).body
            assert (process.wait(120), process.stderr.read()) == (0, "")
        finally:
            process.kill()
    np.testing.assert_allclose(vectors, taskzoo.load(embedding_bundle).predict(texts), atol=1e-3)


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine without a GPU")
def test_a_gpu_that_cannot_be_used_ends_the_server(command):
    result = command("serve", exported("embedding", "onnx-cuda", "fp16").path, "--port", 0, "--device", "cuda")
    assert result.exit_code == 1 and "Ready" not in result.stderr and "--device cpu" in result.stderr
