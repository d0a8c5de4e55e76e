"""A real server on a free loopback port, in this process, with models whose answers a test can state."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from scripted import scripted_model
from taskzoo import Model, TextEncoder
from taskzoo.host import Host
from taskzoo.pretrained import tokenizer_json
from taskzoo.testing import tiny_tokenizer
from taskzoo_serving.http.access import Access
from taskzoo_serving.http.limits import Limits
from taskzoo_serving.http.server import Server
from taskzoo_serving.http.service import Loaded, Service
from test_generation import reciting

CHAT = [{"role": "user", "content": "Hi"}]
LONG = "Go" + "a" * 900


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Reply(NamedTuple):
    status: int
    body: object
    headers: object


class Client:
    def __init__(self, url, service=None):
        self.url, self.service = url, service

    def send(self, path, body=None, **headers):
        """A connection whose reply has not been read."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def __call__(self, path, body=None, **headers):
        return self.read(self.send(path, body, **headers))

    @staticmethod
    def read(connection):
        with closing(connection):
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return Reply(response.status, json.loads(text) if is_json else text, response.headers)

    def in_flight(self, name):
        return self.service.models[name].lane.requests


@contextmanager
def serving(models, threads=2, key="", names=(), drain_s=1, **limits):
    """`models` maps names to `Loaded`. If it is a function that gives that, the block begins while they load."""
    service = Service(Limits(**limits), threads)
    server = Server(service, Access.of("127.0.0.1", key, names=names), "127.0.0.1", 0, drain_s)
    thread = threading.Thread(target=server.run, args=(models if callable(models) else lambda: models,))
    thread.start()
    try:
        until(lambda: callable(models) or service.models or not thread.is_alive())
        yield Client(server.url, service)
    finally:
        server.stop()
        thread.join()


class Gate:
    """Holds up whoever passes while it is shut, and records what they carried."""

    def __init__(self):
        self._permits, self._open, self.passed = threading.Semaphore(0), True, []

    def shut(self):
        self._permits, self._open, self.passed = threading.Semaphore(0), False, []

    def let(self, count):
        self._permits.release(count)

    def open(self):
        self._open = True
        self.let(1000)

    def enter(self, what):
        self.passed.append(what)
        assert self._open or self._permits.acquire(timeout=120)


class Embedder:
    """A row's vector follows from its ids. A row with `!` raises, one with `?` is NaN, and one with `$` exits."""

    def __init__(self, encoder, gate):
        self._id, self._gate, self.broken = encoder.tokenizer.token_to_id, gate, False

    def run(self, rows, cores="all"):
        self._gate.enter((cores, rows.lengths.tolist()))
        ids = rows.tokens["input_ids"]
        if self.broken or self._id("!") in ids:
            raise RuntimeError("secret words")
        if self._id("$") in ids:
            raise SystemExit
        values = np.where((ids == self._id("?"))[:, None], np.nan, np.sin(np.outer(ids, np.arange(1, 9))))
        return np.add.reduceat(values, rows.starts).astype(np.float32)


class OneCoreEmbedder(Embedder):
    def run_on_one_core(self, rows):
        return self.run(rows, "one")


def embedder(gate=None, engine=OneCoreEmbedder, device="cpu"):
    encoder = TextEncoder(tokenizer_json(tiny_tokenizer()), 64)
    settings = {"dimensions": 8, "default_dimensions": None, "normalize": False, "pooling": "mean"}
    settings |= {"prompts": {"query": "q: "}, "default_prompt": None, "pool_prompt": True}
    model = Model(Host().plugin("embedding"), engine(encoder, gate or Gate()), encoder, settings)
    return Loaded(model, "item", ["ok"], device)


def tagger():
    labels = ["O", "B-PER", "B-LOC"]

    def script(tokens, at):
        return [9 * (label == {"Z": "B-PER", "Q": "B-LOC"}.get(tokens[at], "O")) for label in labels]

    return Loaded(scripted_model("ner", script, labels=labels, plain=False), "token", ["ok"])


def reader():
    model = scripted_model("qa", lambda tokens, at: [9 * (tokens[at] == "Q")] * 2)
    return Loaded(model, "token", [{"question": "Where?", "context": "Here."}])


def filler():
    """Likes the token before the mask."""
    tokenizer = tiny_tokenizer()
    vocabulary = tokenizer.get_vocab()

    def script(tokens, at):
        return 9 * (np.arange(len(vocabulary)) == vocabulary[tokens[at - 1]])

    model = scripted_model("mlm", script, mask_token="[MASK]", special_ids=tokenizer.all_special_ids)
    return Loaded(model, "position", ["a [MASK]"])


def classifier(labels=("GOOD", "BAD")):
    """Each + adds 1 to the first logit."""

    def script(tokens, at):
        return [tokens.count("+"), 0.5][: len(labels)]

    activation = "softmax" if len(labels) > 1 else "none"
    model = scripted_model("classification", script, labels=labels, activation=activation, first_token=True)
    return Loaded(model, "position", ["ok"])


def writer(*texts, gate=None, **settings):
    """Continues whichever text a prompt begins. A chat is written as `u:Hi</s>\\n\\na:`."""
    model, decoder = reciting(
        "1, 2, 3, 4", "Say: 🦉 猫", "s:Be brief</s>\n\nu:Hi</s>\n\na:Yo", LONG, *texts, **settings
    )
    decoder.texts += reciting("u:Hi</s>\n\na:Hello 🦉")[1].texts
    if gate:
        step = decoder.step
        decoder.step = lambda feeds: gate.enter(("step", len(feeds))) or step(feeds)
    return Loaded(model, "position", ["1, 2"])


def chooser():
    """A task from outside, which declares nothing about HTTP. It must be installed."""
    model = scripted_model("choice", lambda tokens, at: [tokens.count("+")])
    return Loaded(model, "position", [{"question": "Which?", "choices": ["a", "b +"]}])


def one_of_each():
    return {
        "vectors": embedder(),
        "ner": tagger(),
        "qa": reader(),
        "mlm": filler(),
        "mood": classifier(),
        "rerank": classifier(["SCORE"]),
        "chat": writer(),
    }
