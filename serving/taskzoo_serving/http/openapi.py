"""The OpenAPI document, made from the models that are served and from their tasks' options."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from taskzoo.options import Option
from taskzoo_serving.http.endpoint import Endpoint, schema
from taskzoo_serving.http.service import Served

TAGS = {"native": "Native", "openai": "OpenAI", "tei": "text-embeddings-inference"}

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_RESPONSES = {
    "200": "The answer.",
    "400": "The request is malformed, or meant for another kind of model.",
    "413": "The body is too large.",
    "422": "An input or a parameter is not valid, or passes a limit.",
    "429": "The model's queue is full.",
    "503": "The server is loading, or unhealthy.",
}


def option_schemas(served: Served) -> dict[str, Any]:
    return {name: _option_schema(option) for name, option in served.options.items()}


def _option_schema(option: Option) -> dict[str, Any]:
    bounds = {"enum": option.choices or None, "minimum": option.minimum, "maximum": option.maximum}
    one = {"type": _TYPES[option.kind], **{key: value for key, value in bounds.items() if value is not None}}
    default = {} if option.default is None else {"default": option.default}
    return {**({"type": "array", "items": one} if option.many else one), "description": option.help, **default}


def document(
    models: Sequence[Served], endpoints: Iterable[Endpoint], pages: Mapping[str, tuple[str, str, bool]], keyed: bool
) -> dict[str, Any]:
    """`pages` gives each GET route's API, its summary, and whether it needs the key."""
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        fitting = [served for served in models if endpoint.fits(served)]
        if endpoint.api == "openai" and fitting:
            paths[endpoint.path] = {"post": _operation(endpoint, fitting[0])}
        elif endpoint.api != "openai":
            paths |= {f"/models/{quote(x.name)}{endpoint.path}": {"post": _operation(endpoint, x)} for x in fitting}
    for path, (api, summary, needs_key) in pages.items():
        operation: dict[str, Any] = {
            "tags": [TAGS[api]],
            "summary": summary,
            "responses": {"200": {"description": summary}},
        }
        names = {"type": "string", "enum": [served.name for served in models]}
        if "{name}" in path:
            operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": names}]
        paths[path] = {"get": operation if needs_key else {**operation, "security": []}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "taskzoo", "version": version("taskzoo")},
        "tags": [{"name": name} for name in TAGS.values()],
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] if keyed else [],
    }


def _operation(endpoint: Endpoint, served: Served) -> dict[str, Any]:
    example, fields = endpoint.example, endpoint.fields
    if endpoint.api == "native":
        example = {"inputs": served.description()["examples"][0]}
        fields = {
            "inputs": {"description": "One input, or a list of them."},
            "parameters": schema("object", "The task's options.", properties=option_schemas(served)),
        }
    body = {
        "schema": {"type": "object", "required": list(example), "properties": fields},
        "example": {"model": served.name, **example} if "model" in fields else example,
    }
    return {
        "tags": [TAGS[endpoint.api]],
        "summary": endpoint.summary,
        "requestBody": {"required": True, "content": {"application/json": body}},
        "responses": {status: {"description": text} for status, text in _RESPONSES.items()},
    }
