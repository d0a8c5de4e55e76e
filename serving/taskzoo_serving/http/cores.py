"""Shares the cores among models: never more work at once than there are cores, and equal time for each model."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from taskzoo_serving.http.errors import Refusal, log_fault

STUCK_SECONDS = 300.0
"""No batch or step takes this long on an engine that works."""
_CLOSING_SECONDS = 5.0


def closed_lock() -> threading.Lock:
    """The cheapest thing for one thread to wait on until another releases it."""
    lock = threading.Lock()
    lock.acquire()
    return lock


@dataclass(eq=False)
class Grant:
    """Some cores, lent to a lane."""

    lane: "Lane"
    cores: int
    since: float = 0.0
    granted: threading.Lock = field(default_factory=closed_lock)


class Lane:
    """One model's claims on the cores. They change only under `Cores.lock`."""

    def __init__(self, cores: "Cores") -> None:
        self.cores = cores
        self.used_s = 0.0
        self.requests = 0
        """Accepted and not yet ended. Only the event loop changes it."""
        self.turns: deque[Grant] = deque()
        """Of threads that wait for all the cores, to use them themselves."""
        with cores.lock:
            cores.lanes.append(self)

    def wanted(self) -> int:
        """The cores that its next batch needs, or 0 if none waits."""
        return 0

    def expected(self) -> bool:
        """Whether it will ask for a turn in a moment, so that the cores should wait for it if they owe it time."""
        return False

    def take(self) -> Callable[[], None]:
        """Remove the next batch from the queue, and give the call that runs it."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        """End the wait of everyone whose rows it has accepted."""


class Cores:
    """The model that has had the least time goes next, with a batch on one core or a turn on all of them."""

    def __init__(self, count: int) -> None:
        self.count = self._free = count
        self.lock = threading.Lock()
        self.lanes: list[Lane] = []
        self.dead = False
        self._clock_s = 0.0
        self._lent: set[Grant] = set()
        self._batches: SimpleQueue[tuple[Grant, Callable[[], None]] | None] = SimpleQueue()
        for number in range(count):
            threading.Thread(target=self._work, name=f"taskzoo-core-{number}", daemon=True).start()

    def fault(self) -> str | None:
        with self.lock:
            stuck = any(time.monotonic() - grant.since > STUCK_SECONDS for grant in self._lent)
        return "A worker has died." if self.dead else "A worker is stuck." if stuck else None

    def check(self) -> None:
        if self.dead:
            raise _broken()

    def close(self) -> None:
        """Python aborts if it exits while a thread is inside an engine, so the last batches get time to end."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        while self._lent and time.monotonic() < deadline:
            time.sleep(0.01)
        for _ in range(self.count):
            self._batches.put(None)

    def take_turn(self, lane: Lane) -> Grant:
        """Wait until all the cores are this thread's. It must then `give_back`."""
        grant = Grant(lane, self.count)
        with self.lock:
            lane.turns.append(grant)
            self.dispatch()
        grant.granted.acquire()
        return grant

    def give_back(self, grant: Grant) -> None:
        with self.lock:
            self._lent.remove(grant)
            self._free += grant.cores
            grant.lane.used_s += grant.cores * (time.monotonic() - grant.since)
            self.dispatch()

    def dispatch(self) -> None:
        """Start what can start. Call it under the lock, after any change to a lane."""
        while self._free and (lanes := [x for x in self.lanes if x.turns or x.wanted() or x.expected()]):
            # A model saves up no time while it is idle.
            lane = min(lanes, key=lambda each: max(each.used_s, self._clock_s))
            wanted = self.count if lane.turns else lane.wanted()
            if not 0 < wanted <= self._free:
                return  # nothing overtakes it, or work that needs all the cores would never get them
            self._clock_s = lane.used_s = max(lane.used_s, self._clock_s)
            if lane.turns:
                grant = lane.turns.popleft()
            else:
                self._batches.put((grant := Grant(lane, wanted), lane.take()))
            grant.since = time.monotonic()
            self._free -= wanted
            self._lent.add(grant)
            grant.granted.release()

    def _work(self) -> None:
        try:
            while item := self._batches.get():
                grant, run = item
                try:
                    run()
                finally:
                    self.give_back(grant)
                del item, run  # or an idle worker would hold on to its last batch
        except BaseException as error:
            log_fault(error)
            with self.lock:
                self.dead = True
                for lane in self.lanes:
                    lane.fail(_broken())


def _broken() -> Refusal:
    return Refusal(503, "unhealthy", "A worker has died. Restart the server.")
