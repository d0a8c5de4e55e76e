"""OpenAI's routes for embeddings, completions and chat."""

import base64
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from taskzoo import InputError, Wire
from taskzoo.wire import flag, translate
from taskzoo_serving.http.caller import Caller
from taskzoo_serving.http.endpoint import TEXTS, TRUNCATE, Body, Endpoint, listed_texts, required, schema
from taskzoo_serving.http.service import Served
from taskzoo_serving.http.tei_api import embeds

CHAT_TOKENS = 1024
"""The longest reply, where a chat request does not say."""

_STARTED = int(time.time())
_RENAMED = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "n": "num_samples"}
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
)
_FIXED: Mapping[str, Collection[Any]] = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("logprobs", "store"), (False,)),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


def card(served: Served) -> dict[str, Any]:
    return {"id": served.name, "object": "model", "created": _STARTED, "owned_by": "taskzoo"}


def _writes(served: Served) -> bool:
    return served.wire.shape == "text-generation" and type(served.wire).write is not Wire.write


def _options(body: Body) -> dict[str, Any]:
    # To Python 0 is False, but for a completion it asks for the chosen tokens' log-probabilities.
    if type(body.get("logprobs")) is int:
        raise InputError("'logprobs' is not supported. Leave it out.")
    return translate({name: value for name, value in body.items() if name not in _WITHOUT_EFFECT}, _RENAMED, _FIXED)


def _embeddings(served: Served, body: Body, caller: Caller) -> Any:
    texts, encoding = listed_texts(body, "input"), body.pop("encoding_format", "float")
    if encoding not in ("float", "base64"):
        raise InputError('\'encoding_format\' must be "float" or "base64".')
    vectors = np.ascontiguousarray(served.wire.answer(served.request(caller, texts, _options(body))), "<f4")
    data = [
        {"object": "embedding", "index": index, "embedding": x if encoding == "float" else base64.b64encode(x).decode()}
        for index, x in enumerate(vectors)
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), caller.usage.tokens)
    return {"object": "list", "model": served.name, "data": data, "usage": usage}


class _Writing:
    """What a completion and a chat share."""

    def __init__(self, served: Served, prompts: list[Any], body: Body, caller: Caller, max_tokens: int) -> None:
        self.streamed, how = flag(body, "stream", False), body.pop("stream_options", {})
        if not isinstance(how, dict):
            raise InputError("'stream_options' must be an object.")
        self._with_usage = flag(how, "include_usage", False)
        options = {"temperature": 1.0, "max_new_tokens": max_tokens, **_options(body)}
        if type(options.get("seed")) is int:
            options["seed"] %= 2**64  # OpenAI's may be negative
        self._written = served.wire.write(served.request(caller, prompts, options), self.streamed)
        self.samples: int = options.get("num_samples", 1)
        self.count = self.samples * len(prompts)
        self._head = {"created": int(time.time()), "model": served.name}
        self._prompt_tokens = self._completion_tokens = 0

    def whole(self, prefix: str, kind: str, content: Callable[[int, str], Body]) -> Body:
        choices = [self._choice(number, content(number, result.text), result) for number, result in self._written]
        return {**self._envelope(prefix, kind), "choices": choices, "usage": self._usage()}

    def chunks(self, prefix: str, kind: str, openings: list[Body], content: Callable[[str], Body]) -> Iterator[Body]:
        head = self._envelope(prefix, kind) | ({"usage": None} if self._with_usage else {})
        for number, opening in enumerate(openings):
            yield {**head, "choices": [self._choice(number, opening)]}
        for number, each in self._written:
            piece, result = (each, None) if isinstance(each, str) else ("", each)
            yield {**head, "choices": [self._choice(number, content(piece), result)]}
        if self._with_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def _envelope(self, prefix: str, kind: str) -> Body:
        return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, **self._head}

    def _choice(self, number: int, content: Body, result: Any = None) -> Body:
        if result:
            self._prompt_tokens += 0 if number % self.samples else result.prompt_tokens
            self._completion_tokens += result.completion_tokens
        return {"index": number, **content, "logprobs": None, "finish_reason": result and result.finish_reason}

    def _usage(self) -> Body:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _completions(served: Served, body: Body, caller: Caller) -> Any:
    prompts, echo = listed_texts(body, "prompt"), flag(body, "echo", False)
    writing = _Writing(served, prompts, body, caller, 16)
    before = [prompt * echo for prompt in prompts for _ in range(writing.samples)]
    if not writing.streamed:
        return writing.whole("cmpl", "text_completion", lambda number, text: {"text": before[number] + text})
    openings = [{"text": text} for text in before] if echo else []
    return writing.chunks("cmpl", "text_completion", openings, lambda piece: {"text": piece})


def _chat(served: Served, body: Body, caller: Caller) -> Any:
    messages = required(body, "messages")
    if not isinstance(messages, list):
        raise InputError('\'messages\' must be a list, such as [{"role": "user", "content": "Hi"}].')
    writing = _Writing(served, [[_message(*each) for each in enumerate(messages)]], body, caller, CHAT_TOKENS)
    if not writing.streamed:
        return writing.whole(
            "chatcmpl", "chat.completion", lambda _, text: {"message": {"role": "assistant", "content": text}}
        )
    openings = [{"delta": {"role": "assistant", "content": ""}}] * writing.count
    return writing.chunks(
        "chatcmpl", "chat.completion.chunk", openings, lambda piece: {"delta": {"content": piece} if piece else {}}
    )


def _message(number: int, message: Any) -> Any:
    """In the form that chat templates take. What is no message at all is left for the task to refuse."""
    if not isinstance(message, dict):
        return message
    message = {key: value for key, value in message.items() if value not in (None, [])}
    if message.keys() & {"tool_calls", "function_call", "audio"}:
        raise InputError(f"Message {number} holds a tool call or audio, which are not supported. Send text.")
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(x, dict) and x.get("type") == "text" and isinstance(x.get("text"), str) for x in parts):
            raise InputError(f"Message {number} has a part that is not text. This model reads only text.")
        message["content"] = "\n".join(part["text"] for part in parts)
    return {**message, "role": "system"} if message.get("role") == "developer" else message


_MODEL = schema("string", "A served model's name. It may be left out where only one fits.")
_SAMPLING = {
    "temperature": schema("number", "0 is greedy.", default=1),
    "top_p": schema("number", "Sample among the likeliest tokens with this total."),
    "n": schema("integer", "Texts for each prompt.", default=1),
    "stop": schema("string array", "End before this text, or any of these."),
    "seed": schema("integer", "Makes sampling repeatable."),
    "stream": schema("boolean", "Send server-sent events.", default=False),
    "stream_options": schema("object", "With include_usage, a last event counts the tokens."),
}
ENDPOINTS = (
    Endpoint(
        "/v1/embeddings",
        "openai",
        "A vector for each text.",
        embeds,
        _embeddings,
        {"input": ["A red kettle."]},
        {
            "model": _MODEL,
            "input": TEXTS,
            "encoding_format": schema("string", "base64 holds float32.", enum=["float", "base64"], default="float"),
            "dimensions": schema("integer", "Keep this many leading values."),
            "truncate": TRUNCATE,
        },
    ),
    Endpoint(
        "/v1/completions",
        "openai",
        "Continue a text.",
        _writes,
        _completions,
        {"prompt": "The old ferry left the pier at"},
        {
            "model": _MODEL,
            "prompt": TEXTS,
            "max_tokens": schema("integer", "The most tokens to write.", default=16),
            "echo": schema("boolean", "Put the prompt before the text.", default=False),
            **_SAMPLING,
        },
    ),
    Endpoint(
        "/v1/chat/completions",
        "openai",
        "Continue a chat.",
        lambda served: _writes(served) and bool(served.facts.get("chat")),
        _chat,
        {"messages": [{"role": "user", "content": "Name a fruit."}]},
        {
            "model": _MODEL,
            "messages": schema("array", "Each has a role and a content.", items={"type": "object"}),
            "max_completion_tokens": schema("integer", "Also max_tokens.", default=CHAT_TOKENS),
            **_SAMPLING,
        },
    ),
)
