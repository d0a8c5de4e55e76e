"""The data that language models are trained and scored on: texts, prompts with completions, and chats."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from taskzoo import TEXT, Column, Data, DataError, InputError, Record, Samples, Shape
from taskzoo.data import label_key
from taskzoo_generation.chat import Messages, check_messages
from taskzoo_generation.prompts import Pair, Prompt

Example = str | Pair | Messages

_PROMPT_NAMES = ("instruction", "question", "input", "source")
CHATS = Shape("chats", (Column("messages", ("conversation", "conversations", "chat"), "any"),))
PAIRS = Shape(
    "prompts and completions",
    (
        Column("prompt", _PROMPT_NAMES),
        Column("completion", ("response", "output", "answer", "target", "reference")),
        Column("context", ("input",), required=False),
    ),
)
PROMPTS = Shape("prompts", (Column("prompt", ("instruction", "question")),))

_SHAPES = (CHATS, PAIRS, TEXT, PROMPTS)
_ROLES = {"human": "user", "gpt": "assistant"}
"""ShareGPT's names."""


def read_examples(data: Data) -> list[Example]:
    return list(each_example(data))


def each_example(data: Data) -> Iterator[Example]:
    """Kinds may be mixed."""
    for record in data.records(*_SHAPES):
        example = _example(record)
        if _unanswered(record, example):
            raise DataError(
                f"{record.place} has a prompt and no answer. Add a completion, or a message with the role 'assistant'."
            )
        yield example


def texts_of(example: Example) -> list[str]:
    if isinstance(example, str):
        return [example]
    return [example.prompt, example.completion] if isinstance(example, Pair) else [x["content"] for x in example]


def split(example: Example) -> tuple[Prompt, str | None]:
    """An example's prompt, and the text that should follow it if it has one: for a chat, the last reply."""
    if isinstance(example, str):
        return example, None
    if isinstance(example, Pair):
        return example.prompt, example.completion
    last = max((n for n, message in enumerate(example) if message["role"] == "assistant"), default=0)
    return (example[:last], example[last]["content"]) if last else (example, None)


def read_samples(data: Data) -> Samples:
    found = [(record, _example(record)) for record in data.records(*_SHAPES)]
    return Samples([split(example)[0] for _, example in found], labelled=not any(_unanswered(*x) for x in found))


def _example(record: Record) -> Example:
    values = record.values
    if record.shape == PAIRS.name:
        context = f"\n\n{values['context']}" if values.get("context") else ""
        return Pair(values["prompt"] + context, values["completion"])
    if record.shape == CHATS.name:
        return _chat(record)
    text: str = values["text" if record.shape == TEXT.name else "prompt"]
    return text


def _unanswered(record: Record, example: Example) -> bool:
    return record.shape != TEXT.name and split(example)[1] is None


def _chat(record: Record) -> Messages:
    value: Any = record.values["messages"]
    try:
        value = json.loads(value) if isinstance(value, str) else value  # a table's cell holds it as JSON
        if not isinstance(value, list):
            raise InputError("messages must be a list of objects with a role and a content.")
        return check_messages([_standard(message) for message in value])
    except (ValueError, RecursionError):
        raise DataError(f"{record.place}: messages is text that is not JSON. Give a list of objects.") from None
    except InputError as error:
        raise DataError(f"{record.place}: {error}") from None


def _standard(message: Any) -> Any:
    if not isinstance(message, Mapping):
        return message
    if "role" not in message and {"from", "value"} <= message.keys():
        message = {"role": message["from"], "content": message["value"]}
    if isinstance(role := message.get("role"), str):
        role = label_key(role.strip())
        message = {**message, "role": _ROLES.get(role, role)}
    return message
