"""The routes of Hugging Face's text-embeddings-inference."""

from importlib.metadata import version
from typing import Any

from taskzoo import InputError, check_text, plain
from taskzoo.wire import flag
from taskzoo_serving.http.batching import BatchingEngine
from taskzoo_serving.http.caller import Caller
from taskzoo_serving.http.endpoint import TEXTS, TRUNCATE, Body, Endpoint, listed_texts, required, schema
from taskzoo_serving.http.errors import Refusal
from taskzoo_serving.http.service import Served

_DTYPES = {"fp32": "float32", "fp16": "float16"}
_RAW = schema("boolean", "Give logits.", default=False)


def embeds(served: Served) -> bool:
    return served.wire.shape == "feature-extraction"


def _classifies(served: Served) -> int:
    """A reranker can too, but not in a classifier's place."""
    return served.wire.shape == "text-classification" and min(len(served.facts.get("labels", ())), 2)


def _reranks(served: Served) -> bool:
    return _classifies(served) == 1


def has_info(served: Served) -> bool:
    return embeds(served) or bool(_classifies(served))


def _embed(served: Served, body: Body, caller: Caller) -> Any:
    texts = listed_texts(body, "inputs")
    return served.wire.answer(served.request(caller, texts, {"normalize": True, **body}))


def _scores(served: Served, inputs: list[Any], body: Body, caller: Caller) -> Any:
    raw = flag(body, "raw_scores", False)
    if raw or _reranks(served):
        body.setdefault("function_to_apply", "none" if raw else "sigmoid")
    return plain(served.wire.answer(served.request(caller, inputs, body)))


def _rerank(served: Served, body: Body, caller: Caller) -> Any:
    query, texts = check_text(required(body, "query"), "'query'"), listed_texts(body, "texts")
    with_text = flag(body, "return_text", False)
    scored = _scores(served, [[query, text] for text in texts], body, caller)
    ranks = [
        {"index": index, "score": labels[0]["score"], **({"text": texts[index]} if with_text else {})}
        for index, labels in enumerate(scored)
    ]
    return sorted(ranks, key=lambda each: -each["score"])


def _predict(served: Served, body: Body, caller: Caller) -> Any:
    inputs = required(body, "inputs")
    if inputs == []:
        raise Refusal(400, "empty", "'inputs' is empty. Give at least one text.")
    batch = isinstance(inputs, list) and isinstance(inputs[0], list)
    items = inputs if batch else [inputs if isinstance(inputs, list) else [inputs]]
    if not all(isinstance(item, list) and len(item) in (1, 2) for item in items):
        raise InputError('\'inputs\' is a text, a pair ["a", "b"], or a batch such as [["a"], ["b", "c"]].')
    scored = _scores(served, [item[0] if len(item) == 1 else item for item in items], body, caller)
    return scored if batch else scored[0]


def info(served: Served) -> dict[str, Any]:
    about, limits = served.description(), served.limits
    if embeds(served):
        kind: dict[str, Any] = {"embedding": {"pooling": about.get("pooling")}}
    else:
        ids = {label: number for number, label in enumerate(about["labels"])}
        labels = {"id2label": {str(number): label for label, number in ids.items()}, "label2id": ids}
        kind = {"reranker" if _reranks(served) else "classifier": labels}
    return {
        "model_id": about.get("source"),
        "model_sha": about.get("revision"),
        "model_dtype": _DTYPES.get(about.get("precision", ""), about.get("precision")),
        "served_model_name": served.name,
        "model_type": kind,
        "max_concurrent_requests": limits.max_requests,
        "max_input_length": served.model.max_length,
        "max_batch_tokens": served.lane.batch_tokens if isinstance(served.lane, BatchingEngine) else None,
        "max_batch_requests": None,
        "max_client_batch_size": limits.max_items,
        "auto_truncate": limits.truncate,
        "tokenization_workers": served.lane.cores.count,
        "version": version("taskzoo"),
        "sha": None,
        "docker_label": None,
    }


ENDPOINTS = (
    Endpoint(
        "/embed",
        "tei",
        "A vector for each text.",
        embeds,
        _embed,
        {"inputs": ["A red kettle."]},
        {
            "inputs": TEXTS,
            "normalize": schema("boolean", "Scale vectors to length 1.", default=True),
            "prompt_name": schema("string", "Which of the model's prompts to put first."),
            "dimensions": schema("integer", "Keep this many leading values."),
            "truncate": TRUNCATE,
        },
    ),
    Endpoint(
        "/rerank",
        "tei",
        "Texts by how well they answer a query, best first.",
        _reranks,
        _rerank,
        {"query": "Why does ice float?", "texts": ["Buses run hourly.", "Ice is less dense than water."]},
        {
            "query": schema("string", "The query."),
            "texts": TEXTS,
            "raw_scores": _RAW,
            "return_text": schema("boolean", "Give each text with its score.", default=False),
            "truncate": TRUNCATE,
        },
    ),
    Endpoint(
        "/predict",
        "tei",
        "Labels for a text or a pair, best first.",
        _classifies,
        _predict,
        {"inputs": "A warm, funny film."},
        {
            "inputs": schema("string array", 'A text, a pair ["a", "b"], or a batch such as [["a"], ["b", "c"]].'),
            "raw_scores": _RAW,
            "truncate": TRUNCATE,
        },
    ),
)
