"""What is made on first use and kept under .work: peers' environments, converted models and bundles."""

import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from taskzoo import TaskzooError
from taskzoo.bench.process import Contestant, Process
from taskzoo.bundle import is_bundle

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".work"

log = logging.getLogger("taskzoo")


def environment(name: str | None) -> str:
    """The Python of environments/NAME.txt, installed again when that file changes. None is this Python."""
    if name is None:
        return sys.executable
    requirements, excluded = ROOT / "environments" / f"{name}.txt", ROOT / "environments" / "excluded.txt"
    folder = WORK / "environments" / name
    python, stamp = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"), folder / "installed.txt"
    wanted = requirements.read_text() + excluded.read_text()
    if not (stamp.is_file() and stamp.read_text() == wanted):
        log.info("Making the environment '%s'", name)
        _uv("venv", "--clear", "--python", sys.executable, folder)
        # Compiled, or a peer's start-up time would include compiling.
        _uv("pip", "install", "--compile-bytecode", "--python", python, "-r", requirements, "--excludes", excluded)
        stamp.write_text(wanted)
    return str(python)


def converted(model: str, contestant: Contestant) -> Path:
    """The folder that the peer's `convert` wrote for this configuration."""
    config = {key: value for key, value in contestant.config.items() if key != "threads"}
    key = hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode()).hexdigest()[:8]
    folder = WORK / "models" / _slug(model) / f"{contestant.script.stem}-{key}"
    if not folder.is_dir():
        log.info("Converting %s for %s", model, contestant.name)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        with Process(contestant) as process:
            process.call("convert", dict(contestant.config), partial)
        partial.rename(folder)
    return folder


def bundle(model: str, name: str, flags: Sequence[str], again: bool) -> tuple[Path, float | None]:
    """A bundle, and the wall time of `taskzoo export` if it ran now."""
    folder = WORK / "bundles" / _slug(model) / _slug(name)
    if is_bundle(folder) and not again:
        log.info("Using the earlier export %s; --export makes it again", folder)
        return folder, None
    start = time.perf_counter()
    command = [sys.executable, "-m", "taskzoo", "export", model, "-o", str(folder), *flags]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise TaskzooError(f"The export of {model} failed; its message is above.")
    return folder, time.perf_counter() - start


def _slug(name: str) -> str:
    return "".join(letter if letter.isalnum() or letter in "-_" else "-" for letter in name)


def _uv(*arguments: object) -> None:
    uv = [sys.executable, "-m", "uv"] if find_spec("uv") else [shutil.which("uv") or ""]
    if not uv[0]:
        raise TaskzooError("Peers' environments are made with uv, which is not installed. Run `pip install uv`.")
    # uv does not read pip's settings, and a folder of wheels is a common way to get PyTorch's CPU build.
    links = {"UV_FIND_LINKS": ",".join(os.environ["PIP_FIND_LINKS"].split())} if os.getenv("PIP_FIND_LINKS") else {}
    if subprocess.run([*uv, "--quiet", *map(str, arguments)], env={**links, **os.environ}).returncode:
        raise TaskzooError("uv could not make the environment; its message is above.")
