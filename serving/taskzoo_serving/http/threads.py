"""The threads on which requests run."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

Work = Callable[[], Callable[[], object]]
"""Gives the call that announces its end. It must not raise."""

WORKS_FOR_A_THREAD = 16
"""malloc and the tokenizer keep caches for each thread until it ends. Over hundreds of threads, they add up."""


class RequestThreads:
    """A thread for every piece of work at once, so whoever submits must set the limit.

    ThreadPoolExecutor takes its threads in turn, and each has gone cold by then. This takes the one that ended last.
    """

    def __init__(self, name: str) -> None:
        self._name, self._closed = name, False
        self._idle: list[SimpleQueue[Work | None]] = []

    def submit(self, work: Work) -> None:
        """Only one thread may call this, and `close` after it."""
        if self._idle:
            inbox = self._idle.pop()
        else:
            inbox = SimpleQueue()
            self._start(inbox)
        inbox.put(work)

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().put(None)

    def _start(self, inbox: SimpleQueue[Work | None]) -> None:
        threading.Thread(target=self._run, args=(inbox,), name=self._name, daemon=True).start()

    def _run(self, inbox: SimpleQueue[Work | None]) -> None:
        done = 0
        while not self._closed and (work := inbox.get()):
            announce = work()
            self._idle.append(inbox)  # first, so that the client's next request finds this thread
            announce()
            del work, announce
            if (done := done + 1) >= WORKS_FOR_A_THREAD:
                with suppress(RuntimeError):  # if no thread can take over, this one goes on
                    return self._start(inbox)
        return None
