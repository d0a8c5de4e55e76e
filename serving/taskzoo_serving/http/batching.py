"""Batching across requests. Each runs its pipeline on a thread of its own, and their rows meet in front of the engine.

So options, token counts and errors stay with their request, for any plugin.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from taskzoo import Axis, Engine, Floats, InputError, Ints, Rows, assemble
from taskzoo.usage import counted
from taskzoo_serving.http.caller import Caller, current
from taskzoo_serving.http.cores import Cores, Grant, Lane, closed_lock
from taskzoo_serving.http.errors import HungUp

CPU_BATCH_TOKENS = 256
"""For each core. More is no faster, and only makes others wait."""
GPU_BATCH_TOKENS = 16384


class _Piece(NamedTuple):
    """Rows of one call that fit a batch."""

    rows: Rows
    tokens: int
    destination: Ints | None
    """Where their output belongs in the call's. None if they are the whole call."""


@dataclass(eq=False)
class _Ticket:
    """One call of `run`."""

    pieces: dict[int, list[_Piece]]
    """Those that wait. Pieces can share a batch if they have the same key."""
    count: int
    outputs: list[tuple[Any, Floats]] = field(default_factory=list)
    error: BaseException | None = None
    settled: threading.Lock = field(default_factory=closed_lock)


class BatchingEngine(Lane):
    """Stands in for a model's engine. A batch is whatever waits when a core is free, so nothing waits for company.

    Calls take turns a batch at a time, so a long one delays a short one by a batch.
    """

    def __init__(
        self, cores: Cores, engine: Engine, axis: Axis, device: str, on_batch: Callable[[int], object]
    ) -> None:
        self._engine, self._axis, self._on_batch = engine, axis, on_batch
        self._narrow = hasattr(engine, "run_on_one_core")
        self._run: Callable[[Rows], Floats] = getattr(engine, "run_on_one_core", engine.run)
        self._width = 1 if self._narrow else cores.count
        self.batch_tokens = CPU_BATCH_TOKENS * self._width if device == "cpu" else GPU_BATCH_TOKENS
        self._open: set[_Ticket] = set()
        self._waiting: dict[_Ticket, None] = {}
        super().__init__(cores)

    def run(self, rows: Rows) -> Floats:
        caller = current.get() or Caller()
        caller.check()
        if not caller.truncate and counted().truncated:
            raise InputError('An input is longer than the model\'s limit. Split it, or send "truncate": true.')
        if self._suits_all_cores(rows):
            grant = self.cores.take_turn(self)
            try:
                caller.check()
                self._on_batch(len(rows))
                return self._engine.run(rows)
            finally:
                self.cores.give_back(grant)
        pieces: dict[int, list[_Piece]] = {}
        for piece in self._cut(rows):
            pieces.setdefault(int(piece.rows.lengths[0]) if self._narrow else 0, []).append(piece)
        ticket = _Ticket(pieces, sum(map(len, pieces.values())))
        with self.cores.lock:
            self.cores.check()
            self._open.add(ticket)
            self._waiting[ticket] = None
            self.cores.dispatch()
        caller.on_hang_up(partial(self._withdraw, ticket))
        ticket.settled.acquire()
        outputs, ticket.outputs = ticket.outputs, []
        if ticket.error is not None:
            raise ticket.error
        return outputs[0][1] if outputs[0][0] is None else assemble(rows, self._axis, iter(outputs))

    def wanted(self) -> int:
        return self._width if self._waiting else 0

    def take(self) -> Callable[[], None]:
        first = next(iter(self._waiting))
        # Its longest rows go first, so that no core is left idle beside one of them at the end.
        key, room = max(first.pieces), self.batch_tokens
        batch: list[tuple[_Ticket, _Piece]] = []
        for ticket in [each for each in self._waiting if key in each.pieces]:
            pieces = ticket.pieces[key]
            while pieces and (pieces[-1].tokens <= room or not batch):
                room -= pieces[-1].tokens
                batch.append((ticket, pieces.pop()))
            if not pieces:
                del ticket.pieces[key]
            if ticket is first or not ticket.pieces:
                del self._waiting[ticket]
        if first.pieces:
            self._waiting[first] = None
        return partial(self._run_batch, batch)

    def fail(self, error: Exception) -> None:
        for ticket in list(self._open):
            self._settle(ticket, error)

    def _suits_all_cores(self, rows: Rows) -> bool:
        """A small call is quickest on all the cores. That is less efficient, so it is for a quiet server."""
        lanes = [lane for lane in self.cores.lanes if isinstance(lane, BatchingEngine)]
        few = max(1, self.cores.count // 2) if self._narrow else 1
        if sum(lane.requests for lane in lanes) > few or any(lane.wanted() for lane in lanes):
            return False
        return len(rows) == 1 or len(rows.tokens["input_ids"]) * self._width <= self.batch_tokens * self.cores.count

    def _cut(self, rows: Rows) -> Iterator[_Piece]:
        """An engine on one core gets rows of one length, which need no padding."""
        total = len(rows.tokens["input_ids"])
        if len(rows) == 1 or (total <= self.batch_tokens and not self._narrow):
            yield _Piece(rows, total, None)
            return
        lengths, order = rows.lengths.tolist(), np.argsort(rows.lengths, kind="stable")
        groups: list[list[int]] = []
        tokens = 0
        for row in order.tolist():
            tokens += lengths[row]
            if not groups or tokens > self.batch_tokens or (self._narrow and lengths[groups[-1][0]] != lengths[row]):
                groups.append([])
                tokens = lengths[row]
            groups[-1].append(row)
        for group in groups:
            part, destination = rows.take(np.array(group), self._axis)
            if len(destination):
                yield _Piece(part, len(part.tokens["input_ids"]), destination)

    def _run_batch(self, batch: list[tuple[_Ticket, _Piece]]) -> None:
        rows = batch[0][1].rows if len(batch) == 1 else Rows.joined([piece.rows for _, piece in batch])
        self._on_batch(len(rows))
        try:
            output = self._run(rows)
        except Exception as error:
            if len(batch) == 1:
                with self.cores.lock:
                    self._settle(batch[0][0], error)
            else:  # only whoever caused it should fail
                for member in batch:
                    self._run_batch([member])
            return
        with self.cores.lock:
            start = 0
            for ticket, piece in batch:
                stop = start + piece.rows.output_size(self._axis)
                if ticket in self._open:
                    ticket.outputs.append((piece.destination, output[start:stop]))
                    if len(ticket.outputs) == ticket.count:
                        self._settle(ticket)
                start = stop

    def _withdraw(self, ticket: _Ticket) -> None:
        with self.cores.lock:
            self._settle(ticket, HungUp())
            self.cores.dispatch()

    def _settle(self, ticket: _Ticket, error: BaseException | None = None) -> None:
        if ticket in self._open:
            self._open.remove(ticket)
            self._waiting.pop(ticket, None)
            ticket.error = error
            ticket.settled.release()


class DecoderLock(Lane):
    """Stands in for a decoder's lock, so that each step takes its turn on the cores. Its scheduler batches."""

    def __init__(self, cores: Cores) -> None:
        self._steppers: set[Caller] = set()
        self._grant: Grant
        super().__init__(cores)

    def __enter__(self) -> None:
        if caller := current.get():
            caller.check()
            with self.cores.lock:
                self._steppers.add(caller)
        # A turn has all the cores, so it excludes every other holder of this lock.
        self._grant = self.cores.take_turn(self)

    def __exit__(self, *error: object) -> None:
        self.cores.give_back(self._grant)

    def expected(self) -> bool:
        """A step is far shorter than most batches. Without this, a decoder would get one step for each of those."""
        return bool(self._steppers)

    def forget(self, caller: Caller) -> None:
        with self.cores.lock:
            self._steppers.discard(caller)
            self.cores.dispatch()
