"""A `command`, or a `server`, as a contestant of table.py. In their arguments, names in capitals stand for values."""

import atexit
import http.client
import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import orjson

INPUTS_IN_A_REQUEST = 256


class Command:
    """Each call starts the program, which loads its model, reads INPUT and writes OUTPUT."""

    def __init__(self, config):
        self._command, self._files = (
            config["command"],
            {x: Path(config["folder"], f"{x}.jsonl") for x in ("INPUT", "OUTPUT")},
        )

    def predict(self, inputs, **keywords):
        write_lines(self._files["INPUT"], inputs)
        values = {**self._files, "KEYWORDS": json.dumps(keywords)}
        flags = [f"--{name.replace('_', '-')}={x}" for name, x in keywords.items() if "KEYWORDS" not in self._command]
        done = subprocess.run([str(values.get(x, x)) for x in self._command] + flags, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)

    def results(self, _):
        return [orjson.loads(line)["result"] for line in self._files["OUTPUT"].read_bytes().splitlines()]


class Server:
    """One client on one connection to PORT, which waits for each reply."""

    def __init__(self, config):
        from frame.loopback import HOST, running

        stack = ExitStack()
        atexit.register(stack.close)
        server = running(
            lambda port: [port if x == "PORT" else x for x in config["server"]], "/ready", {"TASKZOO_API_KEY": ""}
        )
        self._connection = http.client.HTTPConnection(HOST, stack.enter_context(server).port)

    def predict(self, inputs, **keywords):
        parts = (inputs[at : at + INPUTS_IN_A_REQUEST] for at in range(0, len(inputs), INPUTS_IN_A_REQUEST))
        replies = []
        for part in parts:
            body = orjson.dumps({"inputs": part, "parameters": keywords})
            try:
                replies.append(self._post(body))
            except ConnectionError:  # the server dropped a connection that had been idle between turns
                self._connection.close()
                replies.append(self._post(body))
        return replies

    def results(self, replies):
        return [each for reply in replies for each in orjson.loads(reply)]

    def _post(self, body):
        self._connection.request("POST", "/models/m/results", body, {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"The server answered {response.status}: {response.read()[:300]}")
        return response.read()


def write_lines(path, inputs):
    path.write_bytes(b"".join(orjson.dumps({"text": x} if isinstance(x, str) else x) + b"\n" for x in inputs))
    return path


def Runner(config):
    return (Server if "server" in config else Command)(config)
