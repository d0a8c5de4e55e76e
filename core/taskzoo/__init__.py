"""taskzoo: train NLP models, export them, prove the export right, and run it without PyTorch."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

# ONNX Runtime's builds report usage to Microsoft unless this is set before their first import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from taskzoo.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # The public names are imported on first use, so that `taskzoo --help` needs neither numpy nor tokenizers.
    if name == "__all__" or not (name.startswith("_") or _is_submodule(name)):
        api = import_module("taskzoo.api")
        if hasattr(api, name):
            return getattr(api, name)
    raise AttributeError(f"module 'taskzoo' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(import_module("taskzoo.api").__all__)


@cache
def _is_submodule(name: str) -> bool:
    """`from taskzoo import hooks` asks `__getattr__` before it looks for the module."""
    return name.isidentifier() and find_spec(f"taskzoo.{name}") is not None
