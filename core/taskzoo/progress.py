"""Progress with the time left, on standard error."""

import logging
import sys
import time
from typing import Self

log = logging.getLogger("taskzoo")

_REDRAW_S, _FIRST_LOG_S, _LOG_S = 0.2, 2, 30


class Progress:
    """One line that is redrawn at a terminal. Elsewhere, a line in the log twice a minute, and none for quick work."""

    def __init__(self, unit: str) -> None:
        self._unit, self._terminal, self._drawn = unit, sys.stderr.isatty(), 0
        self._first: tuple[float, int] | None = None
        self._due = 0.0

    def __enter__(self) -> Self:
        log.addFilter(self._clear)
        return self

    def __exit__(self, *_: object) -> None:
        log.removeFilter(self._clear)
        self._clear()

    def update(self, done: int, total: int | None, note: str = "") -> None:
        """The pace is measured from the first call, so work done before it does not count."""
        now = time.monotonic()
        if self._first is None:
            self._first, self._due = (now, done), now + (0 if self._terminal else _FIRST_LOG_S)
        if now < self._due:
            return
        self._due = now + (_REDRAW_S if self._terminal else _LOG_S)
        began, before = self._first
        parts = [f"{self._unit} {done:,}" + (f" of {total:,} ({done / total:.0%})" if total else ""), note]
        if total and done > before:
            parts.append(f"{duration((now - began) / (done - before) * (total - done))} left")
        line = ", ".join(filter(None, parts))
        if self._terminal:
            print(f"\r{line:{self._drawn}}", end="", file=sys.stderr, flush=True)
            self._drawn = len(line)
        else:
            log.info("%s", line)

    def _clear(self, *_: object) -> bool:
        """As a filter of the log, this makes way for each message."""
        if self._drawn:
            print(f"\r{'':{self._drawn}}\r", end="", file=sys.stderr, flush=True)
            self._drawn = 0
        return True


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
