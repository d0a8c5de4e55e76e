"""Built engines on disk, by GPU, library and graph."""

import hashlib
import logging
import os
import re
from pathlib import Path

from taskzoo import OutputError
from taskzoo.bundle import GRAPH, WEIGHTS, file_hash, json_hash
from taskzoo.publish import staged_file
from taskzoo_serving.gpu.layout import Layout

log = logging.getLogger("taskzoo")

_RECIPE = 1
"""Raise this when the builder's settings change, so that earlier engines are not used."""
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "taskzoo", "engines")
    return Path(os.environ.get("TASKZOO_ENGINE_CACHE") or default).expanduser()


def graph_key(folder: Path, layout: Layout) -> str:
    """The same wherever the bundle lies, and another for other weights or limits."""
    hashes = [file_hash(folder / name) for name in (GRAPH, WEIGHTS)]
    return json_hash([_RECIPE, hashes, layout.profiles])[:32]


class EngineCache:
    """Each file begins with its own hash, since TensorRT may crash on one that is cut short."""

    def __init__(self, gpu: str, library: str) -> None:
        self.folder = cache_folder() / re.sub(r"[^\w.]+", "-", f"{gpu} {library}")

    def read(self, name: str) -> memoryview | None:
        try:
            content = memoryview((self.folder / name).read_bytes())
        except OSError:
            return None
        if hashlib.sha256(content[_DIGEST_BYTES:]).digest() != content[:_DIGEST_BYTES]:
            log.warning("%s is damaged, so it is made again.", self.folder / name)
            return None
        return content[_DIGEST_BYTES:]

    def write(self, name: str, content: memoryview) -> None:
        try:
            with staged_file(self.folder / name) as path, path.open("wb") as file:
                file.writelines([hashlib.sha256(content).digest(), content])
        except OutputError as error:
            log.warning("The next load may have to build again. %s TASKZOO_ENGINE_CACHE names the folder.", error)
