"""Progress with the time left, on standard error."""

import logging
import sys
import time
from collections import deque
from typing import Self

from taskzoo.fitting import processes

log = logging.getLogger("taskzoo")

_REDRAW_S, _LOG_S = 0.2, 30


class Progress:
    """One line that is redrawn at a terminal. Elsewhere, a line in the log at first, at last and twice a minute."""

    def __init__(self, total: int, done: int = 0) -> None:
        self._total, self._first = total, done
        self._started, self._shown = time.monotonic(), -float("inf")
        self._losses: deque[float] = deque(maxlen=20)
        self._terminal, self._drawn = sys.stderr.isatty(), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def update(self, step: int, loss: float) -> None:
        self._losses.append(loss)
        now = time.monotonic()
        if processes.rank() or (now - self._shown < (_REDRAW_S if self._terminal else _LOG_S) and step < self._total):
            return
        self._shown = now
        left = (now - self._started) / max(step - self._first, 1) * (self._total - step)
        mean = sum(self._losses) / len(self._losses)
        line = f"Step {step:,} of {self._total:,} ({step / self._total:.0%}), loss {mean:.4f}, {duration(left)} left"
        if self._terminal:
            print(f"\r{line:{self._drawn}}", end="", file=sys.stderr, flush=True)
            self._drawn = len(line)
        else:
            log.info("%s", line)

    def clear(self) -> None:
        """Make way for another message."""
        if self._drawn:
            print(f"\r{'':{self._drawn}}\r", end="", file=sys.stderr, flush=True)
            self._drawn = 0


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
