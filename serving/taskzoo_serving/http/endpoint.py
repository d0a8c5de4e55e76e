"""What the three APIs have in common: a route that runs a model, and the choice of that model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from taskzoo.errors import InputError
from taskzoo_serving.http.caller import Caller
from taskzoo_serving.http.errors import Api, Refusal
from taskzoo_serving.http.service import Served, Service

Body = dict[str, Any]
Fits = Callable[[Served], int]
"""0 for a model that cannot answer. Where a request names none, the one with the highest number does."""


@dataclass(frozen=True)
class Endpoint:
    """A POST route, under /models/{name} and at the root."""

    path: str
    api: Api
    summary: str
    fits: Fits
    answer: Callable[[Served, Body, Caller], Any]
    """Runs on the request's thread. It may change the body."""
    example: Body = field(default_factory=dict)
    fields: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """JSON schemas of the body's fields. Those of the example are required."""


def choose(service: Service, name: object, fits: Fits, path: str) -> Served:
    fitness = {each: fits(each) for each in (service.loaded().values() if name is None else [service.named(name)])}
    found = [each for each, value in fitness.items() if value and value == max(fitness.values())]
    if len(found) == 1:
        return found[0]
    if names := [each.name for each in service.models.values() if fits(each)]:
        remedy = f"Use {' or '.join(f'/models/{each}{path}' for each in names)}."
    else:
        remedy = "No model that is served here does."
    if found:
        raise Refusal(400, "validation", f"Several models fit this request. {remedy}")
    raise Refusal(400, "wrong_model", f"This needs a model that answers {path}. {remedy}")


def required(body: Body, name: str) -> Any:
    """Take out a field that must be there."""
    if name not in body:
        raise InputError(f"The body has no '{name}'. See /docs for this route's fields.")
    return body.pop(name)


def listed_texts(body: Body, name: str) -> list[Any]:
    """Take out a field that is a text or a list of texts."""
    value = required(body, name)
    items = value if isinstance(value, list) else [value]
    if not items:
        raise Refusal(400, "empty", f"'{name}' is empty. Give at least one text.")
    for index, item in enumerate(items):
        if isinstance(item, int) or (isinstance(item, list) and item and isinstance(item[0], int)):
            raise InputError(
                f"'{name}' holds token ids, and a client's ids are not this model's. Send text. "
                "In LangChain, set check_embedding_ctx_length=False."
            )
        if not isinstance(item, str):
            raise InputError(f"Item {index} of '{name}' must be text, not {type(item).__name__}.")
    return items


def schema(kind: str, description: str, **more: Any) -> dict[str, Any]:
    """A field's JSON schema. `kind` is one JSON type, or several with spaces between."""
    return {"type": kind.split() if " " in kind else kind, "description": description, **more}


TEXTS = schema("string array", "A text, or a list of texts.", items={"type": "string"})
TRUNCATE = schema("boolean", "Whether to cut text at the model's limit, or to refuse it.")
