"""The parent's side of a contestant's process."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from taskzoo.errors import ModelError, TaskzooError

_WORKER = Path(__file__).with_name("worker.py")
ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
"""No contestant may report usage, or spend its start-up on the network or on compiling its source."""
_LOG_TAIL_CHARS = 2000


@dataclass(frozen=True)
class Contestant:
    name: str
    script: Path
    """Defines `Runner`; see worker.py."""
    config: Mapping[str, Any]
    settings: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Keywords of its `predict`, each with the values to choose from, in order."""
    size_bytes: int = 0
    python: str = sys.executable


class Process:
    """Runs only during `call`. Between calls it is stopped, so that its thread pools cannot spin on a core."""

    def __init__(self, contestant: Contestant) -> None:
        self.name = contestant.name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        self._child = subprocess.Popen(
            # -P keeps the worker's folder off the import path.
            [contestant.python, "-P", str(_WORKER), str(contestant.script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **ENVIRONMENT},
            # Signals then reach what it starts too, and the system hangs it up if the parent is killed.
            process_group=0 if os.name == "posix" else None,
        )

    def call(self, name: str, *arguments: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        self._signal("SIGCONT")
        try:
            pickle.dump((name, arguments), self._child.stdin)
            self._child.stdin.flush()
            succeeded, value = pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self._log.seek(0)
            output = self._log.read().decode(errors="replace")[-_LOG_TAIL_CHARS:]
            raise ModelError(
                f"The process of {self.name} ended with status {self._child.wait()}. "
                f"If memory ran out, compare fewer models at once.\n{output}".strip()
            ) from None
        self._signal("SIGSTOP")
        if succeeded:
            return value
        if isinstance(value, TaskzooError):
            raise type(value)(f"{self.name}: {value}")
        raise ModelError(f"{self.name} failed: {value.strip().splitlines()[-1]}") from RuntimeError(value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._signal("SIGKILL")
        self._child.kill()
        with suppress(BrokenPipeError), self._log:
            self._child.__exit__(None, None, None)

    def _signal(self, name: str) -> None:
        if os.name == "posix" and self._child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, getattr(signal, name))
