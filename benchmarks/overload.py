"""An embedding server at twice its capacity, with bad requests and clients that leave.

    python benchmarks/overload.py BUNDLE --data DIR

It fails unless memory stays flat, every request gets a fitting answer, and every vector equals its solo result.
"""

import asyncio
import base64
import random
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click
import numpy as np
import orjson
import psutil
import uvloop

import taskzoo
from frame.loopback import Connection, Running, closed_loop, get, mixed_texts, post, taskzoo_server
from taskzoo.agreement import ROUNDING
from taskzoo.bench.machine import describe_machine, machine_line
from taskzoo.cli import common
from taskzoo.cpu import thread_count

PATH = "/v1/embeddings"
MAX_BODY_BYTES = 100_000
BAD = (
    (post(PATH, b'{"input": "half a'), 400),
    (post(PATH, {"input": [[9906, 1917]]}), 400),
    (post(PATH, {"input": "ok", "model": "../elsewhere"}), 404),
    (post(PATH, {"input": ["a"] * 3000}), 422),
    (post(PATH, b'{"input": ' + b"[" * 100 + b"]" * 100 + b"}"), 422),
    (post(PATH, {"input": "tide " * 2000, "truncate": False}), 400),
    (post(PATH, {"input": "a" * MAX_BODY_BYTES}), 413),
)
BAD_SHARE = LEAVING_SHARE = 0.05
MAX_GROWTH = 0.03
"""Of the memory, from the run's second fifth to its last."""
_ANSWER_SECONDS = 600
_TICK_SECONDS = 0.02


class Flood:
    """Requests arrive at a set rate, each on a new connection, whether or not the earlier ones have been answered."""

    def __init__(self, server: Running, requests: Sequence[bytes], solo: np.ndarray) -> None:
        self._server, self._requests, self._solo = server, requests, solo
        self._random = random.Random(0)
        self.outcomes: Counter[str] = Counter()
        self.memory_mb: list[float] = []
        self.worst = 0.0
        self.latencies: dict[int, list[float]] = {200: [], 429: []}

    async def run(self, per_s: float, seconds: int) -> None:
        process, owed = psutil.Process(self._server.pid), 0.0
        async with asyncio.TaskGroup() as group:
            last, elapsed = time.monotonic(), 0.0
            while elapsed < seconds:
                await asyncio.sleep(_TICK_SECONDS)
                # Time for which the whole machine stood still is not made up for with a burst.
                step = min((now := time.monotonic()) - last, 25 * _TICK_SECONDS)
                last, elapsed, owed = now, elapsed + step, owed + step * per_s / (1 - BAD_SHARE - LEAVING_SHARE)
                for _ in range(int(owed)):
                    group.create_task(self._send())
                owed %= 1
                if len(self.memory_mb) < elapsed:
                    self.memory_mb.append(process.memory_info().rss / 1e6)

    async def _send(self) -> None:
        draw, number = self._random.random(), self._random.randrange(len(self._requests))
        request, wanted = self._random.choice(BAD) if draw < BAD_SHARE else (self._requests[number], 200)
        start = time.perf_counter()
        try:
            connection = await Connection.open(self._server.port)
            with closing(connection.writer):
                if draw > 1 - LEAVING_SHARE:  # in the middle of its body, or while it waits
                    connection.writer.write(request[: self._random.choice((-10, None))])
                    await asyncio.sleep(self._random.random() / 4)
                    self.outcomes["left"] += 1
                    return
                status, reply = await asyncio.wait_for(connection.ask(request), _ANSWER_SECONDS)
        except (OSError, asyncio.IncompleteReadError):
            self.outcomes["unanswered"] += 1
            return
        self.outcomes[str(status) if status in (wanted, 429) else "wrong status"] += 1
        if status in self.latencies and status in (wanted, 429):
            self.latencies[status].append(time.perf_counter() - start)
        if status == wanted == 200:
            vector = np.frombuffer(base64.b64decode(orjson.loads(reply)["data"][0]["embedding"]), np.float32)
            self.worst = float(np.maximum(self.worst, np.abs(vector - self._solo[number]).max()))


def _capacity(server: Running, requests: Sequence[bytes]) -> float:
    """Requests a second from 64 clients, in the best of three rounds."""
    rounds = [uvloop.run(closed_loop([server.port], requests, 64)) for _ in range(3)]
    return len(requests) / min(each.seconds for each in rounds)


@click.command()
@click.argument("bundle", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--data", required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seconds", type=click.IntRange(10), default=600, show_default=True)
@click.option("--capacity", type=click.FloatRange(1), help="Requests a second. By default it is measured first.")
@common.threads_flag
def main(bundle: Path, data: Path, seconds: int, capacity: float | None, threads: int | None) -> None:
    """Flood a server on loopback, and check what comes back."""
    threads = thread_count(threads)
    model = taskzoo.load(bundle, threads=threads)
    texts = mixed_texts(data, model.pipeline.encoder, 600)
    solo = np.concatenate([model.predict([text]) for text in texts])
    requests = [post(PATH, {"input": text, "encoding_format": "base64"}) for text in texts]
    with taskzoo_server(bundle, threads, "--max-body-bytes", MAX_BODY_BYTES) as server:
        capacity = capacity or _capacity(server, requests)
        flood = Flood(server, requests, solo)
        uvloop.run(flood.run(2 * capacity, seconds))
        time.sleep(1)
        healthy, metrics = get(server.port, "/health")[0] == 200, get(server.port, "/metrics")[1]
    fifths = [float(np.median(part)) for part in np.array_split(flood.memory_mb, 5)]
    outcomes = flood.outcomes
    checks = {
        "The server was overloaded": outcomes["429"] > outcomes["200"] / 2,
        "Every request was answered, with the right status": not outcomes["unanswered"] + outcomes["wrong status"],
        f"Every vector is its solo result (largest difference {flood.worst:.1e})": flood.worst <= ROUNDING,
        f"Memory is flat (MB by fifths: {', '.join(f'{x:.0f}' for x in fifths)})": fifths[-1]
        <= fifths[1] * (1 + MAX_GROWTH),
        "Healthy and idle at the end": healthy and b'taskzoo_requests_in_flight{model="m"} 0.0' in metrics,
    }
    click.echo(f"{machine_line(describe_machine(threads))}: {2 * capacity:.0f} good requests a second for {seconds} s")
    click.echo(", ".join(f"{name}: {count:,}" for name, count in sorted(outcomes.items())))
    for status, latencies in flood.latencies.items():
        if latencies:
            click.echo(f"{status}: median {1000 * np.median(latencies):.1f} ms")
    common.show_table(("Check", "Result"), [(name, "passed" if x else "FAILED") for name, x in checks.items()])
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
