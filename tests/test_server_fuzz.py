"""Seeded bodies of every kind, sent to every route of the stored bundles. None may fail the server or hang it."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import taskzoo
from served import classifier, serving
from taskzoo.agreement import to_rounding
from taskzoo_serving.http import openai_api
from taskzoo_serving.http.service import Loaded

STORED = Path(__file__).parent / "stored"
TASKS = ("classification", "embedding", "generation", "mlm", "ner", "qa")
BODIES = 3000

PIECES = ["Ola", " ", "\r\n", "\0", "[MASK]", "<mask>", "[SEP]", "</s>", "🦉", "é", "猫", "\u200b", "{{", "rain " * 30]
NUMBERS = [0, 1, 2, 3, -1, 16, 99, 2**31, 2**63 - 1, 2**64 - 1, -(2**63), 10**30, 0.5, 1.0, -0.0, 5e-324, 1.7e308]
WORDS = ["user", "system", "assistant", "text", "none", "sigmoid", "base64", "first", "right", "O", "query", "ner"]
KEYS = ["role", "content", "type", "text", "text_pair", "question", "context", "source_sentence", "sentences"]
OF_CLIENTS = ["stream", "details", "do_sample", "return_full_text", "ignore_labels", "truncate", "truncation_direction"]

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=5).map("".join)


@pytest.fixture(scope="module")
def server():
    models = {task: Loaded.of(STORED / task, "cpu", 1, None) for task in TASKS}
    with serving({**models, "rerank": classifier(["SCORE"])}, threads=1) as client:
        yield client


@pytest.fixture(scope="module")
def routes(server):
    """Each POST route's path, a good body, and the names of all the fields that it may know."""
    found = []
    for path, methods in server("/openapi.json").body["paths"].items():
        if "post" in methods:
            body = methods["post"]["requestBody"]["content"]["application/json"]
            served = server.service.models[body["example"].get("model") or path.split("/")[2]]
            names = [*body["schema"]["properties"], *served.options] * 3 + [*served.wire.renamed, *served.wire.fixed]
            found.append((path, body["example"], [*names, *(openai_api._FIXED if "/v1/" in path else OF_CLIENTS)]))
    return found


def any_value(chance, depth=0):
    kind, size = chance.randrange(7 if depth < 3 else 5), chance.randrange(4)
    if kind == 5:
        return [any_value(chance, depth + 1) for _ in range(size)]
    if kind == 6:
        return {chance.choice(KEYS): any_value(chance, depth + 1) for _ in range(size)}
    text = "".join(chance.choices(PIECES, k=size))
    return chance.choice([NUMBERS, NUMBERS, [True, False, None], WORDS, [text]][kind])


def changed(chance, value):
    """With one part, at any depth, replaced."""
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.2:
        return any_value(chance)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    value[key] = changed(chance, value[key])
    return value


def test_any_body_gets_an_answer_or_a_reason(server, routes):
    chance, statuses = random.Random(0), {path: set() for path, _, _ in routes}
    for _ in range(BODIES):
        path, body, names = chance.choice(routes)
        body = body | {name: any_value(chance) for name in chance.choices(names, k=chance.randrange(3))}
        sent = bytearray(json.dumps(changed(chance, body) if chance.random() < 0.4 else body).encode())
        if chance.random() < 0.1:
            sent[chance.randrange(len(sent))] = chance.randrange(256)
        reply = server(path, bytes(sent))
        if reply.status == 200:
            assert not isinstance(reply.body, str) or reply.body.endswith("data: [DONE]\n\n"), (path, sent)
        else:
            assert reply.status in (400, 404, 422) and reply.body["error"], (path, sent, reply.body)
        statuses[path].add(reply.status)
    assert len(statuses) >= 20 and all(200 in each and len(each) > 1 for each in statuses.values())
    assert server("/health").status == 200 and not any(map(server.in_flight, server.service.models))


@pytest.fixture(scope="module")
def alone():
    return {task: taskzoo.load(STORED / task, threads=1) for task in TASKS}


@seeded
@given(st.sampled_from(TASKS), st.lists(texts, min_size=1, max_size=3))
def test_any_text_gets_what_it_gets_in_python(server, alone, task, inputs):
    made = {"qa": [{"question": "Where?", "context": x} for x in inputs], "mlm": [f"{x}[MASK]" for x in inputs]}
    inputs, options = made.get(task, inputs), {"max_new_tokens": 3} if task == "generation" else {}
    reply = server(f"/models/{task}/results", {"inputs": inputs, "parameters": options})
    try:
        with taskzoo.counting():
            expected = taskzoo.plain(alone[task].predict(inputs, **options))
    except taskzoo.InputError:
        assert reply.status == 422
    else:
        assert reply.status == 200 and to_rounding(expected, reply.body).passed


@seeded
@given(st.text(max_size=5), st.integers(0, 99), st.integers(0, 8))
def test_a_stream_joins_to_the_whole_reply(server, prompt, seed, stop_at):
    body = {"prompt": prompt, "seed": seed, "max_tokens": 8}
    if stop := server("/v1/completions", body).body["choices"][0]["text"][stop_at : stop_at + 2]:
        body["stop"] = stop
    (whole,) = server("/v1/completions", body).body["choices"]
    events = server("/v1/completions", {**body, "stream": True}).body.split("\n\n")[:-2]
    pieces = [json.loads(each.removeprefix("data: "))["choices"][0] for each in events]
    assert "".join(each["text"] for each in pieces) == whole["text"] and not (stop and stop in whole["text"])
    assert pieces[-1]["finish_reason"] == whole["finish_reason"]


QUESTION = {"question": "Where?", "context": "Ola left Oslo."}


@pytest.mark.parametrize("route", ["", "/results"])
@pytest.mark.parametrize(
    ("task", "inputs", "name", "at_limit", "limit"),
    [
        ("qa", QUESTION, "top_k", 100, 100),
        ("qa", QUESTION, "max_answer_len", 128, 128),
        ("mlm", "[MASK]", "targets", ["a"] * 256, 256),
        ("generation", "a", "stop", list("abcdefghijklmnop"), 16),
        ("generation", "a", "num_samples", 16, 16),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stated_limit_is_reached_and_not_passed(server, route, task, inputs, name, at_limit, limit):
    past = at_limit + (["q"] if isinstance(at_limit, list) else 1)
    good, bad = (server(f"/models/{task}{route}", {"inputs": inputs, name: each}) for each in (at_limit, past))
    assert (good.status, bad.status) == (200, 422) and f"limited to {limit}," in bad.body["error"]


@pytest.mark.parametrize(
    ("query", "text"), [(" " * 9000 + "tide " * 9000, "a"), ("tide " * 9000, "rain " * 200)], ids=["sparse", "long"]
)
def test_a_long_query_is_not_tokenised_again_for_each_text(server, monkeypatch, query, text):
    encoder, read = server.service.models["rerank"].model.pipeline.encoder, []
    tokenizer = encoder.tokenizer

    class Counting:
        def __getattr__(self, name):
            def call(texts, **options):
                read.append(len("".join(texts)) if name.startswith("encode") else 0)
                return getattr(tokenizer, name)(texts, **options)

            return call

    monkeypatch.setattr(encoder, "tokenizer", Counting())
    body = {"query": query, "texts": [f"{number} {text}" for number in range(30)]}
    assert len(server("/rerank", body).body) == 30
    assert 9000 < sum(read) <= 4 * len(json.dumps(body))
