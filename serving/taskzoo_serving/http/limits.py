"""What one request may ask for, and the reading of its body within those limits."""

import asyncio
import codecs
from dataclasses import dataclass
from typing import Any

import orjson
from starlette.types import Receive

from taskzoo_serving.http.errors import HungUp, Refusal

MAX_DEPTH = 16
BODY_SECONDS = 30.0
_TOO_DEEP = f"The body nests deeper than {MAX_DEPTH} levels. Flatten it."
_SMALL_BODY_BYTES = 16_000
_LARGE_BODIES = 8
"""Tokenising takes about 25 times a text's size, so a model holds only this many of the largest bodies at once."""


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 2_000_000
    max_items: int = 2048
    """In any one list of a body."""
    max_requests: int = 256
    """Waiting or running, for each model."""
    truncate: bool = True
    """Whether text past a model's limit is cut, where a request does not say."""

    def admit(self, requests: int, held_bytes: int, size: int) -> None:
        """Refuse a body of `size` for a model that has too much to do. Large ones never crowd out small ones."""
        crowded = size > _SMALL_BODY_BYTES and held_bytes + size > _LARGE_BODIES * self.max_body_bytes
        if crowded or requests >= self.max_requests:
            raise Refusal(429, "overloaded", "This model's queue is full. Try again in a moment.")

    async def read(self, stated: bytes, receive: Receive) -> bytes:
        """A body whose Content-Length is `stated`, which may be empty."""
        self._check_size(int(stated or 0))
        parts, size = [], 0
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise HungUp
                    parts.append(message.get("body", b""))
                    size += len(parts[-1])
                    self._check_size(size)
                    if not message.get("more_body"):
                        return b"".join(parts)
        except TimeoutError:
            raise Refusal(408, "timeout", f"The body did not arrive in {BODY_SECONDS:g} seconds.") from None

    def parse(self, body: bytes) -> dict[str, Any]:
        """A JSON object, without the fields that are null."""
        try:
            value = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
        except orjson.JSONDecodeError as error:
            if "depth" in error.msg:
                raise Refusal(422, "validation", _TOO_DEEP) from None
            raise Refusal(400, "validation", f"The body is not JSON in UTF-8: {error}.") from None
        if not isinstance(value, dict):
            raise Refusal(400, "validation", 'The body must be a JSON object, such as {"inputs": "Some text."}.')
        self._check_lists(value)
        return without_nulls(value)

    def _check_lists(self, body: dict[str, Any]) -> None:
        level: list[Any] = [body]
        for _ in range(MAX_DEPTH):
            inner = []
            for each in level:
                if len(each) > self.max_items:
                    message = f"The body has a list of {len(each):,} items, and the limit is {self.max_items:,}."
                    raise Refusal(422, "validation", f"{message} Split the request, or serve with --max-items.")
                inner += [x for x in (each.values() if type(each) is dict else each) if type(x) in (dict, list)]
                if len(inner) > MAX_DEPTH * self.max_items:
                    raise Refusal(422, "validation", "The body has too many lists and objects. Split the request.")
            if not (level := inner):
                return
        raise Refusal(422, "validation", _TOO_DEEP)

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            message = f"A body may have {self.max_body_bytes:,} bytes."
            raise Refusal(413, "validation", f"{message} Split the request, or serve with --max-body-bytes.")


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
