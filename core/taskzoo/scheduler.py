"""Continuous batching: sequences join and leave a decoder between its steps."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from taskzoo.decoder import CHUNK_TOKENS, Decoder, Feed, Logits
from taskzoo.errors import ModelError

MIN_SHARED_TOKENS = 16
"""A shorter prefix is cheaper to compute again than to keep and copy."""


class Job(ABC):
    """One sequence to run. Its `read` and `guess` are called by whichever thread takes the step."""

    def __init__(self, tokens: Sequence[int], capacity: int, *, first: int | None = None, share: bool = False) -> None:
        self.tokens = list(tokens)
        self.capacity = capacity
        """The most tokens that it will ever have."""
        self.first = len(tokens) - 1 if first is None else first
        """The place of the first token whose logits it reads."""
        self.share = share
        """Whether it may take its prefix from another sequence, and leave its own for later ones."""
        self.cached_tokens = 0
        """How many of its tokens were so taken."""
        self.done = False
        self.cancelled = False
        self.error: Exception | None = None

    @abstractmethod
    def read(self, logits: Logits, row: int, place: int) -> bool:
        """Take the logits that follow `tokens[place]`, and say whether to go on.

        To go on from its last token, a job appends one.
        """

    def guess(self) -> Sequence[int]:
        """Tokens likely to come next. Right guesses save steps; wrong ones change nothing."""
        return ()


@dataclass(eq=False)
class _Entry:
    job: Job
    sequence: int
    held: int
    """How many of the job's tokens the decoder holds."""


class Scheduler:
    """Safe to use from many threads. It has no thread of its own: one of the callers that wait takes each step.

    At most `max_sequences` jobs run at once, with room for `max_tokens` tokens among them; the others wait in
    order. The latest `kept_sequences` finished ones, up to `kept_tokens`, stay cached for prompts that extend them.
    """

    def __init__(
        self,
        decoder: Decoder,
        max_sequences: int = 32,
        max_tokens: int = 32768,
        kept_sequences: int = 8,
        kept_tokens: int = 2048,
    ) -> None:
        self._decoder = decoder
        self.max_sequences, self._max_tokens = max_sequences, max_tokens
        self._kept_sequences, self._kept_tokens = kept_sequences, kept_tokens
        self._waiting: deque[Job] = deque()
        self._running: list[_Entry] = []
        self._kept: list[_Entry] = []
        self._turn = threading.Condition()
        self._stepping = False

    def submit(self, job: Job) -> None:
        """The job joins at the next step that has room for it."""
        self._waiting.append(job)

    def cancel(self, job: Job) -> None:
        """The job takes part in no further step. This never blocks, so an event loop or a finaliser may call it."""
        job.cancelled = True

    def run(self, jobs: Sequence[Job]) -> None:
        """Run jobs to their end. If one fails, or the caller is interrupted, the rest are cancelled."""
        try:
            self._waiting.extend(jobs)
            for job in jobs:
                self.wait(job)
        finally:
            for job in jobs:
                if not job.done:
                    self.cancel(job)

    def wait(self, job: Job, ready: Callable[[], object] = bool) -> None:
        """Take steps, or wait for another thread's, until a submitted job is done or cancelled, or `ready()`."""
        while True:
            stepping = False
            try:
                with self._turn:
                    while not (over := job.done or job.cancelled or ready()) and self._stepping:
                        self._turn.wait()
                    if over:
                        break
                    stepping = self._stepping = True
                with self._decoder.lock:
                    self._step()
            finally:
                if stepping:
                    with self._turn:
                        self._stepping = False
                        self._turn.notify_all()
        if job.error is not None:
            raise job.error

    def _step(self) -> None:
        try:
            for entry in [entry for entry in self._running if entry.job.cancelled]:
                self._finish(entry)
            self._admit()
            if plan := self._plan():
                logits, row = self._decoder.step([feed for _, feed in plan]), 0
                for entry, feed in plan:
                    self._update(entry, feed, logits, row)
                    row += feed.logits
        except BaseException as error:
            # What the cache now holds is unknown, so its jobs fail. Those that wait are unharmed.
            for entry in list(self._running):
                interrupted = ModelError("A call that shared this step was interrupted. Try again.")
                self._finish(entry, error if isinstance(error, Exception) else interrupted)
            if not isinstance(error, Exception):
                raise

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self.max_sequences:
            job = self._waiting[0]
            if job.cancelled:
                self._waiting.popleft().done = True
                continue
            if self._running and job.capacity + sum(each.job.capacity for each in self._running) > self._max_tokens:
                return
            # The last two tokens are always fed: one alone takes another kernel, which rounds differently, and in
            # int8 that would be enough for the same call to give another text the second time.
            prefix = job.tokens[: max(0, job.first - 1)] if job.share else []
            sources = [(_shared(prefix, each.job.tokens), each) for each in (*self._kept, *self._running)]
            length, source = max(((min(n, x.held), x) for n, x in sources), key=lambda x: x[0], default=(0, None))
            if any(n >= length + MIN_SHARED_TOKENS and each in self._running for n, each in sources):
                return  # a running job is about to compute more of this prefix
            try:
                if source is None or length < MIN_SHARED_TOKENS:
                    entry = _Entry(job, self._decoder.open(job.capacity), 0)
                else:
                    entry = _Entry(job, self._decoder.fork(source.sequence, length, job.capacity), length)
            except Exception as error:
                job.error, job.done = error, True
            else:
                job.cached_tokens = entry.held
                self._running.append(entry)
            self._waiting.popleft()

    def _plan(self) -> list[tuple[_Entry, Feed]]:
        """A token for every job that is decoding, and the next piece of a few prompts."""
        plan, budget = [], 2 * CHUNK_TOKENS
        for entry in self._running:
            job, held = entry.job, entry.held
            left = len(job.tokens) - held
            # Where a prompt is cut depends on nothing else, so that its numbers do not either.
            tokens = job.tokens[held : held + (left if left <= CHUNK_TOKENS + 1 else CHUNK_TOKENS)]
            if left > 1:
                if budget <= 0:
                    continue
                budget -= len(tokens)
            elif len(self._running) == 1:  # with company, the step has better uses for its rows
                tokens += job.guess()[: job.capacity - len(job.tokens)]
            plan.append((entry, Feed(entry.sequence, tokens, max(0, held + len(tokens) - max(held, job.first)))))
        return plan

    def _update(self, entry: _Entry, feed: Feed, logits: Logits, row: int) -> None:
        job, start = entry.job, entry.held
        end = entry.held = start + len(feed.tokens)
        going = True
        try:
            for place in range(end - feed.logits, end):
                going = job.read(logits, row + place - end + feed.logits, place)
                if place + 1 < end and not (going and job.tokens[place + 1] == feed.tokens[place + 1 - start]):
                    entry.held = place + 1
                    self._decoder.truncate(entry.sequence, entry.held)
                    break
        except Exception as error:  # one job's fault is not its neighbours'
            self._finish(entry, error)
        else:
            if not going:
                self._finish(entry)

    def _finish(self, entry: _Entry, error: Exception | None = None) -> None:
        self._running.remove(entry)
        job = entry.job
        job.error, job.done = error, True
        if error is not None or not job.share or entry.held < MIN_SHARED_TOKENS:
            self._decoder.close(entry.sequence)
            return
        kept, tokens = [entry], entry.held
        for old in self._kept:  # latest first
            outdated = old.held - min(entry.held, _shared(old.job.tokens, job.tokens)) < MIN_SHARED_TOKENS
            if outdated or len(kept) >= self._kept_sequences or tokens + old.held > self._kept_tokens:
                self._decoder.close(old.sequence)
            else:
                kept.append(old)
                tokens += old.held
        self._kept = kept


def _shared(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the common prefix."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
