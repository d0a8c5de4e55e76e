"""Runs a task in a process that cannot import PyTorch, as on a machine that only runs bundles."""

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


class _Refused(ModuleNotFoundError):
    place = ""


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in _ABSENT:
            error = _Refused(f"No module named '{name}'", name=name)
            core = Path(__file__).parent
            outside = [
                x for x in traceback.extract_stack() if x.filename[0] != "<" and core not in Path(x.filename).parents
            ]
            error.place = f"{outside[-1].filename}, line {outside[-1].lineno}," if outside else "taskzoo"
            raise error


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
    sys.meta_path.insert(0, _Finder())
    try:
        print("\n" + json.dumps(_work(json.load(sys.stdin))), end="")
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, _Refused):
            cause = cause.__cause__ or cause.__context__
        if not isinstance(cause, _Refused):
            sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
        sys.exit(
            f"{cause.place} imports {cause.name}, which is not installed where bundles run. "
            "Move that import into the `train` or `export` hook."
        )


if __name__ == "__main__":
    _main()
