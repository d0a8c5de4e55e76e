"""Runs a task in a process that cannot import PyTorch, as on a machine that only runs bundles."""

import contextlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

from taskzoo.errors import PluginError

_ABSENT = ("torch", "transformers", "sentence_transformers", "onnx")


def child_environment() -> dict[str, str]:
    """With which another Python finds the same plugins as this one."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def without_torch(task: str, **job: Any) -> Any:
    """Load a task there. Given a `bundle`, `inputs`, `options` and `data`, return its results and its score too."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps({"task": task, **job}),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=child_environment(),
    )
    if done.returncode:
        raise PluginError(done.stderr.strip().rpartition("\n")[2] or f"It ended with status {done.returncode}.")
    return json.loads(done.stdout.rpartition("\n")[2])  # the plugin may have printed too


class _Blind:
    """An import finder that does not see those packages, so that a probe for them gets the answer it would there."""

    def __init__(self, finder: Any) -> None:
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return None if name in _ABSENT else self._finder.find_spec(name, path, target)


def _explain(error: BaseException) -> str:
    """If an absent package is the cause, the last line outside taskzoo's core that led to its import."""
    core, place = Path(__file__).parent, "taskzoo"
    cause: BaseException | None = error
    while cause:
        for frame in traceback.extract_tb(cause.__traceback__):
            path = Path(frame.filename)
            if path.is_file() and core not in path.parents and path != Path(contextlib.__file__):  # of needs_extra
                place = f"{path}, line {frame.lineno},"
        if isinstance(cause, ModuleNotFoundError) and cause.name in _ABSENT:
            return (
                f"{place} imports {cause.name}, which is not installed where bundles run. "
                "Move that import into the `train` or `export` hook."
            )
        cause = cause.__cause__ or cause.__context__
    return " ".join(f"{type(error).__name__}: {error}".split())


def _work(job: dict[str, Any]) -> Any:
    import taskzoo
    from taskzoo.host import Host

    Host().plugin(job["task"])
    if "bundle" not in job:
        return None
    model = taskzoo.load(job["bundle"])
    with taskzoo.counting():
        results = model.predict(job["inputs"], **job["options"])
        return taskzoo.plain([results, taskzoo.evaluate(model, job["data"]).value])


def _main() -> None:
    sys.meta_path[:] = map(_Blind, sys.meta_path)
    try:
        print("\n" + json.dumps(_work(json.load(sys.stdin))), end="")
    except Exception as error:
        sys.exit(_explain(error))


if __name__ == "__main__":
    _main()
