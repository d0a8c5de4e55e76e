"""The client on whose behalf a thread works."""

from collections.abc import Callable
from contextvars import ContextVar

from taskzoo.usage import Usage
from taskzoo_serving.http.errors import HungUp


class Caller:
    def __init__(self, truncate: bool = True) -> None:
        self.truncate = truncate
        self.usage = Usage()
        self.gone = False
        self._stops: list[Callable[[], object]] = []

    def on_hang_up(self, stop: Callable[[], object]) -> None:
        """`stop` may be called twice, and from any thread."""
        self._stops.append(stop)
        if self.gone:
            stop()

    def hang_up(self) -> None:
        self.gone = True
        for stop in self._stops:
            stop()

    def check(self) -> None:
        if self.gone:
            raise HungUp

    def finish(self) -> None:
        """Let go of the work's memory now, and not at the next collection of cycles."""
        self._stops = []


current: ContextVar[Caller | None] = ContextVar("taskzoo_caller", default=None)
"""None while a model warms up, and on a plugin's own threads."""
