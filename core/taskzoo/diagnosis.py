"""What works on this machine. Each engine is tried in a process of its own, since a broken GPU library may crash."""

import json
import platform
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from taskzoo.bench.machine import describe_machine
from taskzoo.cpu import thread_count
from taskzoo.errors import TaskzooError
from taskzoo.host import Host

TIMEOUT_S = 300
_PACKAGES = (
    *("taskzoo", "tokenizers", "numpy", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx", "cuda-bindings"),
    *("torch", "transformers", "sentence-transformers", "onnx"),
)


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those that are installed."""
    found = {}
    for name in packages:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def diagnose(devices: Sequence[str]) -> dict[str, Any]:
    """The report that `taskzoo doctor --json` prints."""
    packages, notes = versions(_PACKAGES), []
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        notes.append("onnxruntime and onnxruntime-gpu overwrite each other. Uninstall both, then install one.")
    return {
        "python": platform.python_version(),
        "machine": describe_machine(thread_count()),
        "packages": packages,
        "engines": [finding for name in Host().names("engine") for finding in _try_apart(name, devices)],
        "notes": notes,
    }


def _try_apart(engine: str, devices: Sequence[str]) -> list[dict[str, Any]]:
    command = [sys.executable, "-P", "-m", __name__, engine, *devices]
    try:
        done = subprocess.run(command, capture_output=True, timeout=TIMEOUT_S, check=False)
        output, last = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        fault = f"Its process ended with status {done.returncode}. {last} Install it again."
    except subprocess.TimeoutExpired as error:
        output, fault = error.stdout or b"", f"It gave no answer in {TIMEOUT_S} s. Check the driver."
    findings = [json.loads(line) for line in output.splitlines() if line.startswith(b'{"engine"')]
    unanswered = [device for device in devices if device not in (each["device"] for each in findings)]
    return findings + [_finding(engine, device, False, fault) for device in unanswered]


def _try(engine: str, device: str) -> dict[str, Any]:
    try:
        loaded = Host().load("engine", engine)
        if hasattr(loaded, "check"):
            return _finding(engine, device, True, loaded.check(device))
    except TaskzooError as error:
        return _finding(engine, device, False, str(error))
    return _finding(engine, device, None, "It loads, and has no test of its own.")


def _finding(engine: str, device: str, works: bool | None, detail: str) -> dict[str, Any]:
    return {"engine": engine, "device": device, "works": works, "detail": detail}


if __name__ == "__main__":
    for each in sys.argv[2:]:
        with redirect_stdout(sys.stderr):
            finding = _try(sys.argv[1], each)
        print(json.dumps(finding), flush=True)
