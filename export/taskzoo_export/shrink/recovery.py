"""Brings the chosen shape as near to the original as the time allows: cache, refit, then distil."""

import logging
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from taskzoo import ModelError
from taskzoo_export.shrink.feeding import Feed, take, tokens_in
from taskzoo_export.shrink.lessons import Lesson, teach
from taskzoo_export.shrink.planning import Plan, Work
from taskzoo_export.shrink.repair import repaired
from taskzoo_export.shrink.student import Student, objective

log = logging.getLogger("taskzoo")

_TEACHING = 0.25
"""The share of the recovery's time in which the original runs. Refitting on its outputs takes about as long again."""
_SHARD_BYTES = 2e8
_TOKENS_FOR_A_UNIT = 64
"""More than this hardly improves a refit."""
_REFIT_BYTES = 2e9
_MOST_EPOCHS = 10
_RATE, _RATE_WIDTH = 1e-5, 768
"""Adam's rate for hidden states of this width. Narrower ones take more, up to 16 times as much at half the width."""
_WARM_UP_STEPS = 8
_SETBACK, _SLOWER = 1.15, 0.25
"""Once the error is so many times the best, training goes back to the best weights at this share of its rate."""
_CHECK_S, _CHECKS = (20, 120), 4
"""The least and the most seconds between two validations and saves, and how many are wanted."""
_LOG_S = 15


@dataclass
class Progress:
    seconds: float
    """On the clock, at the latest save."""
    began: float
    """On the clock, at the first step."""
    steps: int = 0
    lessons: int = 0
    """How many the steps have used."""
    best_step: int = 0
    best_error: float = math.inf
    setbacks: int = 0


def recover(work: Work, plan: Plan, feeds: Iterator[Feed], until: float, step_tokens: int) -> tuple[Student, Any]:
    """The best student by the time the clock shows `until`, and figures for the report. `feeds` is the whole stream."""
    anatomy, store = work.anatomy, work.store
    state = store.load("state")
    work.clock.set(max(work.clock(), state["progress"]["seconds"] if state else store.load("taught") or plan.seconds))
    lessons = _cached(work, plan, feeds, _TEACHING * (until - plan.seconds), until)
    validation = store.lessons("validation")
    if state is None:
        widest, hidden = max(plan.shape.widths), plan.ranking.metrics.shape[1]
        most = min(_TOKENS_FOR_A_UNIT * max(widest, hidden), _REFIT_BYTES / (2 * widest + 16 * hidden))
        some = lessons[: len(take((each.feed for each in lessons), most, len(store.lessons("lessons-0"))))]
        work.say(f"Refitting on {_tokens(some):,} tokens")
        layers = repaired(anatomy, plan.ranking, plan.shape, some)
        student = Student(anatomy, plan.ranking, work.loss, plan.shape, layers)
    else:
        student = plan.student(work, plan.shape, state["layers"])
    run = _Distilling(work, student, validation, state)
    run.train(lessons, until, step_tokens)
    student.layers.requires_grad_(False).load_state_dict(run.best)
    progress = run.progress
    return student, {
        "tokens": _tokens(lessons),
        "steps": progress.steps,
        "best_step": progress.best_step,
        "setbacks": progress.setbacks,
        "error_refitted": float(run.initial[-1]),
        "error_distilled": progress.best_error,
    }


def _tokens(lessons: Sequence[Lesson]) -> int:
    return sum(tokens_in(each.feed) for each in lessons)


def _cached(work: Work, plan: Plan, feeds: Iterator[Feed], seconds: float, until: float) -> list[Lesson]:
    """The stored lessons, and new ones until all have taken the original so many seconds."""
    store, ends = work.store, plan.shape.ends(work.anatomy.depth)
    lessons: list[Lesson] = []
    for number in count():
        if not (shard := store.lessons(f"lessons-{number}")):
            break
        lessons += shard
    feeds = islice(feeds, len(lessons), None)
    shard_tokens = _SHARD_BYTES / (2 * len(ends) * plan.ranking.metrics.shape[1])
    while store.has_room():
        left = min(seconds - _tokens(lessons) * plan.costs.whole, until - work.clock())
        if left <= 0 or not (new := take(feeds, min(min(left, _CHECK_S[0]) / plan.costs.whole, shard_tokens))):
            break
        work.say(f"Running the original: {_tokens(lessons):,} tokens cached")
        store.save_lessons(f"lessons-{number}", [teach(work.anatomy, each, ends) for each in new])
        store.save("taught", work.clock())
        lessons += store.lessons(f"lessons-{number}")
        number += 1
    return lessons


class _Distilling:
    """Adam on the layers alone. It keeps the weights whose output was nearest to the original's on validation text."""

    def __init__(self, work: Work, student: Student, validation: Sequence[Lesson], state: Any) -> None:
        self._work, self._student, self._validation = work, student, validation
        parameters = list(student.layers.requires_grad_().parameters())
        self._adam = torch.optim.Adam(parameters, betas=(0.9, 0.98), fused=True)
        self._rate = _RATE * min((_RATE_WIDTH / validation[0].sum(work.anatomy.depth - 1).shape[2]) ** 4, 16)
        if state:
            self._adam.load_state_dict(state["adam"])
            self.progress, self.best = Progress(**state["progress"]), state["best"]
            self.initial = state["initial"].to(work.request.device)
            log.info("Resuming at step %d", self.progress.steps)
            return
        self.initial = student.mean_errors(validation)
        if not self.initial.isfinite().all():
            raise ModelError("The model's hidden states are NaN or infinite. Its weights are damaged or overflowed.")
        self.progress = Progress(work.clock(), work.clock())
        self._review(self.initial)

    def train(self, lessons: Sequence[Lesson], until: float, step_tokens: int) -> None:
        clock, progress = self._work.clock, self.progress
        total, stream = _MOST_EPOCHS * len(lessons), self._stream(lessons)
        check_s = min(max((until - progress.began) / _CHECKS, _CHECK_S[0]), _CHECK_S[1])
        checked, logged, last_step = clock(), -math.inf, progress.steps
        try:
            while (now := clock()) < until and progress.lessons < total:
                done = max((now - progress.began) / (until - progress.began), progress.lessons / total)
                loss = self._backward(stream, step_tokens)
                self._step((1 - done) * min((progress.steps + 1) / _WARM_UP_STEPS, 1))
                if now - logged > _LOG_S:
                    self._work.say(f"Distilling: step {progress.steps}, loss {loss:.3f}")
                    logged = now
                if now - checked > check_s and until - now > check_s / 2:
                    self._review(self._student.mean_errors(self._validation))
                    checked = clock()
        except KeyboardInterrupt:
            self._save()
            raise
        if progress.steps > last_step:
            self._review(self._student.mean_errors(self._validation))

    def _stream(self, lessons: Sequence[Lesson]) -> Iterator[Lesson]:
        """The newest first, which the refit may not have seen; then shuffled for each epoch."""
        while True:
            epoch, first = divmod(self.progress.lessons, len(lessons))
            order = list(reversed(lessons))
            if epoch:
                random.Random(self._work.request.seed + epoch).shuffle(order)
            for lesson in order[first:]:
                self.progress.lessons += 1
                yield lesson

    def _backward(self, stream: Iterator[Lesson], step_tokens: int) -> float:
        tokens, total = 0, 0.0
        while 2 * tokens < step_tokens:
            lesson = next(stream)
            loss = objective(self._student.errors(lesson), self.initial) * tokens_in(lesson.feed)
            torch.autograd.backward(loss / step_tokens)
            tokens, total = tokens + tokens_in(lesson.feed), total + float(loss.detach())
        return total / tokens

    def _step(self, rate_share: float) -> None:
        self._adam.param_groups[0]["lr"] = self._rate * _SLOWER**self.progress.setbacks * rate_share
        self._adam.step()
        self._adam.zero_grad()
        self.progress.steps += 1

    def _review(self, errors: Tensor) -> None:
        progress, error = self.progress, float(errors[-1])
        log.info("  error on validation text: %.4g in the output, %.4g in hidden states", error, errors[:-1].mean())
        if error < progress.best_error:
            progress.best_error, progress.best_step = error, progress.steps
            self.best = {name: each.clone() for name, each in self._student.layers.state_dict().items()}
        elif not error < _SETBACK * progress.best_error:
            log.info("  going back to step %d, with a lower rate", progress.best_step)
            self._student.layers.load_state_dict(self.best)
            self._adam.state.clear()
            progress.setbacks += 1
        self._save()

    def _save(self) -> None:
        self.progress.seconds = self._work.clock()
        state = {"layers": self._student.layers.state_dict(), "adam": self._adam.state_dict(), "best": self.best}
        self._work.store.save("state", state | {"initial": self.initial, "progress": asdict(self.progress)})
