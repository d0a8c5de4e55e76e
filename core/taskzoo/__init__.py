"""taskzoo: train NLP models, export them, prove the export right, and run it without PyTorch."""

import os
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime's builds report usage to Microsoft unless this is set before their first import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from taskzoo.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # The public names are imported on first use, so that `taskzoo --help` needs neither numpy nor tokenizers.
    if name == "__all__" or (not name.startswith("_") and name not in _submodules()):
        api = import_module("taskzoo.api")
        if hasattr(api, name):
            return getattr(api, name)
    raise AttributeError(f"module 'taskzoo' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(import_module("taskzoo.api").__all__)


@cache
def _submodules() -> set[str]:
    from pkgutil import iter_modules

    return {module.name for module in iter_modules(import_module(__name__).__path__)}
