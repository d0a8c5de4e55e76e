"""One request's way from the event loop to a thread, and its reply's way back."""

import asyncio
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from starlette.types import Receive, Send

from taskzoo.writers import json_bytes
from taskzoo_serving.http.caller import Caller
from taskzoo_serving.http.errors import Api, HungUp, explain
from taskzoo_serving.http.service import Served

Headers = Sequence[tuple[bytes, bytes]]

_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_STREAM_BEGINS = object()


class Exchange:
    """The thread posts the reply's bytes or an error, with whether that is the last."""

    def __init__(self, served: Served, size: int, answer: Callable[[Caller], Any]) -> None:
        self._served, self._size, self._answer = served, size, answer
        self._caller = Caller(served.limits.truncate)
        self._loop = asyncio.get_running_loop()
        self._posts: asyncio.Queue[tuple[Any, bool]] = asyncio.Queue()

    async def run(self, api: Api, receive: Receive, send: Send) -> int:
        """Send the reply, and give its status. An error is raised if nothing has been sent yet."""
        self._served.start(self._size, self._work)
        watcher, last = asyncio.create_task(self._watch(receive)), False
        try:
            post, last = await self._posts.get()
            if isinstance(post, Exception):
                raise post
            if post is not _STREAM_BEGINS:
                usage = self._caller.usage
                counts = [(b"x-tokens", b"%d" % usage.tokens), (b"x-truncated-inputs", b"%d" % usage.truncated)]
                await send_whole(send, 200, post, counts)
                return 200
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM})
            status = 200
            while not last:
                post, last = await self._posts.get()
                if isinstance(post, HungUp):
                    raise post
                if isinstance(post, Exception):
                    status, body = explain(post, api)
                    post = json_bytes(body)
                await send({"type": "http.response.body", "body": b"data: %b\n" % post, "more_body": not last})
            return status
        finally:
            watcher.cancel()
            if not last:  # the time to drain has run out
                self._caller.hang_up()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._caller.hang_up()

    def _work(self) -> Callable[[], None]:
        last: bytes | Exception
        try:
            with self._served.working_for(self._caller):
                self._caller.check()
                reply = self._answer(self._caller)
                last = self._stream(reply) if isinstance(reply, Iterator) else json_bytes(reply)
        except BaseException as error:  # whatever it is, the client gets an answer
            traceback.clear_frames(error.__traceback__)  # they hold the work's memory, in a cycle
            # Anything else, such as a library's panic, would get past the handlers and be logged with its message.
            last = error if isinstance(error, Exception) else RuntimeError().with_traceback(error.__traceback__)
        return partial(self._tell, self._end, last)

    def _stream(self, events: Iterator[Any]) -> bytes:
        with ExitStack() as stack:
            if isinstance(events, Generator):
                stack.callback(events.close)
            self._tell(self._posts.put_nowait, (_STREAM_BEGINS, False))
            for event in events:
                self._caller.check()
                self._tell(self._posts.put_nowait, (json_bytes(event), False))
        return b"[DONE]\n"

    def _tell(self, call: Callable[[Any], None], post: object) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody waits
            self._loop.call_soon_threadsafe(call, post)

    def _end(self, last: bytes | Exception) -> None:
        self._served.end(self._size)
        self._posts.put_nowait((last, True))


async def send_whole(
    send: Send, status: int, body: bytes, headers: Headers = (), kind: bytes = b"application/json"
) -> None:
    own = [(b"content-type", kind), (b"content-length", b"%d" % len(body)), (b"x-content-type-options", b"nosniff")]
    await send({"type": "http.response.start", "status": status, "headers": [*own, *headers]})
    await send({"type": "http.response.body", "body": body})
