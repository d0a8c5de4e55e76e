"""A bundle behind `taskzoo serve` on loopback, for the length of one request."""

import json
import re
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from taskzoo.torchless import child_environment

_READY = re.compile(r"Ready: .* http://(\S+)/")
_PATIENCE_S = 300


def ask_server(bundle: Path, path: str, body: Any) -> tuple[int, Any]:
    """Post JSON to a path, and return the status and the JSON of the answer."""
    command = [sys.executable, "-P", "-m", "taskzoo", "serve", f"subject={bundle}", "--port", "0"]
    environment = {**child_environment(), "TASKZOO_API_KEY": ""}
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace", env=environment
    ) as server:
        try:
            log = ""
            for line in server.stderr or ():
                if ready := _READY.search(log := log + line):
                    with closing(HTTPConnection(ready[1], timeout=_PATIENCE_S)) as connection:
                        connection.request("POST", path, json.dumps(body))
                        answer = connection.getresponse()
                        return answer.status, json.load(answer)
            raise AssertionError(f"The server did not get ready: {log.strip()}")
        finally:
            server.kill()
