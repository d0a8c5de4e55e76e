"""Servers on loopback ports, and a client light enough to share their cores."""

import asyncio
import csv
import http.client
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from frame.suite import sample
from taskzoo import TEXT, Data, TaskzooError, TextEncoder

HOST = "127.0.0.1"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_START_SECONDS = 600


@dataclass(frozen=True)
class Running:
    port: int
    pid: int


@contextmanager
def running(
    command: Callable[[int], Sequence[object]], ready: str = "/health", environment: Mapping[str, str] | None = None
) -> Iterator[Running]:
    """Start the server that `command(port)` names, and wait until `ready` answers."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    arguments = list(map(str, command(port)))
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env={**os.environ, **(environment or {})})
        try:
            deadline = time.monotonic() + _START_SECONDS
            while get(port, ready)[0] != 200:
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise TaskzooError(f"{' '.join(arguments)} did not start:\n{log.read()[-3000:].decode()}")
                time.sleep(0.2)
            yield Running(port, process.pid)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def taskzoo_server(bundle: Path, threads: int, *flags: object) -> Any:
    command = [sys.executable, "-m", "taskzoo", "serve", f"m={bundle}", "--threads", threads, *flags]
    return running(lambda port: [*command, "--port", port], "/ready", {"TASKZOO_API_KEY": ""})


def get(port: int, path: str) -> tuple[int, bytes]:
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()
    return 0, b""


def post(path: str, body: Any) -> bytes:
    """A whole request, made before the clock starts."""
    content = body if isinstance(body, bytes) else orjson.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    return head.encode() + b"\r\n\r\n" + content


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection(HOST, port))

    async def ask(self, request: bytes) -> tuple[int, bytes]:
        self.writer.write(request)
        head = await self.reader.readuntil(b"\r\n\r\n")
        return int(head[9:12]), await self.reader.readexactly(int(_LENGTH.search(head)[1]))


@dataclass
class Timing:
    seconds: float
    latencies: list[float]
    replies: list[bytes]


async def closed_loop(ports: Sequence[int], requests: Sequence[bytes], clients: int) -> Timing:
    """Each client sends the next request as soon as it has its last reply. Any status but 200 is an error."""
    timing, numbers = Timing(0, [0.0] * len(requests), [b""] * len(requests)), iter(range(len(requests)))

    async def client(connection: Connection) -> None:
        with closing(connection.writer):
            for number in numbers:
                start = time.perf_counter()
                status, timing.replies[number] = await connection.ask(requests[number])
                timing.latencies[number] = time.perf_counter() - start
                if status != 200:
                    raise TaskzooError(f"The server answered {status}: {timing.replies[number][:300]}")

    connections = [await Connection.open(ports[number % len(ports)]) for number in range(clients)]
    start = time.perf_counter()
    await asyncio.gather(*map(client, connections))
    timing.seconds = time.perf_counter() - start
    return timing


def mixed_texts(data: Path, encoder: TextEncoder, count: int) -> list[str]:
    """Nine sentences to one abstract, all different. The abstracts are cut, so every server reads the same tokens."""
    with (data / "stsb/en-train.csv").open(encoding="utf-8", newline="") as file:
        texts = sample(list(dict.fromkeys(text for row in csv.reader(file) for text in row[:2])), count)
    abstracts = [record.values["text"] for record in Data.of(data / "scifact/corpus.jsonl").records(TEXT)]
    long, room = sample(abstracts, len(texts[5::10])), encoder.max_length - encoder.single.special_count
    texts[5::10] = [text[: each.offsets[:room][-1][1]] for text, each in zip(long, encoder.encode(long), strict=True)]
    return texts
