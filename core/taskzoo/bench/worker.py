"""A contestant's process: `python worker.py SCRIPT`. It needs the standard library only, so any Python can run it.

SCRIPT defines a class `Runner(config)` with:

- `predict(inputs, **keywords)`: the call that is timed;
- optionally `results(returned)`: what `predict` returned, as one plain value for each input. It is not timed.

It may also define `convert(config, folder)`. Requests are pickled `(name, arguments)` on standard input, and name
a method of `Worker` or of the runner. Replies are pickled `(succeeded, value)` on standard output.
"""

import os
import pickle
import runpy
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


class Worker:
    def __init__(self, script: str) -> None:
        self._script = script
        self.runner: Any = None

    def convert(self, config: dict[str, Any], folder: Path) -> None:
        runpy.run_path(self._script)["convert"](config, folder)

    def start(self, config: dict[str, Any], first: Any, keywords: dict[str, Any]) -> None:
        self.runner = runpy.run_path(self._script)["Runner"](config)
        self.runner.predict([first], **keywords)

    def time(self, calls: Sequence[Any], keywords: dict[str, Any], keep: bool) -> tuple[list[float], list[Any]]:
        """The seconds of each call, and with `keep` the results of all."""
        seconds, results = [], []
        for inputs in calls:
            start = time.perf_counter()
            returned = self.runner.predict(inputs, **keywords)
            seconds.append(time.perf_counter() - start)
            if keep:
                results += list(self.runner.results(returned) if hasattr(self.runner, "results") else returned)
        return seconds, results

    def peak_memory(self) -> int | None:
        """Resident bytes, with those of any server that the runner started. Linux then starts a new peak."""
        # Linux's ru_maxrss would be the parent's peak if that is larger: it survives exec.
        if Path("/proc/self/status").exists():
            children = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
            return sum(_take_peak(Path("/proc", pid)) for pid in ("self", *children))
        if sys.platform == "darwin":
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return None


def _take_peak(process: Path) -> int:
    lines = (process / "status").read_text().splitlines()
    with suppress(OSError):
        (process / "clear_refs").write_text("5")
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))


def serve(script: str) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Libraries print and prompt, and neither may touch the protocol.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Last, so that a script can import its neighbours but none of them hides a library.
    sys.path.append(str(Path(script).parent))
    worker = Worker(script)
    while requests.peek(1):
        try:
            name, arguments = pickle.load(requests)
            reply = pickle.dumps((True, getattr(worker if hasattr(worker, name) else worker.runner, name)(*arguments)))
        except Exception as error:
            # The parent may lack the library that defines the error, unless that is taskzoo.
            own = type(error).__module__ == "taskzoo.errors"
            reply = pickle.dumps((False, error if own else traceback.format_exc()))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
