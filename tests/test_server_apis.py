"""The three APIs, through their real clients."""

import base64
import math

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient, constants, errors
from prometheus_client.parser import text_string_to_metric_families

from served import CHAT, chooser, embedder, one_of_each, serving, writer
from target_models import exported
from taskzoo import load, plain
from taskzoo_serving.http.service import Loaded

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on its completions route

TEXTS = ["red kettle", "tide " * 5, ""]


@pytest.fixture(scope="module")
def server():
    with serving(one_of_each()) as client:
        yield client


@pytest.fixture
def hub(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # it blocks loopback too
    return lambda name: InferenceClient(f"{server.url}/models/{name}", provider="hf-inference", api_key="unused")


@pytest.fixture(scope="module")
def ai(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def alone():
    return embedder().model.predict


def test_feature_extraction(hub, alone):
    client = hub("vectors")
    np.testing.assert_array_equal(client.feature_extraction(TEXTS), alone(TEXTS))
    options = {"normalize": True, "prompt_name": "query", "dimensions": 3}
    np.testing.assert_array_equal(
        client.feature_extraction("ok", truncate=True, **options), alone(["ok"], **options)[0]
    )
    vectors = alone(TEXTS, normalize=True)
    assert client.sentence_similarity(TEXTS[0], TEXTS) == pytest.approx(vectors @ vectors[0], abs=1e-6)
    assert client.health_check() and client.get_endpoint_info()["model_type"] == {"embedding": {"pooling": "mean"}}


def test_token_classification(hub):
    found = hub("ner").token_classification("🙂 Zed saw Quito", aggregation_strategy="first")
    assert [(x.entity_group, x.word, x.start, x.end) for x in found] == [("PER", "Zed", 2, 5), ("LOC", "Quito", 10, 15)]
    assert found[0].score > 0.99
    assert [x.word for x in hub("ner").token_classification("Zed saw Quito", ignore_labels=["O", "PER"])] == ["Quito"]


def test_question_answering(hub):
    answer = hub("qa").question_answering("Where?", "In Quito now.", max_answer_len=9, handle_impossible_answer=True)
    assert (answer.answer, answer.start, answer.end) == ("Quito", 3, 8)
    (only,) = hub("qa").question_answering("Where?", "Quito", top_k=5)
    assert only.answer == "Quito"


def test_fill_mask(hub, server):
    best, _ = hub("mlm").fill_mask("X [MASK].", top_k=2)
    token = server.service.models["mlm"].model.pipeline.encoder.tokenizer.token_to_id("X")
    assert (best.token_str, best.token, best.sequence) == ("X", token, "X X.")
    assert [x.token_str for x in hub("mlm").fill_mask("X [MASK].", targets=["Y"])] == ["Y"]
    masks = server("/models/mlm", {"inputs": "X [MASK] Y [MASK]"}).body
    assert [each[0]["token_str"] for each in masks] == ["X", "Y"]


def test_text_classification(hub):
    good, bad = hub("mood").text_classification("+ +")
    assert (good.label, bad.label, good.score + bad.score) == ("GOOD", "BAD", pytest.approx(1))
    for function, score in {"none": 2, "sigmoid": 1 / (1 + math.exp(-2))}.items():
        (best,) = hub("mood").text_classification("+ +", top_k=1, function_to_apply=function)
        assert best.score == pytest.approx(score)


def test_text_generation(hub):
    client = hub("chat")
    assert client.text_generation("1, 2", do_sample=False, return_full_text=True) == "1, 2, 3, 4"
    assert list(client.text_generation("Say:", stream=True)) == [" ", "🦉", " ", "猫", ""]
    ends = {"eos_token": ({}, 7), "length": ({"max_new_tokens": 2}, 2), "stop_sequence": ({"stop": ["3"]}, 3)}
    for reason, (options, count) in ends.items():
        details = client.text_generation("1, 2", details=True, **options).details
        assert (details.finish_reason, details.generated_tokens, len(details.tokens)) == (reason, count, count)
    *_, last = client.text_generation("1, 2", details=True, stream=True)
    assert (last.generated_text, last.details.finish_reason) == (", 3, 4", "eos_token")
    assert client.chat_completion(CHAT).choices[0].message.content == "Hello 🦉"
    with pytest.raises(errors.ValidationError, match="2000 tokens"):
        client.text_generation("x" * 2000, stream=True)


@pytest.mark.parametrize(
    ("name", "inputs", "parameters"),
    [
        ("vectors", TEXTS, {"dimensions": 2}),
        ("ner", ["Zed saw Quito. " * 30, ["Zed", "left"]], {}),
        ("qa", [{"question": "Where?", "context": "It rained. " * 30 + "Quito"}] * 2, {"top_k": 2}),
        ("mlm", ["X [MASK]", "rain " * 40 + "Y [MASK] Z [MASK]"] * 9, {}),
        ("mood", ["+", ["a", "b + +"], ""] * 60, {}),
        ("chat", ["1,", CHAT, "Say"] * 7, {"num_samples": 2}),
    ],
)
def test_results_are_those_of_predict(server, name, inputs, parameters):
    reply = server(f"/models/{name}/results", {"inputs": inputs, "parameters": parameters})
    found = np.float32(reply.body).tolist() if name == "vectors" else reply.body
    assert found == plain(one_of_each()[name].model.predict(inputs, **parameters))


def test_openai_embeddings_are_the_same_in_base64_and_as_floats(ai, alone):
    reply = ai.embeddings.create(model="vectors", input=TEXTS)
    floats = ai.embeddings.create(model="vectors", input=TEXTS, encoding_format="float", user="me")
    for each in (reply, floats):
        np.testing.assert_array_equal(np.float32([x.embedding for x in each.data]), alone(TEXTS))
    assert [x.index for x in reply.data] == [0, 1, 2]
    cut = ai.embeddings.create(model="vectors", input="a b", encoding_format="base64", dimensions=3)
    assert base64.b64decode(cut.data[0].embedding) == alone(["a b"], dimensions=3).tobytes()
    assert (cut.usage.prompt_tokens, cut.usage.total_tokens, cut.model) == (4, 4, "vectors")


@pytest.mark.parametrize("ids", [[9906, 1917], [[9906, 1917]]])
def test_foreign_token_ids_are_refused(ai, ids):
    with pytest.raises(openai.BadRequestError, match="token ids"):
        ai.embeddings.create(model="vectors", input=ids)


def test_openai_completions(ai):
    reply = ai.completions.create(model="chat", prompt=["1, 2", "Go"], n=2, seed=-1, presence_penalty=0)
    assert [(x.index, x.text, x.finish_reason) for x in reply.choices] == [
        *((n, ", 3, 4", "stop") for n in (0, 1)),
        *((n, "a" * 16, "length") for n in (2, 3)),
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, 46, 52)
    texts = ["", ""]
    for chunk in ai.completions.create(model="chat", prompt=["1,", "Say"], echo=True, stop="3", stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["1, 2, ", "Say: 🦉 猫"]


def test_openai_chat(ai):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *CHAT]
    (choice,) = ai.chat.completions.create(model="chat", messages=messages, tools=[], logprobs=False).choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Yo", "stop")
    how = {"stream": True, "stream_options": {"include_usage": True}, "max_completion_tokens": 10}
    *chunks, usage = ai.chat.completions.create(model="chat", messages=CHAT, **how)
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == "Hello 🦉"
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert chunks[0].choices[0].delta.role == "assistant" and len({x.id for x in chunks}) == 1
    assert (usage.choices, usage.usage.completion_tokens) == ([], 10)


def test_a_failure_in_a_stream_reaches_the_client(ai):
    with pytest.raises(openai.APIError, match="NaN"):
        list(ai.completions.create(model="chat", prompt="unknown", stream=True))


def test_openai_models(ai, server):
    assert [x.id for x in ai.models.list()] == list(server.service.models)
    assert ai.models.retrieve("chat").id == "chat"
    with pytest.raises(openai.NotFoundError, match="Served: vectors, ner"):
        ai.embeddings.create(model="text-embedding-3-small", input="a")
    with pytest.raises(openai.BadRequestError, match="/models/vectors/v1/embeddings"):
        ai.embeddings.create(model="chat", input="a")


def test_tei_embed_normalises_by_default(server, alone):
    np.testing.assert_array_equal(np.float32(server("/embed", {"inputs": "ok"}).body), alone(["ok"], normalize=True))
    reply = server("/models/vectors/embed", {"inputs": TEXTS, "normalize": False, "prompt_name": None})
    np.testing.assert_array_equal(np.float32(reply.body), alone(TEXTS))


def test_tei_rerank(server):
    body = {"query": "q", "texts": ["a", "+ +", "+"]}
    assert [(x["index"], round(x["score"], 3)) for x in server("/rerank", body).body] == [
        (1, 0.881),
        (2, 0.731),
        (0, 0.5),
    ]
    best = server("/models/rerank/rerank", {**body, "raw_scores": True, "return_text": True}).body[0]
    assert best == {"index": 1, "score": 2, "text": "+ +"}
    assert server("/rerank", {**body, "function_to_apply": "none"}).body[0]["score"] == 2


def test_tei_predict_tells_a_pair_from_a_batch(server):
    def scores(inputs):
        return server("/predict", {"inputs": inputs, "raw_scores": True}).body

    def labels(count):
        return [{"label": "GOOD", "score": count}, {"label": "BAD", "score": 0.5}]

    assert scores("+") == scores(["+"]) == labels(1)
    assert scores(["+", "+"]) == labels(2)
    assert scores([["+"], ["+", "+ +"]]) == [labels(1), labels(3)]
    assert server("/models/rerank/predict", {"inputs": ["a", "b"]}).body == [{"label": "SCORE", "score": 0.5}]


def test_tei_info_and_errors(server):
    info = server("/models/mood/info").body
    assert info["model_type"]["classifier"] == {
        "id2label": {"0": "GOOD", "1": "BAD"},
        "label2id": {"GOOD": 0, "BAD": 1},
    }
    assert (info["max_input_length"], info["auto_truncate"]) == (64, True)
    assert "reranker" in server("/models/rerank/info").body["model_type"]
    assert "/models/vectors/info or /models/mood/info" in server("/info").body["error"]
    failures = [("/embed", []), ("/embed", [None]), ("/models/ner/embed", "a"), ("/predict", ["a", "b", "c"])]
    replies = [server(path, {"inputs": inputs}) for path, inputs in failures]
    assert [(x.status, x.body["error_type"]) for x in replies] == [
        (400, "Empty"),
        (422, "Validation"),
        (424, "Backend"),
        (422, "Validation"),
    ]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/models/vectors", {"inputs": "a", "truncation_direction": "left"}, "truncation_direction"),
        ("/models/vectors", {"inputs": "a", "encoding_format": "base64"}, "encoding_format"),
        ("/models/vectors", {"inputs": "a", "dimensions": 2, "parameters": {"dimensions": 3}}, "dimensions"),
        ("/models/vectors", {"inputs": "a", "parameters": {"pooling": "max"}}, "pooling"),
        ("/models/vectors", {"inputs": "a", "parameters": {"inputs": ["b"]}}, "inputs"),
        ("/models/vectors", {"inputs": "a", "parameters": {"self": 1}}, "self"),
        ("/models/vectors", {"inputs": "a", "parameters": [1]}, "parameters"),
        ("/models/vectors", {"inputs": ["a", 2]}, "Input 1"),
        ("/models/vectors", {"text": "a"}, "inputs"),
        ("/models/ner", {"inputs": "a", "parameters": {"aggregation_strategy": "none"}}, 'except as "first"'),
        ("/models/ner", {"inputs": "a", "parameters": {"ignore_labels": []}}, "ignore_labels"),
        ("/models/qa", {"inputs": {"question": "a", "context": "b"}, "doc_stride": 9}, "doc_stride"),
        ("/models/qa/results", {"inputs": {"question": "a", "context": "b"}, "top_k": 101}, "top_k"),
        ("/models/mlm", {"inputs": "[MASK] " * 2000}, "16,000,000"),
        ("/models/rerank", {"inputs": "a", "function_to_apply": "softmax"}, "always 1"),
        ("/models/chat", {"inputs": "1", "parameters": {"truncate": 5}}, "truncate"),
        ("/models/chat", {"inputs": ["1", "1"], "stream": True}, "one prompt"),
        ("/embed", {"inputs": "a", "truncate": "no"}, "true or false"),
        ("/rerank", {"query": "a", "texts": ["b"], "top_n": 1}, "top_n"),
        ("/v1/completions", {"prompt": "1", "logprobs": 0}, "logprobs"),
        ("/v1/completions", {"prompt": "1", "n": 17}, "limited to 16"),
        ("/v1/completions", {"prompt": ["1"] * 20 + ["x" * 2000], "stream": True}, "Input 20"),
        ("/v1/chat/completions", {"messages": CHAT, "frequency_penalty": 0.5}, "frequency_penalty"),
        ("/v1/chat/completions", {"messages": CHAT, "tools": [{"type": "function"}]}, "tools"),
        ("/v1/chat/completions", {"messages": CHAT, "response_format": {"type": "json_object"}}, "response_format"),
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 1, "max_completion_tokens": 2}, "two names"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ("/v1/chat/completions", {"messages": ["Hi"]}, "a role and a content"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, path, body, named):
    reply = server(path, body)
    error = reply.body["error"]
    assert reply.status == (400 if "/v1/" in path else 422)
    assert named in (error["message"] if "/v1/" in path else error)


def test_the_root_serves_only_where_one_model_fits():
    with serving({"a": embedder(), "b c": embedder(), "gpt": writer(template=None)}) as server:
        assert "/models/a/embed or /models/b c/embed" in server("/embed", {"inputs": "x"}).body["error"]
        assert server("/models/b%20c/embed", {"inputs": "x"}).status == 200
        assert server("/v1/completions", {"prompt": "1"}).body["model"] == "gpt"
        assert server("/v1/chat/completions", {"model": "gpt", "messages": CHAT}).status == 400


def test_a_plugin_that_declares_nothing_is_served(install):
    install("taskzoo-choice", "[taskzoo.tasks]\nchoice = taskzoo_choice\n")
    with serving({"pick": chooser()}) as server:
        (about,) = server("/models").body["models"]
        assert (about["task"], about["shape"], about["options"]["temperature"]["default"]) == ("choice", "plain", 1)
        reply = server("/", {"inputs": about["examples"][0], "parameters": {"temperature": 0.01}})
        assert reply.body == {"index": 1, "scores": [pytest.approx(0), 1]}
        assert server("/models/pick", {"inputs": about["examples"]}).body[0]["index"] == 1


def test_a_wire_without_the_method_write_gets_no_completions(server, monkeypatch):
    monkeypatch.delattr(type(server.service.models["chat"].wire), "write")
    reply = server("/v1/completions", {"prompt": "1"})
    assert reply.status == 400 and "No model that is served here does" in reply.body["error"]["message"]


def test_every_operation_of_the_openapi_document_answers(server):
    paths = server("/openapi.json").body["paths"]
    assert {"/models/ner", "/models/vectors/embed", "/v1/chat/completions", "/ready"} <= paths.keys()
    assert "/models/ner/embed" not in paths
    for path, methods in paths.items():
        body = methods["post"]["requestBody"]["content"]["application/json"]["example"] if "post" in methods else None
        reply = server(path.replace("{name}", "vectors"), body)
        # The scripted decoder gives NaN for a prompt that it does not know.
        assert reply.status == 200 or ("NaN" in str(reply.body) and ("chat" in path or "completions" in path)), path
    assert (server("/embed").status, server("/embed").headers["allow"], server("/nowhere").status) == (405, "POST", 404)


def test_metrics_count_requests_tokens_and_cuts():
    with serving({"m": embedder()}) as server:
        reply = server("/embed", {"inputs": ["a", "tide " * 99]})
        assert (reply.headers["x-tokens"], reply.headers["x-truncated-inputs"]) == ("67", "1")
        server("/models/private-name", {"inputs": "a"})
        text = server("/metrics").body
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["taskzoo_requests_total", "m", "/embed", "200"] == 1
    assert values["taskzoo_requests_total", "", "/models/{name}", "404"] == 1
    assert (values["taskzoo_tokens_total", "m"], values["taskzoo_truncated_inputs_total", "m"]) == (67, 1)
    assert "private-name" not in text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("target", "precision"), [("onnx-portable", "fp32"), ("onnx-cuda", "fp16"), ("tensorrt", "fp32")]
)
def test_bundles_of_other_targets_give_their_solo_results(target, precision, device):
    paths = {task: exported(task, target, precision).path for task in ("embedding", "generation")}
    solo = {task: load(path, device=device, threads=1) for task, path in paths.items()}
    texts = ["Ola left Oslo. " * count for count in range(1, 7)]
    with serving({task: Loaded.of(path, device, 1, None) for task, path in paths.items()}, threads=1) as server:
        vectors = [server.send("/embed", {"inputs": text, "normalize": False}) for text in texts]
        written = [server.send("/v1/completions", {"prompt": x, "temperature": 0, "max_tokens": 2}) for x in texts]
        for text, vector, reply in zip(texts, vectors, written, strict=True):
            np.testing.assert_allclose(server.read(vector).body, solo["embedding"].predict([text]), atol=0.01)
            (expected,) = solo["generation"].predict([text], max_new_tokens=2)
            assert server.read(reply).body["choices"][0]["text"] == expected.text
