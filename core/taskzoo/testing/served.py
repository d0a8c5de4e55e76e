"""A bundle behind `taskzoo serve` on loopback, for the length of one block."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from taskzoo.torchless import child_environment

_HOST = "127.0.0.1"
_PATIENCE_S = 300


@contextmanager
def served(name: str, bundle: Path) -> Iterator[Callable[[str, Any], tuple[int, Any]]]:
    """Gives a function that posts JSON to a path, and returns the status and the JSON of the answer."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]

    def ask(path: str, body: Any = None) -> tuple[int, bytes]:
        connection = HTTPConnection(_HOST, port, timeout=_PATIENCE_S)
        try:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
            answer = connection.getresponse()
            return answer.status, answer.read()
        finally:
            connection.close()

    def post(path: str, value: Any) -> tuple[int, Any]:
        status, body = ask(path, json.dumps(value))
        return status, json.loads(body)

    command = [sys.executable, "-P", "-m", "taskzoo", "serve", f"{name}={bundle}", "--host", _HOST, "--port", str(port)]
    with TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=child_environment()) as server:
        try:
            deadline = time.monotonic() + _PATIENCE_S
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    if ask("/ready")[0] == 200:
                        break
                time.sleep(0.05)
            else:
                log.seek(0)
                raise AssertionError(f"The server did not get ready: {log.read().decode(errors='replace').strip()}")
            yield post
        finally:
            server.kill()
