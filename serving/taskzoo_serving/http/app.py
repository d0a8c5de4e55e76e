"""The ASGI application: every route, and the checks that each request passes first."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from taskzoo.writers import json_bytes
from taskzoo_serving.http import native_api, openai_api, openapi, tei_api
from taskzoo_serving.http.access import Access
from taskzoo_serving.http.endpoint import Endpoint, choose
from taskzoo_serving.http.errors import Api, HungUp, Refusal, explain
from taskzoo_serving.http.exchange import Exchange, Headers, send_whole
from taskzoo_serving.http.service import Served, Service

ENDPOINTS = (*native_api.ENDPOINTS, *openai_api.ENDPOINTS, *tei_api.ENDPOINTS)

_MODEL = "/models/{name}"
_FILE_KINDS = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"),
    (b"cache-control", b"no-cache"),
]
_ERROR_HEADERS: dict[int, Headers] = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    500: [(b"x-should-retry", b"false")],
}


class Raw(NamedTuple):
    body: bytes
    kind: str


@dataclass(frozen=True)
class Page:
    """A GET route. `read` takes the model's name, if the path has one."""

    read: Callable[[str | None], Any]
    summary: str = ""
    api: Api = "native"
    needs_key: bool = True


@dataclass(frozen=True)
class _Door:
    """All that one path answers to."""

    service: Service
    access: Access
    route: str
    endpoint: Endpoint | None = None
    page: Page | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, headers, name = time.perf_counter(), dict(scope["headers"]), scope.get("path_params", {}).get("name")
        by_method: dict[str, Page | Endpoint | None] = {"GET": self.page, "HEAD": self.page, "POST": self.endpoint}
        target = by_method.get(scope["method"])
        known = target or self.endpoint or self.page
        api: Api = known.api if known else "native"
        model = ""
        try:
            self.access.check(headers, not isinstance(target, Page) or target.needs_key)
            if isinstance(target, Endpoint):
                raw = await self.service.limits.read(headers.get(b"content-length", b""), receive)
                body = self.service.limits.parse(raw)
                if name is None and api == "openai":
                    name = body.get("model")
                served = choose(self.service, name, target.fits, target.path)
                model = served.name
                status = await Exchange(served, len(raw), partial(target.answer, served, body)).run(api, receive, send)
            elif target:
                reply = target.read(name)
                content, kind = reply if isinstance(reply, Raw) else Raw(json_bytes(reply), "application/json")
                await send_whole(send, status := 200, content, _PAGE_HEADERS, kind.encode())
            elif known:
                raise Refusal(405, "validation", f"This route takes {self._methods}. See /docs.")
            else:
                raise Refusal(404, "not_found", "There is no such route. See /docs.")
        except HungUp:
            status = 499
        except Exception as error:
            status, body = explain(error, api)
            extra = [(b"allow", self._methods.encode())] if status == 405 else _ERROR_HEADERS.get(status, ())
            await send_whole(send, status, json_bytes(body), extra)
        self.service.metrics.count(model, self.route, status, time.perf_counter() - start)

    @property
    def _methods(self) -> str:
        return ", ".join(method for method, target in (("GET", self.page), ("POST", self.endpoint)) if target)


def make_app(service: Service, access: Access) -> Router:
    endpoints = {prefix + each.path or "/": each for each in ENDPOINTS for prefix in (_MODEL, "")}
    pages = _pages(service)
    listed = {path: (page.api, page.summary, page.needs_key) for path, page in pages.items() if page.summary}
    pages["/openapi.json"] = Page(
        lambda _: openapi.document(list(service.loaded().values()), ENDPOINTS, listed, bool(access.key))
    )
    doors = [_Door(service, access, path, endpoints.get(path), pages.get(path)) for path in {**endpoints, **pages}]
    routes = [Route(door.route, door) for door in doors]
    return Router(routes, redirect_slashes=False, default=_Door(service, access, ""))


def _pages(service: Service) -> dict[str, Page]:
    def health(name: str | None) -> Any:
        service.check_health(list(service.models.values()) if name is None else [service.named(name)])
        return {"status": "ok"}

    def ready(name: str | None) -> Any:
        service.loaded()
        return health(name)

    def described(served: Served) -> Any:
        return {**served.description(), "options": openapi.option_schemas(served)}

    def cards(name: str | None) -> Any:
        models = service.loaded().values() if name is None else [service.named(name)]
        return {"object": "list", "data": list(map(openai_api.card, models))}

    def info(name: str | None) -> Any:
        return tei_api.info(choose(service, name, tei_api.has_info, "/info"))

    def metrics(_: str | None) -> Raw:
        return Raw(generate_latest(service.metrics.registry), CONTENT_TYPE_LATEST)

    pages = {
        "/models": Page(lambda _: {"models": list(map(described, service.loaded().values()))}, "The models served."),
        _MODEL: Page(lambda name: described(service.named(name)), "One model's task, limit, options and examples."),
        "/health": Page(health, "200 unless a worker or a model has failed.", needs_key=False),
        f"{_MODEL}/health": Page(health, "The same, for one model."),
        "/ready": Page(ready, "200 once every model is loaded and warm.", needs_key=False),
        "/metrics": Page(metrics, "Counts and times, for Prometheus.", needs_key=False),
        "/v1/models": Page(cards, "The models served.", "openai"),
        f"{_MODEL}/v1/models": Page(cards, api="openai"),
        "/v1/models/{name}": Page(lambda name: openai_api.card(service.named(name)), "One model.", "openai"),
        "/info": Page(info, api="tei"),
        f"{_MODEL}/info": Page(info, "An embedding model's or a classifier's kind and limits.", "tei"),
    }
    for file in (files(__package__) / "static").iterdir():
        if kind := _FILE_KINDS.get(file.name.rpartition(".")[2]):
            content = Raw(file.read_bytes(), f"{kind}; charset=utf-8")
            path = {"playground.html": "/", "docs.html": "/docs"}.get(file.name, f"/static/{file.name}")
            pages[path] = Page(partial(_constant, content), needs_key=False)
    return pages


def _constant(content: Raw, name: str | None) -> Raw:
    return content
